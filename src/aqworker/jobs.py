"""The handles by which a sender follows a job, or a group of them."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from msgspec import Raw
from msgspec.structs import replace

from aqworker.client import Client, following
from aqworker.client.plans import Draft
from aqworker.client.waiting import Waiting, on_poll
from aqworker.config import units
from aqworker.context import running_job
from aqworker.control import revoking
from aqworker.drivers.backend import Backend
from aqworker.errors import (
    InvalidArgument,
    ResultUnavailable,
    TaskFailed,
    TaskRevoked,
    WouldDeadlock,
    no_store,
    read,
)
from aqworker.formats.codec import TaskCodec, read_plain
from aqworker.formats.previews import HIDDEN
from aqworker.formats.records import NO_RESULT, Failure, JobState, Progress, Record
from aqworker.runtime.timing import stop

R_co = TypeVar("R_co", covariant=True)

FindCodec = Callable[[str], TaskCodec | None]

_MAX_KEPT_RESULT = 10_000
"""Thousands of tasks can be in line for a slot, so none keeps a larger result until it has one."""
_LEFT_IN_STORE = Raw(b"null")


@dataclass(frozen=True, slots=True)
class JobStatus:
    """A job at one moment."""

    id: str
    """The job's id."""
    state: JobState
    """Where the job stands."""
    attempt: int = 0
    """The attempt that is waiting, is running or was the last. 0 if the job is UNKNOWN."""
    progress: Progress | None = None
    """What the task last reported through `current_job().progress()`, if anything."""
    failure: Failure | None = None
    """Why the job failed or was revoked, or in RETRY, why the previous attempt failed."""


class Job(Generic[R_co]):
    """One enqueued call. `enqueue` returns it, and `task.job(id)` makes one in any process."""

    __slots__ = (
        "_client",
        "_eta",
        "_find_codec",
        "_held",
        "_limit_key",
        "_mailbox",
        "_queues",
        "_token",
        "_tracked",
        "id",
    )

    def __init__(
        self,
        id: str,
        client: Client,
        find_codec: FindCodec,
        sent: Draft | None = None,
        queues: Iterable[str] = (),
    ) -> None:
        self.id = id
        """The job's id, by which `task.job(id)` finds the job in any process."""
        self._client = client
        self._find_codec = find_codec
        self._token = sent.message.token if sent else None
        if sent and sent.is_staged and sent.message.unique:
            self._token = None  # a job with the same id may yet turn out to have the key
        self._tracked = sent.message.tracked if sent else True
        self._eta = sent.message.eta if sent else None
        self._mailbox = sent.mailbox if sent else None
        self._queues = (sent.lane.queue, *queues) if sent else ()
        self._limit_key = sent.message.limit_key if sent else None
        self._held = False
        if sent and sent.on_release is not None:
            self._held = True
            sent.on_release.append(self._on_release)

    async def status(self) -> JobStatus:
        """Return where the job stands now."""
        if record := await self._read():
            on_poll(record)
        return self._status(record)

    async def watch(self) -> AsyncGenerator[JobStatus]:
        """Yield the job's status now and as it changes, until it ends. Brief states may be skipped.

        Raises ResultUnavailable if there is no record to watch.
        A coroutine task holds no slot while it waits for the next status.
        """
        last = None
        async with aclosing(self._records()) as records:
            while last is None or not last.state.final:
                last = await self._next_change(records, last)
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

    async def revoke(self, *, terminate: bool = False, signal: str | int = "SIGTERM") -> None:
        """Call the job off: it will not start or retry. With `terminate`, stop it if it is running.

        `signal` is what a pool process is sent. A job that has ended stays as it is.
        The job of a chain stands for all its steps.
        With `terminate`, raises NotTerminated if the job, though revoked, may still be running.
        """
        await revoking.revoke_known(self._client, [self._known()], terminate, signal)

    async def forget(self) -> None:
        """Delete the stored result or failure now. The job then reads as UNKNOWN everywhere.

        Raises InvalidArgument if the job has not ended. Does nothing if there is no record.
        A dead letter stays, and so does a revocation.
        """
        await _forget(self._client, [self])

    def status_sync(self) -> JobStatus:
        """Like `status`, for code that cannot await. It blocks the calling thread."""
        return self._client.run_sync(self.status)

    def watch_sync(self) -> Generator[JobStatus]:
        """Like `watch`, for a plain `for` loop. Each step blocks the calling thread.

        Raises WouldDeadlock on a thread that is running an event loop.
        """
        _refuse_on_loop("watch_sync", "async for status in job.watch()")
        last = None
        while last is None or not last.state.final:
            last = self._client.run_sync(functools.partial(self._record_after, last))
            yield self._status(last)

    def result_sync(self, timeout: units.Duration | None = None) -> R_co:
        """Like `result`, for code that cannot await. It blocks the calling thread.

        Raises WouldDeadlock on a thread that is running an event loop.
        """
        _refuse_on_loop("result_sync", "await job.result()")
        return self._client.run_sync(lambda: self.result(timeout))

    def revoke_sync(self, *, terminate: bool = False, signal: str | int = "SIGTERM") -> None:
        """Like `revoke`, for code that cannot await. It blocks the calling thread."""
        self._client.run_sync(lambda: self.revoke(terminate=terminate, signal=signal))

    def forget_sync(self) -> None:
        """Like `forget`, for code that cannot await. It blocks the calling thread."""
        self._client.run_sync(self.forget)

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    async def _read(self) -> Record | None:
        if self._held or not self._tracked:
            return None
        if self._mailbox is not None:
            return self._mailbox.read()
        record = await following.look_up(self._backend(), self.id, self._token)
        if self._gives_way(record):
            return await self._read()
        return record if record and self._is_mine(record) else None

    async def _success(self, seconds: float | None) -> Record:
        """Wait for the job's end, and raise unless that is a success."""
        record = await self._end(seconds)
        failure = record.failure or Failure("Unknown", "no reason was recorded")
        if record.state is JobState.FAILURE:
            raise TaskFailed(self.id, failure.type, failure.message, failure.traceback)
        if record.state is JobState.REVOKED:
            raise TaskRevoked(f"job {self.id!r} was revoked: {failure.message}")
        return record

    async def _end(self, seconds: float | None) -> Record:
        record = None
        # A timeout of 0 asks for one look, which still takes a round trip.
        patience = self._client.settings.broker_connection_timeout if seconds == 0 else seconds
        with suppress(TimeoutError):
            async with (
                self._waiting(endless=seconds is None) as waiting,
                self._client.endless_wait() if patience is None else asyncio.timeout(patience),
                aclosing(self._records()) as records,
            ):
                record = self._require(await anext(records))
                while not record.state.final and seconds != 0:
                    waiting.on_record(record)
                    record = self._require(await anext(records))
                is_large = len(record.result) > _MAX_KEPT_RESULT
                if is_large and waiting.has_begun and self._mailbox is None:
                    record = replace(record, result=_LEFT_IN_STORE)
        record = record and _fit_to_raise(record)
        if record is None or not record.state.final:
            why = self._why_unfinished(record)
            raise TimeoutError(f"job {self.id!r} did not end within {seconds:g} s: {why}")
        return record

    def _why_unfinished(self, record: Record | None) -> str:
        if record is None:
            return "the store has not answered"
        if record.failure:
            return f"it is {record.state}, after {record.failure.brief()}"
        if record.state is JobState.STARTED:
            return f"it is {record.state}"
        queues = " and ".join(map(repr, sorted(set(self._queues)))) or "its queue"
        outbox = ", and that they have outbox_url" if self._client.settings.outbox_url else ""
        return (
            f"it is {record.state}. Unless it is delayed or the workers are busy, "
            f"check that one of them has the task {record.task!r} and consumes {queues}{outbox}"
        )

    async def _value(self, success: Record, seconds: float | None) -> R_co:
        if success.result is _LEFT_IN_STORE:
            patience = None if seconds is None else self._client.settings.broker_connection_timeout
            async with asyncio.timeout(patience), aclosing(self._records()) as records:
                success = self._require(await anext(records), success.token)
        if not success.result:
            raise self._keeps_no_result()
        codec = self._find_codec(success.task)
        try:
            return cast(R_co, (codec.decode_result if codec else read_plain)(success.result))
        except InvalidArgument as error:
            raise ResultUnavailable(f"job {self.id!r} succeeded, but {error}") from None

    async def _record_after(self, last: Record | None) -> Record:
        async with aclosing(self._records()) as records:
            return await self._next_change(records, last)

    async def _next_change(
        self, records: AsyncGenerator[Record | None], last: Record | None
    ) -> Record:
        async with self._waiting(endless=False) as waiting:
            if last is not None:
                waiting.on_record(last)
            while True:
                record = replace(self._require(await anext(records)), result=NO_RESULT)
                if record.state.final:
                    await records.aclose()  # or it keeps the result while the task awaits a slot
                if last is None or self._status(record) != self._status(last):
                    return record

    def _waiting(self, endless: bool) -> Waiting:
        return Waiting(self._client.settings, endless, frozenset(self._queues), self._limit_key)

    def _on_release(self, sent: Draft) -> None:
        self.id, self._token = sent.message.id, sent.message.token
        self._mailbox, self._held = sent.mailbox, False

    async def _has_ended(self) -> bool:
        """A job that was sent with a record, and has none now, ended before that expired."""
        state = (await self.status()).state
        return state.final or (state is JobState.UNKNOWN and self._tracked and not self._held)

    def _known(self) -> following.KnownJob:
        return following.KnownJob(self.id, self._token, self._eta, self._mailbox)

    def _records(self) -> AsyncGenerator[Record | None]:
        if self._held:
            raise ResultUnavailable(
                f"job {self.id!r} has not been sent: its deferred() block is open, or has failed"
            )
        if not self._tracked:
            raise self._keeps_no_result()
        if self._mailbox is not None:
            return self._mailbox.watch()
        session, backend = self._client.session(), self._backend()  # whatever the settings become
        return self._follow(lambda: self._backend() if session.closed else backend)

    async def _follow(self, get_backend: Callable[[], Backend]) -> AsyncGenerator[Record | None]:
        while True:
            async with aclosing(following.follow(get_backend, self.id, self._token)) as records:
                async for record in records:
                    if self._gives_way(record):
                        break
                    yield record

    def _gives_way(self, record: Record | None) -> bool:
        """Become the handle of the job that was found to have this one's key after the commit."""
        if record is None or record.same_as is None or not self._is_mine(record):
            return False
        self.id, self._token = record.same_as
        return True

    def _backend(self) -> Backend:
        if not (backend := self._client.session().backend).store.keeps_records:
            raise no_store("looking a job up by id")
        return backend

    def _is_mine(self, record: Record) -> bool:
        return self._token is None or self._token == record.token

    def _require(self, record: Record | None, token: str | None = None) -> Record:
        if record is None:
            raise ResultUnavailable(
                f"job {self.id!r} is UNKNOWN: its id was never issued, its record has expired "
                "or been forgotten, its task keeps no result, or its transaction has not committed"
            )
        if not self._is_mine(record) or token not in (None, record.token):
            raise ResultUnavailable(f"job {self.id!r} has ended, and a later job has taken its id")
        return record

    def _status(self, record: Record | None) -> JobStatus:
        if record is None:
            return JobStatus(self.id, JobState.UNKNOWN)
        return JobStatus(self.id, record.state, record.attempt, record.progress, record.failure)

    def _keeps_no_result(self) -> ResultUnavailable:
        return ResultUnavailable(f"job {self.id!r} keeps no result: its task has ignore_result set")


class GroupJob(Generic[R_co]):
    """The members of a group that has been enqueued."""

    def __init__(
        self, members: Sequence["Job[R_co] | GroupJob[Any]"], client: Client | None
    ) -> None:
        self.members = members
        """A handle for each member, in order."""
        self._client = client

    async def result(self, timeout: units.Duration | None = None) -> list[R_co]:
        """Return the members' results in order. The first failure is raised as soon as it comes."""
        seconds = None if timeout is None else read("timeout", units.seconds, timeout)
        waits = [asyncio.ensure_future(job._success(seconds)) for job in self._jobs()]
        try:
            successes = await asyncio.gather(*waits)
        finally:
            await stop(*waits)
        return await self._values(iter(successes), seconds)

    async def status(self) -> list[JobStatus]:
        """Return where each member stands now, in order. A nested group counts as its members."""
        return await asyncio.gather(*(job.status() for job in self._jobs()))

    async def progress(self) -> Progress:
        """Count the members that have ended, in any way. A nested group counts as its members."""
        ended = await asyncio.gather(*(job._has_ended() for job in self._jobs()))
        return Progress(sum(ended), len(ended))

    async def revoke(self, *, terminate: bool = False, signal: str | int = "SIGTERM") -> None:
        """Revoke every member, with one broadcast."""
        if self._client is not None:
            await revoking.revoke_known(
                self._client, [job._known() for job in self._jobs()], terminate, signal
            )

    async def forget(self) -> None:
        """Delete every member's stored result or failure now.

        Raises InvalidArgument, and deletes nothing, if a member has not ended.
        """
        if self._client is not None:
            await _forget(self._client, list(self._jobs()))

    def result_sync(self, timeout: units.Duration | None = None) -> list[R_co]:
        """Like `result`, for code that cannot await. It blocks the calling thread.

        Raises WouldDeadlock on a thread that is running an event loop.
        """
        _refuse_on_loop("result_sync", "await job.result()")
        if self._client is None:  # it has no members, except for other empty groups
            return [cast(R_co, member.result_sync(timeout)) for member in self.members]
        return self._client.run_sync(lambda: self.result(timeout))

    def status_sync(self) -> list[JobStatus]:
        """Like `status`, for code that cannot await. It blocks the calling thread."""
        return self._client.run_sync(self.status) if self._client else []

    def progress_sync(self) -> Progress:
        """Like `progress`, for code that cannot await. It blocks the calling thread."""
        return self._client.run_sync(self.progress) if self._client else Progress(0, 0)

    def revoke_sync(self, *, terminate: bool = False, signal: str | int = "SIGTERM") -> None:
        """Like `revoke`, for code that cannot await. It blocks the calling thread."""
        if self._client is not None:
            self._client.run_sync(lambda: self.revoke(terminate=terminate, signal=signal))

    def forget_sync(self) -> None:
        """Like `forget`, for code that cannot await. It blocks the calling thread."""
        if self._client is not None:
            self._client.run_sync(self.forget)

    def __repr__(self) -> str:
        return f"<GroupJob of {len(self.members)}>"

    async def _values(self, successes: Iterator[Record], seconds: float | None) -> list[Any]:
        return [
            await member._values(successes, seconds)
            if isinstance(member, GroupJob)
            else await member._value(next(successes), seconds)
            for member in self.members
        ]

    def _jobs(self) -> Iterator[Job[Any]]:
        for member in self.members:
            yield from member._jobs() if isinstance(member, GroupJob) else [member]


async def _forget(client: Client, jobs: Sequence[Job[Any]]) -> None:
    records = await asyncio.gather(*(job._read() for job in jobs))
    for job, record in zip(jobs, records, strict=True):
        if job._held or (record and not record.state.final):
            raise InvalidArgument(
                f"job {job.id!r} has not ended, so it has no result to forget. Wait for it or "
                "revoke it first. To store no result at all, set ignore_result on its task"
            )
    for job in jobs:
        if job._mailbox is not None:
            job._mailbox.forget()
    await following.forget(client.session().backend.store, list(filter(None, records)))


def _fit_to_raise(record: Record) -> Record:
    """What a task raises goes to its log and dead letter, which hide only its own secrets."""
    may_quote_secrets = record.hidden and record.state is not JobState.REVOKED
    if may_quote_secrets and record.failure and running_job.get():
        return replace(record, failure=Failure(record.failure.type, HIDDEN))
    return record


def _refuse_on_loop(method: str, instead: str) -> None:
    """The loop may be the one that has to run the job, or to receive its result."""
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise WouldDeadlock(
            f"{method}() would block this thread's event loop, which the job may need. "
            f"Write `{instead}`, or call the synchronous code through asyncio.to_thread()"
        )
