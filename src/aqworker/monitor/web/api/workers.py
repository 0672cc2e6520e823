"""The workers, and the commands that they take."""

from typing import Any

from msgspec import Struct
from starlette.routing import Route

from aqworker.monitor.actions import workers as actions
from aqworker.monitor.monitor import Monitor
from aqworker.monitor.web.api.routing import Nothing, route
from aqworker.monitor.workers import Node


class _Command(Struct, forbid_unknown_fields=True):
    """`worker` is required, and null means all, so that omitting it cannot stop them all."""

    command: str
    worker: str | None
    arguments: dict[str, Any] = {}


class WorkersApi:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._app = monitor.app

    def routes(self) -> list[Route]:
        return [
            route("GET", "workers", Nothing, self._workers),
            route("POST", "control", _Command, self._control),
        ]

    async def _workers(self, _: Nothing) -> object:
        return list(map(_worker, self._monitor.workers.nodes()))

    async def _control(self, order: _Command) -> object:
        done = actions.command(self._monitor, order.command, order.arguments, order.worker)
        return {"ok": await done}


def _worker(node: Node) -> dict[str, object]:
    told = {key: value for key, value in (node.overview or {}).items() if key != "held"}
    return told | {
        "name": node.name,
        "id": node.id,
        "status": node.status,
        "detail": node.detail,
        "answers": node.answers,
        "queues": node.queues,
        "heartbeat": node.heartbeat,
    }
