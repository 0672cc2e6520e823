"""The handle by which a sender follows a job."""

import asyncio
import builtins
import functools
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import Any, Generic, TypeVar, cast, overload

from msgspec import Raw
from msgspec.structs import replace

from aqworker.client import Client, following
from aqworker.client.history import with_arguments
from aqworker.client.journal_endings import end_journals
from aqworker.client.plans import Draft
from aqworker.client.portal import refuse_on_loop
from aqworker.client.statuses import JobStatus as JobStatus
from aqworker.client.statuses import status_of
from aqworker.client.tracking import Tracker, fit_to_raise, require_success
from aqworker.client.waiting import on_poll
from aqworker.config import units
from aqworker.control import revoking
from aqworker.durable import signals
from aqworker.durable.streams import Stream, SyncStream
from aqworker.errors import (
    BrokerUnavailable,
    InvalidArgument,
    ResultUnavailable,
    read,
)
from aqworker.formats import previews
from aqworker.formats.codec import TaskCodec, read_plain
from aqworker.formats.records import NO_RESULT, JobState, Record
from aqworker.formats.redaction import redacted
from aqworker.workflows import resuming

T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)

FindCodec = Callable[[str], TaskCodec | None]

_MAX_KEPT_RESULT = 10_000
"""Thousands of tasks can be in line for a slot, so none keeps a larger result until it has one."""
_LEFT_IN_STORE = Raw(b"null")


class Job(Generic[R_co]):
    """One enqueued call. `enqueue` returns it, and `task.job(id)` makes one in any process."""

    __slots__ = ("_client", "_find_codec", "_tracker")

    def __init__(
        self,
        id: str,
        client: Client,
        find_codec: FindCodec,
        sent: Draft | None = None,
        queues: Iterable[str] = (),
    ) -> None:
        self._client = client
        self._find_codec = find_codec
        self._tracker = Tracker(id, client, sent, queues)

    @property
    def id(self) -> str:
        """The job's id, by which `task.job(id)` finds the job in any process."""
        return self._tracker.id

    async def status(self) -> JobStatus:
        """Return where the job stands now, with its arguments, times and earlier attempts.

        Hidden arguments read as `"<hidden>"`. With no store, those over 1 KiB are abridged.
        """
        record = await self._poll()
        return self._status(record and await self._whole(record, None))

    async def watch(self) -> AsyncGenerator[JobStatus]:
        """Yield the job's status now and as it changes, until it ends. Brief states may be skipped.

        Raises ResultUnavailable if there is no record to watch.
        A coroutine task holds no slot while it waits for the next status.
        """
        last = None
        async with aclosing(self._tracker.records()) as records:
            while last is None or not last.state.final:
                last = await self._whole(await self._next_change(records, last), last)
                yield self._status(last)

    async def result(self, timeout: units.Duration | None = None) -> R_co:
        """Wait for the job to end, and return what the task returned.

        Raises TaskFailed, TaskRevoked, TimeoutError, or ResultUnavailable where no result can come.
        Giving up the wait does not affect the job.

        A coroutine task holds no slot while it waits. In a task, this raises WouldDeadlock if the
        job could never end, for example because it is the task's own. If the job hides its
        arguments, a task gets a TaskFailed with no text or traceback, since those may quote them.
        """
        seconds = None if timeout is None else read("timeout", units.seconds, timeout)
        return await self._value(await self._success(seconds), seconds)

    @overload
    def stream(self, type: builtins.type[T], *, start: int = 0) -> Stream[T]: ...
    @overload
    def stream(self, type: object = Any, *, start: int = 0) -> Stream[Any]: ...
    def stream(self, type: object = Any, *, start: int = 0) -> Stream[Any]:
        """Give each item that the task emits, once and in order, while it runs or afterwards.

        Each item must fit `type`. `start` is the `position` that an earlier stream had reached.
        The stream ends when the job succeeds. If the job does not, it raises TaskFailed or
        TaskRevoked after the last item. It raises ResultUnavailable if the job has no record.

        A chain's stream is that of its last step. A coroutine task holds no slot while it waits.
        """
        return Stream(self._tracker, type, start)

    async def signal(self, name: str, value: object = None) -> None:
        """Give a value to the job's `wait_for`. It is kept if the job is not waiting for it yet.

        Raises SignalRefused if the job has ended or is unknown, or if its journal is full.
        The job of a chain stands for all its steps, and a failed job for the one that resumed it.
        """
        await signals.send(self._tracker, name, value, resuming.continuation)

    async def revoke(self, *, terminate: bool = False, signal: str | int = "SIGTERM") -> None:
        """Call the job off: it will not start or retry. With `terminate`, stop it if it is running.

        `signal` is what a pool process is sent. A job that has ended stays as it is.
        The job of a chain stands for all its steps, and a failed job for the one that resumed it.
        With `terminate`, raises NotTerminated if the job, though revoked, may still be running.
        """
        await revoking.revoke_known(self._client, [self._known()], terminate, signal)

    async def resume(self) -> "Job[R_co]":
        """Go on from this job's failure, and return the new job that does so.

        A durable job keeps its finished steps, and a workflow its finished steps and members. Any
        other job runs again. Resuming a job twice gives the same new job, and runs nothing twice.

        Raises NotResumable unless the job has failed and its dead letters are still kept.
        """
        return self._successor(await resuming.resume_job(self._client, self._known()))

    async def forget(self) -> None:
        """Delete the stored result or failure, and the stream. The job then reads as UNKNOWN.

        Raises InvalidArgument if the job has not ended. Does nothing if there is no record.
        A dead letter stays, and so does a revocation.
        """
        await forget_all(self._client, [self])

    def status_sync(self) -> JobStatus:
        """Like `status`, for code that cannot await. It blocks the calling thread."""
        return self._client.run_sync(self.status)

    def watch_sync(self) -> Generator[JobStatus]:
        """Like `watch`, for a plain `for` loop. Each step blocks the calling thread.

        Raises WouldDeadlock on a thread that is running an event loop.
        """
        refuse_on_loop("watch_sync", "async for status in job.watch()")
        last = None
        while last is None or not last.state.final:
            last = self._client.run_sync(functools.partial(self._record_after, last))
            yield self._status(last)

    def result_sync(self, timeout: units.Duration | None = None) -> R_co:
        """Like `result`, for code that cannot await. It blocks the calling thread.

        Raises WouldDeadlock on a thread that is running an event loop.
        """
        refuse_on_loop("result_sync", "await job.result()")
        return self._client.run_sync(lambda: self.result(timeout))

    @overload
    def stream_sync(self, type: builtins.type[T], *, start: int = 0) -> SyncStream[T]: ...
    @overload
    def stream_sync(self, type: object = Any, *, start: int = 0) -> SyncStream[Any]: ...
    def stream_sync(self, type: object = Any, *, start: int = 0) -> SyncStream[Any]:
        """Like `stream`, for a plain `for` loop. Each step blocks the calling thread.

        The loop raises WouldDeadlock on a thread that is running an event loop.
        """
        return SyncStream(self._tracker, type, start)

    def signal_sync(self, name: str, value: object = None) -> None:
        """Like `signal`, for code that cannot await. It blocks the calling thread."""
        self._client.run_sync(lambda: self.signal(name, value))

    def revoke_sync(self, *, terminate: bool = False, signal: str | int = "SIGTERM") -> None:
        """Like `revoke`, for code that cannot await. It blocks the calling thread."""
        self._client.run_sync(lambda: self.revoke(terminate=terminate, signal=signal))

    def resume_sync(self) -> "Job[R_co]":
        """Like `resume`, for code that cannot await. It blocks the calling thread."""
        return self._client.run_sync(self.resume)

    def forget_sync(self) -> None:
        """Like `forget`, for code that cannot await. It blocks the calling thread."""
        self._client.run_sync(self.forget)

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    async def _success(self, seconds: float | None) -> Record:
        """Wait for the job's end, and raise unless that is a success."""
        return require_success(await self._end(seconds))

    async def _end(self, seconds: float | None) -> Record:
        record = None
        # A timeout of 0 asks for one look, which still takes a round trip.
        patience = self._client.settings.broker_connection_timeout if seconds == 0 else seconds
        with suppress(TimeoutError):
            async with (
                self._tracker.waiting(endless=seconds is None) as waiting,
                self._client.endless_wait() if patience is None else asyncio.timeout(patience),
                aclosing(self._tracker.records()) as records,
            ):
                record = self._tracker.require(await anext(records))
                while not record.state.final and seconds != 0:
                    waiting.on_record(record)
                    record = self._tracker.require(await anext(records))
                is_large = len(record.result) > _MAX_KEPT_RESULT
                if is_large and waiting.has_begun and self._tracker.mailbox is None:
                    record = replace(record, result=_LEFT_IN_STORE)
        record = record and fit_to_raise(record)
        if record is None or not record.state.final:
            why = self._why_unfinished(record)
            raise TimeoutError(f"job {self.id!r} did not end within {seconds:g} s: {why}")
        return record

    def _why_unfinished(self, record: Record | None) -> str:
        if record is None:
            return "the store has not answered"
        if record.failure and record.state is not JobState.WAITING:
            return f"it is {record.state}, after {record.failure.brief()}"
        if record.state is JobState.STARTED:
            return f"it is {record.state}"
        if record.state is JobState.WAITING:
            return f"it is {record.state} for {previews.awaited(record.waiting_for)}"
        queues = " and ".join(map(repr, sorted(set(self._tracker.queues)))) or "its queue"
        outbox = ", and that they have outbox_url" if self._client.settings.outbox_url else ""
        return (
            f"it is {record.state}. Unless it is delayed or the workers are busy, "
            f"check that one of them has the task {record.task!r} and consumes {queues}{outbox}"
        )

    async def _value(self, success: Record, seconds: float | None) -> R_co:
        if success.result is _LEFT_IN_STORE:
            patience = None if seconds is None else self._client.settings.broker_connection_timeout
            async with asyncio.timeout(patience):
                success = await self._tracker.read_patiently(success.token)
        if not success.result:
            raise self._tracker.keeps_no_result()
        codec = self._find_codec(success.task)
        try:
            return cast(R_co, (codec.decode_result if codec else read_plain)(success.result))
        except InvalidArgument as error:
            raise ResultUnavailable(f"job {self.id!r} succeeded, but {error}") from None

    async def _record_after(self, last: Record | None) -> Record:
        async with aclosing(self._tracker.records()) as records:
            return await self._whole(await self._next_change(records, last), last)

    async def _poll(self) -> Record | None:
        if record := await self._tracker.read():
            on_poll(record)
        return record

    async def _whole(self, record: Record, last: Record | None) -> Record:
        """Add large arguments to a record. They are read only if `last` does not have them."""
        if not record.args_size:
            return record
        if last and len(last.args) + len(last.kwargs) == record.args_size:
            return replace(record, args=last.args, kwargs=last.kwargs, args_size=0)
        with suppress(BrokerUnavailable):  # a watch outlasts an outage
            record = await with_arguments(self._client.session().backend.store, record)
        return record

    async def _next_change(
        self, records: AsyncGenerator[Record | None], last: Record | None
    ) -> Record:
        async with self._tracker.waiting(endless=False) as waiting:
            if last is not None:
                waiting.on_record(last)
            while True:
                record = replace(self._tracker.require(await anext(records)), result=NO_RESULT)
                if record.state.final:
                    await records.aclose()  # or it keeps the result while the task awaits a slot
                if last is None or _standing(record) != _standing(last):
                    return record

    async def _has_ended(self) -> bool:
        """A job that was sent with a record, and has none now, ended before that expired."""
        record, job = await self._poll(), self._tracker
        state = record.state if record else JobState.UNKNOWN
        return state.final or (state is JobState.UNKNOWN and job.is_tracked and not job.is_held)

    def _successor(self, id: str) -> "Job[R_co]":
        return Job(id, self._client, self._find_codec)

    def _known(self) -> following.KnownJob:
        return self._tracker.known()

    def _status(self, record: Record | None) -> JobStatus:
        if record is None:
            return JobStatus(self.id, JobState.UNKNOWN)
        codec = None if record.hides_arguments else self._find_codec(record.task)
        if codec and codec.hides_arguments:  # which a sender by name could not know
            shown = redacted(record, hidden=True)
            record = replace(shown, failure=record.failure, waiting_for=record.waiting_for)
        return status_of(record)


def _standing(record: Record) -> tuple[object, ...]:
    """Return what statuses are compared by, without decoding any arguments."""
    return record.state, record.attempt, record.progress, record.failure, record.waiting_for


async def forget_all(client: Client, jobs: Sequence[Job[Any]]) -> None:
    records = await asyncio.gather(*(job._tracker.read() for job in jobs))
    for job, record in zip(jobs, records, strict=True):
        if job._tracker.is_held or (record and not record.state.final):
            raise InvalidArgument(
                f"job {job.id!r} has not ended, so it has no result to forget. Wait for it or "
                "revoke it first. To store no result at all, set ignore_result on its task"
            )
    for job in jobs:
        if job._tracker.mailbox is not None:
            job._tracker.mailbox.forget()
    backend, ended = client.session().backend, list(filter(None, records))
    await end_journals(backend, client.settings, ended)  # the worker may not have got to that yet
    await following.forget(backend.store, ended)
