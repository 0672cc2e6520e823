"""What a worker has of each queue. The broker cannot tell which of those tasks have started."""

import time
from collections import defaultdict

from aqworker.control.shapes import QueueLoad
from aqworker.formats.message import Message, due_since
from aqworker.worker.run.held_runs import HeldRuns


def seconds_due(message: Message) -> float | None:
    """Unlike `Run.waited`, this counts the trips through the broker under a `rate_limit`."""
    return max(0.0, time.time() - since) if (since := due_since(message)) else None


def load_by_queue(held_runs: HeldRuns) -> dict[str, QueueLoad]:
    now, throttled = time.time(), set(held_runs.throttled())
    loads: dict[str, QueueLoad] = defaultdict(
        lambda: QueueLoad(running=0, prefetched=0, throttled=0, deferred=0, oldest_age=0)
    )
    for run in held_runs.active():
        loads[run.queue]["running"] += 1
    for run in held_runs.reserved():
        load = loads[run.queue]
        load["throttled" if run in throttled else "prefetched"] += 1
        load["oldest_age"] = max(load["oldest_age"], seconds_due(run.message) or 0)
    for queue, tally in held_runs.deferrals.by_queue().items():
        load = loads[queue]
        load["deferred"] = tally.count
        load["oldest_age"] = max(load["oldest_age"], now - tally.since)
    return dict(loads)
