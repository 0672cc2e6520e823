"""The delayed tasks."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct
from starlette.routing import Route

from aqworker.client.event_publisher import introduce
from aqworker.client.following import KnownJob
from aqworker.config import names
from aqworker.control.scheduled import LIMIT
from aqworker.drivers.scans import END_OF_TIME, ScanPosition
from aqworker.errors import read
from aqworker.formats.message import is_held_back
from aqworker.formats.search import Search
from aqworker.monitor.actions import delayed as actions
from aqworker.monitor.delayed import DelayedFinder, DelayedPage, DelayedTask
from aqworker.monitor.monitor import Monitor
from aqworker.monitor.web.api.routing import Nothing, SlowCache, route
from aqworker.queues import QueueStats


class _Query(Struct, frozen=True):
    queue: str = ""
    q: str = ""
    after: str = ""
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class _Job(Struct, forbid_unknown_fields=True):
    id: str
    token: Annotated[str, Meta(pattern="^[0-9a-f]{0,32}\\Z")]
    due: Annotated[float, Meta(ge=0, le=END_OF_TIME)]


class DelayedApi:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._app = monitor.app
        self._first: SlowCache[list[DelayedTask]] = SlowCache()
        self._pages: SlowCache[DelayedPage] = SlowCache()

    def routes(self) -> list[Route]:
        return [
            route("GET", "delayed", _Query, self._delayed),
            route("GET", "scheduled", Nothing, self._scheduled),
            route("POST", "delayed/revoke", _Job, self._revoke),
        ]

    async def _delayed(self, query: _Query) -> object:
        queues = await self._app.queues.names(query.queue) if query.queue else [*self._stats]
        page = await self._pages.get((query, queues), lambda: self._page(queues, query))
        counted = [self._stats[queue] for queue in queues if queue in self._stats]
        counts = [each.delayed - (each.behind or 0) for each in counted if each.delayed is not None]
        return {
            "tasks": list(map(_describe, page.tasks)),
            "next": page.next and str(page.next),
            "looked_at": page.looked_at,
            "total": sum(counts) if len(counts) == len(queues) else None,
            "notes": [*page.notes, *self._note_on_held_back(queues)],
        }

    async def _scheduled(self, _: Nothing) -> object:
        queues = [*self._stats]
        return list(map(_describe, await self._first.get(queues, lambda: self._soonest(queues))))

    async def _revoke(self, job: _Job) -> object:
        known = KnownJob(read("id", names.name, job.id), job.token, job.due)
        try:
            return {"ok": await actions.revoke(self._monitor, known)}
        finally:
            await self._pages.forget()
            await self._first.forget()

    @property
    def _stats(self) -> dict[str, QueueStats]:
        return self._monitor.queues.stats

    def _note_on_held_back(self, queues: list[str]) -> Iterator[str]:
        backlogs = self._monitor.queues.backlogs
        if any("rate_limit" in backlogs[queue].held_back for queue in queues if queue in backlogs):
            yield (
                "Tasks that a rate_limit holds back wait here between their visits to a worker. "
                "Their queues count them as backlog, and not as delayed."
            )

    async def _page(self, queues: list[str], query: _Query) -> DelayedPage:
        search, after = Search(query.q), ScanPosition.parse(query.after) if query.after else None
        lanes = [lane for queue in queues for lane in self._app.queues.lanes(queue)]
        finder = DelayedFinder(self._app.backend(), self._monitor.workers.unhidden_tasks())
        return await finder.page(lanes, search, after, query.limit)

    async def _soonest(self, queues: list[str]) -> list[DelayedTask]:
        tasks: list[DelayedTask] = []
        after = ""
        while left := LIMIT - len(tasks):
            page = await self._page(queues, _Query(after=after, limit=left))
            tasks += page.tasks
            if not (after := str(page.next or "")):
                break
        return tasks


def _describe(task: DelayedTask) -> dict[str, object]:
    return introduce(task.message, task.queue) | {
        "token": task.message.token,
        "due": task.due,
        "attempt": task.message.attempt,
        "held_back": is_held_back(task.message),
        "revoked": task.revoked,
        "revoked_until": task.revoked_until,
    }
