"""Sending commands to workers."""

from collections.abc import Mapping

from aqworker.config import names
from aqworker.control.shapes import MAY_STILL_OBEY
from aqworker.control.typed_queues import split_queues
from aqworker.errors import InvalidArgument
from aqworker.monitor.actions.refusals import PATIENCE, NotObeyed
from aqworker.monitor.monitor import Monitor
from aqworker.monitor.workers import Node

COMMANDS = (
    "pool_grow",
    "pool_shrink",
    "resize",
    "autoscale",
    "autoscale_off",
    "add_consumer",
    "cancel_consumer",
    "rate_limit",
    "time_limit",
    "shutdown",
)


async def command(
    monitor: Monitor, name: str, arguments: Mapping[str, object], worker: str | None
) -> str:
    """Send a command to one worker, given by its id or its name, or to all."""
    if name not in COMMANDS:
        raise InvalidArgument(f"there is no command {name!r}.{names.suggestion(name, COMMANDS)}")
    arguments, destination = split_queues(name, arguments), None
    if worker is not None:
        node = await _find(monitor, worker)
        worker, destination = node.name, node.id
    replies = await monitor.app.control.broadcast(name, arguments, destination, True, PATIENCE)
    bodies = {node: body for reply in replies for node, body in reply.items()}
    lines = [
        f"{worker or node}: {body.get('ok') or body.get('error')}" for node, body in bodies.items()
    ]
    if not replies.is_complete:
        silent = worker or ", ".join(replies.missing) or "some workers"
        lines.append(f"No answer from {silent}. {MAY_STILL_OBEY}")
    report = "\n".join(lines)
    if not any("ok" in body for body in bodies.values()):
        raise NotObeyed(report or "No worker is running")
    if name != "shutdown":
        await monitor.refresh()
    return report


async def _find(monitor: Monitor, worker: str) -> Node:
    """Commands address a worker by its id, since several workers may share one name."""

    def known() -> Node | None:
        nodes = (
            node for node in monitor.workers.nodes() if node.id and worker in (node.id, node.name)
        )
        return next(nodes, None)

    if (node := known()) is None or not node.is_alive:
        await monitor.refresh()
        node = known()
    if node is None:
        raise NotObeyed(f"{worker}: no answer from a worker of that name, so nothing was sent")
    if node.status == "stopped":
        raise NotObeyed(f"{node.name} has stopped, so nothing was sent")
    return node
