"""How a run can end. An outcome says what happened, not what to do about it."""

from contextvars import Context

from msgspec import Raw, Struct

from aqworker.formats.records import NO_RESULT, Failure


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


class Revoked(Struct, frozen=True):
    """Its job was revoked."""


class Blocked(Struct, frozen=True):
    """Its Limit has no permit free."""

    concurrency: int


class Throttled(Struct, frozen=True):
    """A rate, or the number of suspects here, does not let it start yet."""

    delay: float
    has_turn: bool = False
    """Whether its Limit keeps it a turn."""


class Expired(Struct, frozen=True):
    """Its time to start had passed."""


AnyFailed = Raised | RetryRequested | Rejected
OwnOutcome = Returned | AnyFailed | Mismatched | Interrupted
"""The outcomes with which a task's own code can end, in whichever process it runs."""

NoResult = (
    Raised
    | RetryRequested
    | Rejected
    | Mismatched
    | Crashed
    | Interrupted
    | Revoked
    | Blocked
    | Throttled
    | Expired
)
Outcome = Returned | NoResult
