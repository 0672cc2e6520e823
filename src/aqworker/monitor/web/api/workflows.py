"""The picture of a workflow or a durable job, and what can be done to it."""

import re
from functools import partial

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.routing import Route

from aqworker.config import names
from aqworker.errors import ImproperlyConfigured, InvalidArgument, read
from aqworker.monitor.actions import workflows as actions
from aqworker.monitor.monitor import Monitor
from aqworker.monitor.web.api.routing import route
from aqworker.monitor.workflows.pictures import Pictures

_PAGE = re.compile(r"(\w{1,16})-([0-9]{1,9})")
_MAX_PAGES = 20


class _Job(Struct, forbid_unknown_fields=True):
    id: str

    def __post_init__(self) -> None:
        self.id = read("a job's id", names.name, self.id)


class _Look(_Job):
    pages: str = ""


class _Revocation(_Job):
    terminate: bool = False


class _Signal(_Job):
    name: str
    value: str = ""
    """JSON, as text."""


class WorkflowsApi:
    def __init__(self, monitor: Monitor) -> None:
        self._app = monitor.app
        self._pictures = Pictures(monitor.jobs.history, monitor.jobs.holders.is_lost)
        self._ongoing = monitor.ongoing

    def routes(self) -> list[Route]:
        return [
            route("GET", "workflow", _Look, self._workflow),
            route("POST", "workflow/resume", _Job, self._resume),
            route("POST", "workflow/revoke", _Revocation, self._revoke),
            route("POST", "signal", _Signal, self._signal),
        ]

    async def _workflow(self, look: _Look) -> object:
        try:
            picture = await self._pictures.draw(look.id, _read_pages(look.pages))
        except ImproperlyConfigured as lack:
            raise HTTPException(501, str(lack)) from None
        if picture is None:
            raise HTTPException(
                404,
                f"the store has no job or workflow with the id {look.id!r}. If this is a step that "
                "has not been sent, or whose record has expired, try the id of its workflow",
            )
        picture.action_reports = list(self._ongoing.reports(look.id))
        return picture

    async def _resume(self, job: _Job) -> object:
        resume = partial(actions.resume, self._app, self._pictures, job.id)
        return {"ok": await self._ongoing.run(job.id, "Resuming", resume)}

    async def _revoke(self, job: _Revocation) -> object:
        revoke = partial(actions.revoke, self._app, self._pictures, job.id, job.terminate)
        name = "Terminating" if job.terminate else "Revoking"
        return {"ok": await self._ongoing.run(job.id, name, revoke)}

    async def _signal(self, signal: _Signal) -> object:
        return {"ok": await actions.signal(self._app, signal.id, signal.name, signal.value)}


def _read_pages(text: str) -> dict[str, int]:
    pages = {}
    for each in filter(None, text.split(",")[-_MAX_PAGES:]):
        if (match := _PAGE.fullmatch(each)) is None:
            raise InvalidArgument(f"pages must be a list such as journal-2,g1a2b-0, not {text!r}")
        pages[match[1]] = int(match[2])
    return pages
