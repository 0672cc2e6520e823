"""The schedules."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from starlette.routing import Route

from aqworker.formats.search import Search
from aqworker.monitor.actions import schedules as actions
from aqworker.monitor.monitor import Monitor
from aqworker.monitor.schedules import SchedulePage, list_schedules
from aqworker.monitor.web.api.routing import Nothing, SlowCache, route


class _Query(Struct, frozen=True):
    q: str = ""
    offset: Annotated[int, Meta(ge=0)] = 0
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class _Named(Struct, forbid_unknown_fields=True):
    name: str


class SchedulesApi:
    def __init__(self, monitor: Monitor) -> None:
        self._app = monitor.app
        self._pages = SlowCache[SchedulePage]()

    def routes(self) -> list[Route]:
        return [
            route("GET", "schedules", Nothing, self._soonest),
            route("GET", "schedules/page", _Query, self._page),
            route("POST", "schedules/run", _Named, self._run),
        ]

    async def _soonest(self, _: Nothing) -> object:
        statuses = await self._app.scheduler().status(limit=1000)
        return [status.as_row() for status in statuses]

    async def _page(self, query: _Query) -> object:
        search = Search(query.q)
        page = await self._pages.get(
            query, lambda: list_schedules(self._app, search, query.offset, query.limit)
        )
        return {
            "schedules": [
                msgspec.structs.asdict(each.row)
                | {"can_run": each.can_run, "warning": each.warning}
                for each in page.schedules
            ],
            "total": page.total,
            "schedulers": page.roll_call.schedulers,
            "warning": page.roll_call.warning,
            "notes": page.notes,
        }

    async def _run(self, schedule: _Named) -> object:
        sent = await actions.run_now(self._app, schedule.name)
        return {"ok": sent.report, "job": sent.job}
