"""The caller's part in `scheduled`. Delayed tasks wait in the broker, so it reads them there."""

import contextlib
from datetime import UTC, datetime

from aqworker import lanes, message
from aqworker.client import Client
from aqworker.control import requests
from aqworker.control.caller import Audience, Caller
from aqworker.control.poll import Answers
from aqworker.control.shapes import ScheduledInfo

LIMIT = 1000


async def list_scheduled(client: Client, to: Audience) -> Answers:
    """List each delayed task once, under the first node that consumes its queue."""
    answers = await Caller.of(client).ask("scheduled", {}, to)
    workers = {node: reply for node, reply in answers.replies.items() if "error" not in reply}
    owners = {queue: node for node in reversed(workers) for queue in workers[node]["queues"]}
    hidden = {name for reply in workers.values() for name in reply["hidden"]}
    listed: dict[str, list[ScheduledInfo]] = {node: [] for node in workers}

    wanted = [
        lane
        for queue, node in owners.items()
        for lane in lanes.of_queue(queue, workers[node]["queues"][queue])
    ]
    for lane, body in (
        await client.session().backend.broker.delayed(wanted, LIMIT) if wanted else ()
    ):
        with contextlib.suppress(ValueError, OverflowError):  # a worker will report it in its time
            task, node = message.decode(body), owners[lane.queue]
            request = requests.describe(task, lane.queue, node, hide_arguments=task.task in hidden)
            eta = task.eta and datetime.fromtimestamp(task.eta, UTC).isoformat()
            listed[node].append({"eta": eta or None, "priority": task.priority, "request": request})
    for entries in listed.values():
        entries.sort(key=lambda entry: entry["eta"] or "")
    answers.replies |= listed
    return answers
