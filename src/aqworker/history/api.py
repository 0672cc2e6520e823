"""`app.jobs`."""

import builtins
import contextlib
import time
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, Self

from aqworker.client import Client, following
from aqworker.client.backfill import backfill
from aqworker.client.history import read_failed, with_arguments
from aqworker.client.statuses import EPOCH, JobStatus, status_of
from aqworker.config import names, units
from aqworker.drivers.broker import Lane
from aqworker.drivers.history import END_OF_TIME, Position, microseconds, position_of
from aqworker.errors import InvalidArgument, read
from aqworker.formats import records
from aqworker.formats.records import JobState, Record
from aqworker.formats.redaction import redacted
from aqworker.history import buried, cursors, queued
from aqworker.history.criteria import Criteria, is_blank, past_time
from aqworker.history.cursors import Cursor
from aqworker.history.listing import Lister
from aqworker.history.paging import JobPage
from aqworker.history.running import Workers
from aqworker.history.secrecy import Secrecy
from aqworker.queues import Queues
from aqworker.tasks import Task

_PATIENCE = 10.0
_TO_COMPLETE = 1.0
"""How many seconds are spent on finding the arguments of a job whose record has none."""


@dataclass(eq=False, repr=False)
class Jobs:
    """`app.jobs`. It shows jobs to operators, so it hides hidden arguments and what quotes them."""

    _client: Client
    _queues: Queues
    _secrecy: Secrecy

    async def list(
        self,
        task: str | Task[..., Any] | None = None,
        state: str | Iterable[str] | None = None,
        queue: str | None = None,
        search: str | None = None,
        before: str | JobStatus | datetime | None = None,
        limit: int = 100,
        *,
        since: datetime | units.Duration | None = None,
        timeout: units.Duration = _PATIENCE,
    ) -> JobPage:
        """Return the jobs that match every filter, newest first by their time of enqueue.

        `state` is one or more of `JobState`, or words such as "failed", "running" and "delayed".
        Each word of `search` must occur in the id, the task, the arguments or an error.
        `before` is the `next` of the previous page, or else a status, a job's id or a time.
        `since` is a time, or a duration such as "1h".

        After about `timeout`, it returns what it has found, and the page's `notes` say so.
        Arguments over 1 KiB are searched whole but listed abridged. `get` has them whole.
        """
        criteria = Criteria.checked(task, state, queue, search, since, self._secrecy.hides)
        limit = read("limit", units.count, limit)
        seconds = read("timeout", units.positive_seconds, timeout)
        cursor = await self._cursor(before)
        return await Lister(self._client, self._queues, criteria, cursor, limit, seconds).page()

    async def get(self, id: str, *, timeout: units.Duration = _PATIENCE) -> JobStatus | None:
        """Return a job with its whole arguments, or None if `list` could not find it either.

        A job that has no record is looked for in the queues and among the dead letters. Raises
        TimeoutError if those are too long to look through in `timeout`.
        """
        record = await self.record(id, timeout=timeout)
        return None if record is None else status_of(record)

    def hiding(self, tasks: Container[str], confirmed: Container[str] | None = None) -> Self:
        """Return a view that also hides the arguments of these tasks.

        With `confirmed`, a job that was sent by name is hidden unless its task is one of those.
        """
        known = self._secrecy.is_hidden
        return replace(self, _secrecy=Secrecy(lambda task: task in tasks or known(task), confirmed))

    async def record(
        self, id: str, *, whole: bool = True, timeout: units.Duration = _PATIENCE
    ) -> Record | None:
        """Like `get`. Without `whole`, a job that has a record costs one read."""
        id = read("a job's id", names.name, id.strip() if isinstance(id, str) else id)
        seconds = read("timeout", units.positive_seconds, timeout)
        if (record := await self._stored(id)) is None:
            try:
                record = await self._unrecorded(id, time.monotonic() + seconds)
            except TimeoutError:
                raise TimeoutError(
                    f"job {id!r} has no record, and the queues and dead letters could not all be "
                    f"searched for it in {seconds:g} s"
                ) from None
        elif whole:
            record = await self._completed(record)
        if record is None:
            return None
        record = redacted(record, self._secrecy.hides(record))
        return record if whole else records.abridged(record)

    async def _stored(self, id: str) -> Record | None:
        backend = self._client.session().backend
        return await following.look_up(backend, id) or await read_failed(backend.store, id)

    async def _completed(self, record: Record) -> Record:
        backend = self._client.session().backend
        if (record := await with_arguments(backend.store, record)).args and not record.args_size:
            return record
        deadline = time.monotonic() + _TO_COMPLETE
        with contextlib.suppress(TimeoutError):
            if not record.state.final and record.state is not JobState.WAITING:
                job = await queued.find(backend, await self._lanes(), record.id, deadline)
                if job and job.message.token == record.token:
                    return job.completing(record)
            elif record.state.final and record.failure and not record.args:
                dead = await self._buried(record.id, deadline)
                if dead and dead.token == record.token:
                    dead.worker, dead.started = record.worker, record.started
                    dead.progress = record.progress
                    return dead
        return record

    async def _unrecorded(self, id: str, deadline: float) -> Record | None:
        """Look in the order in which a job moves, so that it cannot slip past."""
        backend, workers = self._client.session().backend, Workers(self._client)
        if job := await queued.find(backend, await self._lanes(), id, deadline):
            (record,) = await queued.Inspector(backend, workers.holding).unrecorded([job])
            return record
        if backend.broker.due_caveat and (held := await workers.holding([id], whole=True)):
            return held[id]
        return await self._buried(id, deadline)

    async def _buried(self, id: str, deadline: float) -> Record | None:
        backend, settings = self._client.session().backend, self._client.settings
        queues = await self._queues.names()
        if not (backend.store.keeps_records and settings.history):
            return await buried.find(backend.broker, queues, id, deadline)
        await backfill(backend, settings, queues, deadline - time.monotonic())
        record = await read_failed(backend.store, id)
        return record and await with_arguments(backend.store, record)

    async def _lanes(self) -> builtins.list[Lane]:
        return [lane for name in await self._queues.names() for lane in self._queues.lanes(name)]

    async def _cursor(self, before: object) -> Cursor:
        if is_blank(before):
            return Cursor()
        if isinstance(before, JobStatus) and before.enqueued_at:
            return Cursor(((before.enqueued_at - EPOCH) // timedelta(microseconds=1), before.id))
        if isinstance(before := getattr(before, "id", before), str):
            if (before := before.strip()).startswith(cursors.PREFIX):
                return cursors.parse(before)
            return Cursor(await self._place_of(before))
        return Cursor(_at(read("before", past_time, before)))

    async def _place_of(self, text: str) -> Position:
        """Any text can be a job's id. A bare number is no duration here, as `4711` is an id."""
        id = read("before", names.name, text)
        if (record := await self._stored(id)) is None:
            with contextlib.suppress(ValueError):
                if not text.isdigit():
                    return _at(past_time(text))
            if units.is_moment(text):
                read("before", past_time, text)
            record = await self.record(id, whole=False)
        if record is None:
            raise InvalidArgument(
                f"before must be a page's `next`, a time such as '2030-01-31T09:00Z' or '1h', or "
                f"the id of a job that still exists, not {text!r}"
            )
        return position_of(record)


def _at(moment: float) -> Position:
    return (
        Position(microseconds(moment), "") if moment * 1e6 < END_OF_TIME.at - 1e6 else END_OF_TIME
    )
