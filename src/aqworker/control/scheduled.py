"""The caller's part in `scheduled`. It reads delayed tasks in the broker and the store."""

import contextlib

from msgspec.structs import replace

from aqworker.client import Client, lanes
from aqworker.client.scans import message_of
from aqworker.control.caller import Audience, Caller
from aqworker.control.poll import Answers
from aqworker.control.shapes import ScheduledInfo, describe_request
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Lane
from aqworker.drivers.scans import Scan
from aqworker.errors import BrokerUnavailable
from aqworker.formats.message import Message
from aqworker.formats.previews import abridged
from aqworker.runtime.timing import as_iso

LIMIT = 1000


async def delayed_tasks(backend: Backend, wanted: list[Lane]) -> list[tuple[str, Message]]:
    """Return the tasks that are due first, each with its queue. Workers report unreadable ones."""
    tasks = await _first(backend.broker.scan_delayed(wanted))
    with contextlib.suppress(BrokerUnavailable):  # the broker's tasks can still be shown
        queues = list(dict.fromkeys(lane.queue for lane in wanted))
        tasks += await _first(backend.store.waitlists.scan_delayed(queues))
    return sorted(tasks, key=lambda each: each[1].eta or 0)[:LIMIT]


async def _first(scan: Scan) -> list[tuple[str, Message]]:
    tasks: list[tuple[str, Message]] = []
    async with contextlib.aclosing(scan):
        while len(tasks) < LIMIT and (page := await anext(scan, None)):
            short = (replace(each, body=abridged(each.body)) for each in page)
            tasks += [(each.queue, task) for each in short if (task := message_of(each))]
    return tasks


async def list_scheduled(client: Client, to: Audience) -> Answers:
    """List each delayed task once, under the first node that consumes its queue."""
    answers = await Caller.of(client).ask("scheduled", {}, to)
    workers = {node: reply for node, reply in answers.replies.items() if "error" not in reply}
    owners = {queue: node for node in reversed(workers) for queue in workers[node]["queues"]}
    hidden = {name for reply in workers.values() for name in reply["hidden"]}
    listed: dict[str, list[ScheduledInfo]] = {node: [] for node in workers}

    def priorities(queue: str) -> range:
        reply = workers[owners[queue]]
        return range(reply.get("lowest", {}).get(queue, 0), reply["queues"][queue])

    wanted = [lane for queue in owners for lane in lanes.of_queue(queue, priorities(queue))]
    for queue, task in await delayed_tasks(client.session().backend, wanted):
        task.hidden |= task.task in hidden
        request = describe_request(task, queue, owners[queue])
        eta = as_iso(task.eta) if task.eta else None
        listed[owners[queue]].append({"eta": eta, "priority": task.priority, "request": request})
    answers.replies |= listed
    return answers
