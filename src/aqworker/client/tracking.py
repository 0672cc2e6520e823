"""Finding the records of one job, wherever they are, for the job's handle."""

from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing

from msgspec.structs import replace

from aqworker.client import following
from aqworker.client.client import Client
from aqworker.client.plans import Draft
from aqworker.client.waiting import Waiting
from aqworker.context import running_job
from aqworker.drivers.backend import Backend
from aqworker.errors import ResultUnavailable, TaskRevoked, no_store
from aqworker.flow_control.waiters import full_sequence
from aqworker.formats.previews import HIDDEN
from aqworker.formats.records import Failure, JobState, Record, task_failed


class Tracker:
    """What a sender knows about a job. Without `sent`, that is only its id."""

    __slots__ = (
        "_behind",
        "_eta",
        "_limit_key",
        "_sequence",
        "client",
        "id",
        "is_held",
        "is_tracked",
        "mailbox",
        "queues",
        "token",
    )

    def __init__(self, id: str, client: Client, sent: Draft | None, queues: Iterable[str]) -> None:
        self.id = id
        self.client = client
        self.token = sent.message.token if sent else None
        if sent and sent.is_staged and sent.message.unique:
            self.token = None  # a job with the same id may yet turn out to have the key
        self.is_tracked = sent.message.tracked if sent else True
        self.mailbox = sent.mailbox if sent else None
        self.queues = (sent.lane.queue, *queues) if sent else ()
        self._eta = sent.message.eta if sent else None
        self._limit_key = sent.message.limit_key if sent else None
        self._sequence = _sequence_of(sent) if sent and sent.message.keys else ""
        self._behind = sent.behind if sent else None
        self.is_held = False
        if sent and sent.on_release is not None:
            self.is_held = True
            sent.on_release.append(self._on_release)

    async def read(self) -> Record | None:
        if self.is_held or not self.is_tracked:
            return None
        if self.mailbox is not None:
            return self.mailbox.read()
        record = await following.look_up(self.backend(), self.id, self.token)
        if self._gives_way(record):
            return await self.read()
        return record if record and self._is_mine(record) else None

    async def read_patiently(self, token: str | None = None) -> Record:
        """Wait out an outage of the store, and then `require` the record."""
        async with aclosing(self.records()) as records:
            return self.require(await anext(records), token)

    def records(self) -> AsyncGenerator[Record | None]:
        """Yield the record now and after each change."""
        self.require_tracked()
        if self.mailbox is not None:
            return self.mailbox.watch()
        session, backend = self.client.session(), self.backend()  # whatever the settings become
        return self._follow(lambda: self.backend() if session.closed else backend)

    def require_tracked(self) -> None:
        """Raise ResultUnavailable if the job is known to have no record."""
        if self.is_held:
            raise ResultUnavailable(
                f"job {self.id!r} has not been sent: its deferred() block is open, or has failed"
            )
        if not self.is_tracked:
            raise self.keeps_no_result()

    def require(self, record: Record | None, token: str | None = None) -> Record:
        """Raise ResultUnavailable unless this is a record of the job."""
        if record is None:
            raise ResultUnavailable(
                f"job {self.id!r} is UNKNOWN: its id was never issued, its record has expired "
                "or been forgotten, its task keeps no result, or its transaction has not committed"
            )
        if not self._is_mine(record) or token not in (None, record.token):
            raise ResultUnavailable(f"job {self.id!r} has ended, and a later job has taken its id")
        return record

    def keeps_no_result(self) -> ResultUnavailable:
        return ResultUnavailable(f"job {self.id!r} keeps no result: its task has ignore_result set")

    def waiting(self, endless: bool) -> Waiting:
        known = frozenset(self.queues), self._limit_key, self._sequence, self._behind
        return Waiting(self.client.settings, endless, *known)

    def known(self) -> following.KnownJob:
        return following.KnownJob(self.id, self.token, self._eta, self.mailbox)

    def backend(self) -> Backend:
        if not (backend := self.client.session().backend).store.keeps_records:
            raise no_store("looking a job up by id")
        return backend

    def _on_release(self, sent: Draft) -> None:
        self.id, self.token = sent.message.id, sent.message.token
        self.mailbox, self.is_held = sent.mailbox, False
        self._sequence = _sequence_of(sent)

    async def _follow(self, get_backend: Callable[[], Backend]) -> AsyncGenerator[Record | None]:
        while True:
            async with aclosing(following.follow(get_backend, self.id, self.token)) as records:
                async for record in records:
                    if self._gives_way(record):
                        break
                    yield record

    def _gives_way(self, record: Record | None) -> bool:
        """Go over to the job that was found to have this one's key after the commit."""
        if record is None or record.same_as is None or not self._is_mine(record):
            return False
        self.id, self.token = record.same_as
        return True

    def _is_mine(self, record: Record) -> bool:
        return self.token is None or self.token == record.token


def _sequence_of(sent: Draft) -> str:
    """A staged call with a unique key may yet come to stand for a job that has other options."""
    is_own = not (sent.is_staged and sent.message.unique)
    return full_sequence(sent.message, sent.lane.queue) if is_own else ""


def fit_to_raise(record: Record) -> Record:
    """What a task raises goes to its log and dead letter, which hide only its own secrets."""
    may_quote_secrets = record.hidden and record.state is not JobState.REVOKED
    if may_quote_secrets and record.failure and running_job.get():
        return replace(record, failure=Failure(record.failure.type, HIDDEN))
    return record


def require_success(final: Record) -> Record:
    """Raise TaskFailed or TaskRevoked, unless the job has succeeded."""
    failure = final.failure or Failure("Unknown", "no reason was recorded")
    if final.state is JobState.FAILURE:
        raise task_failed(final.id, failure)
    if final.state is JobState.REVOKED:
        raise TaskRevoked(f"job {final.id!r} was revoked: {failure.message}")
    return final
