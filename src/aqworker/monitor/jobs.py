"""The jobs that a monitor shows: those of `app.jobs`, and those that only events tell of."""

import asyncio
import contextlib
from collections.abc import Callable
from itertools import islice

from msgspec import Struct

from aqworker.app import App
from aqworker.client import following
from aqworker.client.statuses import as_datetime, status_of
from aqworker.drivers.history import END_OF_TIME, Position, microseconds
from aqworker.errors import AqworkerError
from aqworker.events import State, TaskState
from aqworker.events.views import FINAL
from aqworker.formats import previews
from aqworker.formats.masking import HIDDEN
from aqworker.formats.records import Record
from aqworker.formats.redaction import redacted
from aqworker.history import JobPage, cursors
from aqworker.history.secrecy import Secrecy
from aqworker.monitor.holders import Holders
from aqworker.monitor.job_filters import JobFilter, position_of_events, position_of_status
from aqworker.monitor.job_views import JobView, format_arguments, view_of, view_of_events
from aqworker.monitor.workers import Workers

SLICE = 0.3
"""How many seconds a search runs before it shows what it has found so far."""

_PATIENCE = 3.0
_AWAY = "The broker is away, so only the jobs that this monitor has heard of are listed."

_Row = tuple[Position, JobView]


class JobList(Struct):
    """Newest first. The other fields are like those of `JobPage`."""

    jobs: list[JobView]
    next: str | None = None
    notes: tuple[str, ...] = ()
    timed_out: bool = False
    searched_to: float | None = None


class Arguments(Struct):
    text: str | None
    """None if they are not kept anywhere."""
    abridged: bool = False


class JobFinder:
    def __init__(
        self, app: App, state: State, workers: Workers, is_away: Callable[[], bool]
    ) -> None:
        self._app = app
        self._state = state
        self._workers = workers
        self._is_away = is_away
        self._hidden: set[str] = set()
        """The tasks that the app or any worker, even one that has gone, says hide arguments."""
        self._plain: set[str] = set()
        self._secrecy = Secrecy(self._hidden.__contains__, self._plain)
        self.history = app.jobs.hiding(self._hidden, confirmed=self._plain)
        """`app.jobs`, which here also hides what the workers say is hidden."""
        self.holders = Holders(workers)

    def task_names(self) -> list[str]:
        """Return the tasks that the app, a worker or an event has named."""
        told = (name for each in self._workers.overviews.values() for name in each["tasks"])
        heard = (each.name for each in islice(reversed(self._state.tasks.values()), 1000))
        return sorted({*self._app.tasks, *told, *filter(None, heard)})

    async def find(
        self, wanted: JobFilter, before: str = "", limit: int = 100, seconds: float = SLICE
    ) -> JobList:
        """Return a page of jobs. `before` is the `next` of the page before it."""
        is_open = wanted.until is None or wanted.until >= END_OF_TIME.at // 10**6
        ceiling = END_OF_TIME if is_open else Position(microseconds(wanted.until or 0), "")
        before = before or str(cursors.Cursor(ceiling))
        top = cursors.reached(before)
        # Taken first, or a job that is sent during the read would seem to be missing from history.
        heard = [(position_of_events(each), each) for each in self._state.tasks.values()]
        page = await self._read_history(wanted, before, limit, seconds)

        rows, position = list[_Row](), top
        for status in page:
            position = position_of_status(status) or position
            rows.append((position, self._judged(view_of(status, self._state.tasks.get(status.id)))))
        since = Position(microseconds(wanted.since or 0), "")
        bottom = max(since, cursors.reached(page.next)) if page.next else since
        listed = {status.id for status in page}
        unlisted = [row for row in heard if bottom <= row[0] < top and row[1].uuid not in listed]
        rows += await self._from_events(unlisted, wanted, limit + 1)
        rows.sort(key=lambda row: row[0], reverse=True)

        jobs = [job for _, job in rows[:limit] if wanted.has_state_of(job)]
        for job in jobs:
            job.traceback = None
        notes = page.notes[:-1] if page.timed_out else page.notes
        if len(rows) > limit:
            return JobList(jobs, str(cursors.Cursor(rows[limit - 1][0])), notes)
        searched_to = page.searched_to.timestamp() if page.searched_to else None
        return JobList(jobs, page.next, notes, page.timed_out and len(jobs) < limit, searched_to)

    async def glance(self, id: str) -> JobView | None:
        """Return what a job's record and its events say. This costs one read of the store."""
        record = None if self._is_away() else await following.look_up(self._app.backend(), id)
        return self._view(id, record and redacted(record, self._secrecy.hides(record)))

    async def look_up(self, id: str) -> JobView | None:
        """Like `glance`, and a job with no record is sought in the queues and the dead letters."""
        job = await self.glance(id)
        if job and (job.recorded or job.state in ("STARTED", "SUCCESS") or self._is_away()):
            return job
        try:
            return self._view(id, await self.history.record(id, whole=False, timeout=_PATIENCE))
        except TimeoutError as error:
            if job is None:
                raise AqworkerError(str(error)) from None
            return job

    async def arguments(self, id: str) -> Arguments:
        """Return a job's whole arguments, laid out for reading."""
        with contextlib.suppress(TimeoutError, RecursionError):
            status = await self.history.get(id, timeout=_PATIENCE)
            if status and status.args is not None:
                text = await asyncio.to_thread(format_arguments, status.args, status.kwargs or {})
                return Arguments(text, status.abridged)
        return Arguments(None)

    def catch_up(self) -> None:
        """Learn from the workers' latest answers what they are running, and what they hide."""
        self._plain |= self._workers.unhidden_tasks()
        self._hidden.update(name for name, task in self._app.tasks.items() if task.hides_arguments)
        for overview in self._workers.overviews.values():
            self._hidden.update(name for name, task in overview["tasks"].items() if task["hidden"])
            for recap in overview["active"]:
                known = self._state.tasks.get(recap["uuid"])
                if known is None or known.args is None or known.state not in FINAL | {"STARTED"}:
                    self._state.event(recap | {"hostname": overview["hostname"], "runtime": None})
        self.holders.update()
        for task in self._state.unfinished_tasks():
            in_worker = task.state in ("RECEIVED", "STARTED", "UNKNOWN")
            task.lost = in_worker and self.holders.is_lost(task.uuid, task.hostname, task.timestamp)

    async def _read_history(
        self, wanted: JobFilter, before: str, limit: int, seconds: float
    ) -> JobPage:
        if self._is_away():
            page = JobPage()
            page.notes = (_AWAY,)
            return page
        return await self.history.list(
            wanted.task,
            wanted.recorded_states,
            wanted.queue,
            wanted.text,
            before,
            limit,
            since=None if wanted.since is None else as_datetime(wanted.since),
            timeout=seconds,
        )

    async def _from_events(
        self, heard: list[tuple[Position, TaskState]], wanted: JobFilter, most: int
    ) -> list[_Row]:
        async def as_row(position: Position, task: TaskState) -> _Row:
            # A job may have gone on with no event, as when it is revoked in its queue.
            stored = None if task.state in FINAL else await self.glance(task.uuid)
            return position, stored or self._view_of_events(task)

        heard.sort(key=lambda row: row[0], reverse=True)
        found = (row for row in heard if wanted.may_want(row[1], row[1].name in self._hidden))
        return await asyncio.gather(*(as_row(*row) for row in islice(found, most)))

    def _view(self, id: str, record: Record | None) -> JobView | None:
        heard = self._state.tasks.get(id)
        if record is None:
            return self._view_of_events(heard) if heard else None
        view = view_of(status_of(record), heard)
        if record.result and view.result is None:
            view.result = repr(HIDDEN if view.hides_arguments else previews.value(record.result))
        return self._judged(view)

    def _view_of_events(self, heard: TaskState) -> JobView:
        view = view_of_events(heard)
        if view.name in self._hidden and view.hostname is None:  # its sender may not have known
            view.args, view.kwargs, view.hides_arguments = repr((HIDDEN,)), "{}", True
        return view

    def _judged(self, job: JobView) -> JobView:
        if job.state == "STARTED" and self.holders.is_lost(job.uuid, job.hostname, job.started):
            job.state = "UNKNOWN"
        return job
