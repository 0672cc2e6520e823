"""Acting on a queue."""

import asyncio

from aqworker.control import pausing
from aqworker.errors import InvalidArgument
from aqworker.monitor.actions.refusals import PATIENCE
from aqworker.monitor.monitor import Monitor


async def set_paused(monitor: Monitor, queue: str, paused: bool) -> str:
    result = await monitor.app.queues.set_paused(queue, paused)
    await monitor.refresh()
    return "\n".join([pausing.report(queue, paused, result), *result.warnings])


async def purge(monitor: Monitor, queue: str) -> str:
    """A long purge goes on in the monitor after this has returned."""
    if not await monitor.queues.find(queue):
        raise InvalidArgument(f"no queue named {queue!r} is known")
    await asyncio.wait([purging := monitor.queues.start_purge(queue)], timeout=PATIENCE)
    if not purging.done():
        return f"Still purging {queue}. It goes on for as long as this monitor runs."
    count = purging.result()
    await monitor.refresh()
    return f"Purged {count:,} {'task' if count == 1 else 'tasks'} from {queue}."
