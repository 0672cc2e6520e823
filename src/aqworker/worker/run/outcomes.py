"""How a run can end. An outcome says what happened, not what to do about it."""

from contextvars import Context
from typing import TypeVar

from msgspec import Raw, Struct
from msgspec.structs import replace

from aqworker.drivers.journals import JournalWriter
from aqworker.formats.records import NO_RESULT, Awaited, Failure


class Returned(Struct, tag=True, frozen=True, omit_defaults=True, gc=False):
    result: Raw = NO_RESULT


class CaughtError:
    """A live exception, and the context variables as they were when it left the task."""

    def __init__(self, error: BaseException, context: Context) -> None:
        self.error = error
        self.context = context

    def close(self) -> None:
        """Free the task's variables now. Its frames may lead back here, which makes a cycle."""
        del self.error, self.context


class Failed(Struct, tag=True, frozen=True, kw_only=True):
    """An attempt that has ended in an exception."""

    caught: CaughtError | None = None
    """It is missing if the task raised nothing itself, or raised it in another process."""
    is_logged: bool = False
    """Whether that other process has already logged it as the job's final failure."""


class Raised(Failed, frozen=True):
    failure: Failure
    retryable: bool = False
    """Whether the task's retry policy covers the exception."""


class RetryRequested(Failed, frozen=True):
    """The task raised RetryLater."""

    failure: Failure
    delay: float
    is_rate_limited: bool = False
    """Whether that was a RateLimited, which spends no attempt and holds back its Limit."""


class Rejected(Failed, frozen=True):
    failure: Failure
    requeue: bool


class Mismatched(Struct, tag=True, frozen=True):
    """The arguments may be for another version of the task, whose code has not run here."""

    failure: Failure


class Crashed(Struct, frozen=True):
    """The task's process died under it."""

    failure: Failure
    cell: str = ""
    """For a suspect, the group with which it shares a process next."""
    alone: bool = True
    """Whether no other task was running there, so that the death counts against this one."""


class Interrupted(Struct, tag=True, frozen=True):
    """The worker had to stop, or lost its hold on the message or on the task's replies."""


class Suspended(Struct, tag=True, frozen=True):
    """The task can only wait, and has been unwound. Its job is to wait in the store."""

    holder: JournalWriter
    seen: int
    """How many of the journal's entries the task knew."""
    until: float | None
    """When its first sleep ends, its first wait times out or its background work is tried again."""
    waiting_for: tuple[Awaited, ...]


class Displaced(Struct, tag=True, frozen=True):
    """Another run of the job has taken its journal."""

    superseded: bool
    """Whether the job has gone on to a later turn or has ended, so that this message is stale."""


class Revoked(Struct, frozen=True):
    """Its job was revoked."""


class Throttled(Struct, frozen=True):
    """A rate, or the number of suspects here, does not let it start yet."""

    delay: float


class Expired(Struct, frozen=True):
    """Its time to start had passed."""


AnyFailed = Raised | RetryRequested | Rejected
JobOutcome = Returned | AnyFailed | Mismatched | Interrupted | Suspended | Displaced


class Itemized(Returned, frozen=True, gc=True):
    """A batch has ended with an outcome for each of its items. It is no job's own outcome."""

    outcomes: tuple[JobOutcome, ...] = ()


OwnOutcome = JobOutcome | Itemized
"""The outcomes with which a task's own code can end, in whichever process it runs."""

NoResult = (
    Raised
    | RetryRequested
    | Rejected
    | Mismatched
    | Crashed
    | Interrupted
    | Suspended
    | Displaced
    | Revoked
    | Throttled
    | Expired
)
Outcome = Returned | NoResult

F = TypeVar("F", bound=Failed)


def portable(outcome: F) -> F:
    """Let go of a failure's live exception, which only one job in this process could log."""
    if outcome.caught is None:
        return outcome
    outcome.caught.close()
    return replace(outcome, caught=None)
