"""The queues, and what can be done to them."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.routing import Route

from aqworker.errors import BrokerUnavailable
from aqworker.monitor.actions import queues as actions
from aqworker.monitor.depths import DepthHistory
from aqworker.monitor.keys import BusyKeys, busiest_keys
from aqworker.monitor.monitor import Monitor
from aqworker.monitor.queues import MAX_HISTORIES
from aqworker.monitor.rates import SPAN
from aqworker.monitor.web.api.routing import SlowCache, route

POINTS = 120

_POINTS_IN_A_ROW = 40


class Span(Struct, kw_only=True):
    seconds: Annotated[int, Meta(ge=POINTS, le=SPAN)] = POINTS


class _Named(Span):
    name: str


class _Queue(Struct, forbid_unknown_fields=True):
    queue: str


def describe_queues(monitor: Monitor) -> list[dict[str, object]]:
    consumed = Counter(q for node in monitor.workers.nodes() if node.answers for q in node.queues)
    return [
        {"name": name, "workers": consumed[name]}
        | msgspec.to_builtins(stats)
        | msgspec.to_builtins(monitor.queues.backlogs[name])
        for name, stats in monitor.queues.stats.items()
    ]


def backlog_line(history: DepthHistory, span: Span, count: int) -> list[int | None]:
    return [point.backlog for point in history.points(time.time(), span.seconds // count, count)]


class QueuesApi:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._queues = monitor.queues
        self._keys: SlowCache[BusyKeys] = SlowCache()

    def routes(self) -> list[Route]:
        return [
            route("GET", "queues", Span, self._list),
            route("GET", "queue", _Named, self._one),
            route("GET", "queue/keys", _Named, self._busiest_keys),
            route("POST", "queues/pause", _Queue, self._pause),
            route("POST", "queues/resume", _Queue, self._resume),
            route("POST", "queues/purge", _Queue, self._purge),
        ]

    async def _list(self, span: Span) -> object:
        queues, histories = describe_queues(self._monitor), self._queues.histories
        for queue in queues:
            history = histories.get(str(queue["name"]))
            queue["line"] = backlog_line(history, span, _POINTS_IN_A_ROW) if history else []
        return queues

    async def _one(self, asked: _Named) -> object:
        if not await self._queues.find(name := asked.name):
            raise HTTPException(404, f"no queue named {name!r} is known")
        history = self._queues.histories.get(name, DepthHistory())
        (figures,) = (each for each in describe_queues(self._monitor) if each["name"] == name)
        return figures | {
            "points": history.points(time.time(), asked.seconds // POINTS, POINTS),
            "consumers": [
                {"name": node.name, "status": node.status}
                | dict(node.overview.get("by_queue", {}).get(name, {}) if node.overview else {})
                for node in self._queues.consumers(name)
            ],
            "purge": (purge := self._queues.purges.get(name)) and _describe_purge(purge),
            "notes": list(self._notes(name)),
        }

    async def _busiest_keys(self, asked: _Named) -> object:
        waitlists = self._monitor.app.backend().store.waitlists
        unhidden = self._monitor.workers.unhidden_tasks()
        if asked.name not in self._queues.stats:
            return BusyKeys()
        try:
            return await self._keys.get(
                asked.name, lambda: busiest_keys(waitlists, asked.name, unhidden)
            )
        except BrokerUnavailable as error:
            return BusyKeys(notes=[f"The keys cannot be read: {error}."])

    async def _pause(self, chosen: _Queue) -> object:
        return {"ok": await actions.set_paused(self._monitor, chosen.queue, True)}

    async def _resume(self, chosen: _Queue) -> object:
        return {"ok": await actions.set_paused(self._monitor, chosen.queue, False)}

    async def _purge(self, chosen: _Queue) -> object:
        return {"ok": await actions.purge(self._monitor, chosen.queue)}

    def _notes(self, name: str) -> Iterator[str]:
        stats = self._queues.stats[name]
        if stats.behind is None:
            yield "The store does not answer, so these figures leave out keyed and suspended jobs."
        elif stats.oldest_age is None:
            yield (
                "This broker cannot tell a task's age without delivering it. The age here is a "
                "lower bound, from what workers hold and from how long the queue has stood still."
            )
        if stats.delayed is None and stats.behind is not None:
            yield "This broker cannot count delayed tasks."
        if held := self._queues.held_by_silent(name):
            yield (
                f"Blocked workers hold about {held:,} more of its tasks, running or prefetched. "
                "These figures leave them out until those workers answer."
            )
        if name not in self._queues.histories:
            yield f"Only {MAX_HISTORIES} queues have a history, and this is not one of them."


def _describe_purge(purge: asyncio.Task[int]) -> dict[str, object]:
    if not purge.done() or purge.cancelled():
        return {"is_running": not purge.done(), "count": None, "error": None}
    error = purge.exception()
    count = None if error else purge.result()
    return {"is_running": False, "count": count, "error": error and str(error)}
