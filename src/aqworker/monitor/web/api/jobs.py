"""Finding, reading and revoking jobs."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict
from starlette.exceptions import HTTPException
from starlette.routing import Route

from aqworker.monitor.actions import jobs as actions
from aqworker.monitor.job_filters import JobFilter
from aqworker.monitor.job_views import JobView
from aqworker.monitor.jobs import SLICE
from aqworker.monitor.monitor import Monitor
from aqworker.monitor.web.api.routing import SlowCache, route

_WHOLE_SEARCH = 10.0


class _Search(Struct):
    q: str = ""
    state: str = ""
    task: str = ""
    queue: str = ""
    since: str = ""
    until: str = ""
    before: str = ""
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100

    def filter(self) -> JobFilter:
        return JobFilter.typed(self.q, self.state, self.task, self.queue, self.since, self.until)


class _Job(Struct, forbid_unknown_fields=True):
    id: str
    terminate: bool = False


class JobsApi:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._looked_up: SlowCache[JobView | None] = SlowCache()

    def routes(self) -> list[Route]:
        return [
            route("GET", "tasks", _Search, self._tasks),
            route("GET", "jobs", _Search, self._jobs),
            route("GET", "task", _Job, self._task),
            route("GET", "task/arguments", _Job, self._arguments),
            route("POST", "revoke", _Job, self._revoke),
        ]

    async def _tasks(self, search: _Search) -> object:
        """A plain list has no room to say that the search is unfinished, so that is an error."""
        find = self._monitor.jobs.find
        found = await find(search.filter(), search.before, search.limit, _WHOLE_SEARCH)
        if found.timed_out:
            raise HTTPException(503, "the search takes too long. Page through api/jobs instead")
        return found.jobs

    async def _jobs(self, search: _Search) -> object:
        found = await self._monitor.jobs.find(search.filter(), search.before, search.limit, SLICE)
        return asdict(found) | {"tasks": self._monitor.jobs.task_names()}

    async def _task(self, job: _Job) -> object:
        found = await self._looked_up.get(job.id, lambda: self._monitor.jobs.look_up(job.id))
        if found is None:
            raise HTTPException(404, f"no task with the id {job.id!r} has been seen or is stored")
        return found

    async def _arguments(self, job: _Job) -> object:
        return await self._monitor.jobs.arguments(job.id)

    async def _revoke(self, job: _Job) -> object:
        try:
            return {"ok": await actions.revoke(self._monitor, job.id, job.terminate)}
        finally:
            await self._looked_up.forget()
