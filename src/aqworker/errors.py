"""Every exception that aqworker raises, and those that a task raises to steer its own fate."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from typing import TypeVar

T = TypeVar("T")


class AqworkerError(Exception):
    """The base of aqworker's errors."""


class ImproperlyConfigured(AqworkerError, ValueError):
    """A setting, URL, declaration or server is wrong in a way that waiting will not cure."""


class InvalidArgument(AqworkerError, TypeError, ValueError):
    """An argument or option cannot be sent. The message names it, and nothing was enqueued."""


class PayloadTooLarge(InvalidArgument):
    """A message or result is larger than the `max_message_size` setting, or the server's limit."""


class UnknownArgument(InvalidArgument):
    """A message does not match this process's version of its task, and may match another version.

    It has other parameters, or a class, field or enum member that is not defined here.
    """


class BrokerUnavailable(AqworkerError, ConnectionError):
    """The broker or the store did not do what was asked. A later call may succeed."""

    def __init__(self, message: str, *, outcome_unknown: bool = False) -> None:
        super().__init__(message)
        self.outcome_unknown = outcome_unknown
        """True if the request had left this process, so the server may have carried it out."""


class ServerDown(BrokerUnavailable):
    """Nothing listens at the server's address, or it is still starting. So it serves nobody."""


class ServerRefused(BrokerUnavailable):
    """The server is there, but will not do this for now, for example because it is full."""


class TooManyConnections(ServerRefused):
    """The server is at a limit on connections or channels, which passes when others close."""


class EnqueueFailed(AqworkerError):
    """The broker did not confirm a task."""

    def __init__(
        self, message: str, *, unconfirmed: Sequence[str] = (), accepted: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.unconfirmed = list(unconfirmed)
        """The ids of the jobs that the broker may or may not have."""
        self.accepted = list(accepted)
        """After `enqueue_many`, the ids of the jobs that the broker did confirm."""

    @property
    def outcome_unknown(self) -> bool:
        """True if a task may run in spite of this error."""
        return bool(self.unconfirmed)


class JobExists(EnqueueFailed):
    """The id given in `options(id=...)` belongs to a job that has not ended."""


class PermanentRefusal(AqworkerError):
    """A server has not taken this one thing and will not on another try, though it takes others."""


class TooLargeForServer(PayloadTooLarge, EnqueueFailed, PermanentRefusal):
    """A message or record is within `max_message_size`, and over a limit of the server's."""


class UnusableQueue(ImproperlyConfigured, PermanentRefusal):
    """A queue exists with other arguments, or this user may not use it."""


class TaskFailed(AqworkerError):
    """A job failed for the last time. The remote exception comes as text."""

    def __init__(self, job_id: str, type: str, message: str, traceback: str = "") -> None:
        super().__init__(job_id, type, message, traceback)
        self.job_id = job_id
        """The id of the job that failed."""
        self.type = type
        """The name of the remote exception's class, such as `ValueError`."""
        self.message = message
        """The remote exception's text."""
        self.traceback = traceback
        """The remote traceback, or empty text if no exception was raised, as after a crash."""
        if traceback:
            self.add_note(f"\nIn the worker:\n{traceback.rstrip()}")

    def __str__(self) -> str:
        return f"job {self.job_id!r} failed with {self.type}: {self.message}"


class TaskRevoked(AqworkerError):
    """A job was called off: it was revoked, it expired, or its queue was purged."""


class NotTerminated(AqworkerError):
    """A job is revoked, but may still be running: it is in a thread, or its worker is silent."""


class ResultUnavailable(AqworkerError):
    """No result can come for this job, so there is no point in waiting."""


class DeadLetterNotFound(AqworkerError, LookupError):
    """No dead letter has the given id."""


class BadData(AqworkerError):
    """A job's arguments or result do not fit its task, so a retry would fail the same way."""

    def __init__(self, error: Exception) -> None:
        self.error = error.with_traceback(None)
        super().__init__(f"{type(error).__name__}: {error}")


class WouldDeadlock(AqworkerError):
    """A wait for a job could never end, so it was not begun. The message says what to do."""


class JournalError(AqworkerError):
    """A durable task cannot go on as it is written. Its job fails, with no retry."""


class SignalRefused(AqworkerError):
    """A signal was not stored: its job has ended or is unknown, or the job's journal is full."""


class NotResumable(AqworkerError):
    """A job cannot be resumed. The message says why."""


class SoftTimeLimitExceeded(AqworkerError):
    """Raised inside a task at its `soft_time_limit`. The task may catch it and clean up."""


class TimeLimitExceeded(AqworkerError):
    """The failure of a task that was stopped at its `time_limit`."""


class RetryLater(Exception):
    """Raise this in a task to run the task again after `delay`. That spends an attempt.

    The task's `Retry` policy caps the attempts, and with no policy there is no cap.
    `Retry(attempts=5, on=RetryLater)` caps them and retries nothing else.
    After `raise RetryLater(...) from error`, the attempt's failure is recorded as `error`.
    """

    def __init__(self, delay: float | timedelta | datetime | str = 0) -> None:
        super().__init__(delay)
        self.delay = delay
        """How long to wait: seconds, a `timedelta`, text such as `"5m"`, or until a `datetime`."""

    def __str__(self) -> str:
        return f"the task asked to be retried (delay: {self.delay})"


class RateLimited(RetryLater):
    """Raise this in a task when a service says to slow down. It spends no attempt.

    The job runs again after `retry_after`, which can be the text of an HTTP Retry-After header. If
    the task has a `Limit`, no job under that limit and `limit_key` starts until then.
    """

    def __init__(self, retry_after: float | timedelta | datetime | str) -> None:
        super().__init__(retry_after)

    @property
    def retry_after(self) -> float | timedelta | datetime | str:
        """How long to wait, as it was given."""
        return self.delay

    def __str__(self) -> str:
        return f"the task was told to slow down (retry after: {self.delay})"


class Reject(Exception):
    """Raise this in a task to send it to the dead letters, or with `requeue` back to its queue."""

    def __init__(self, reason: str = "the task rejected itself", *, requeue: bool = False) -> None:
        super().__init__(reason)
        self.requeue = requeue
        """Whether the job goes to the back of its queue, and not to the dead letters."""


def read(
    name: str,
    reader: Callable[[object], T],
    value: object,
    error: type[AqworkerError] = InvalidArgument,
) -> T:
    """Apply a reader, whose ValueError ends a sentence, and begin that sentence with a name."""
    try:
        return reader(value)
    except ValueError as problem:
        raise error(f"{name} {problem}") from None


def raise_first(errors: Iterable[BaseException | None]) -> None:
    for error in filter(None, errors):
        raise error


def too_large_for(server: object, size: int, limit: str) -> TooLargeForServer:
    return TooLargeForServer(
        f"{size:,} bytes are too large for {server}: see its {limit}. "
        "Raise that limit, or put the data in a file or a database and pass its key"
    )


def no_outbox(broker: object) -> ImproperlyConfigured:
    return ImproperlyConfigured(
        f"the option 'transaction' needs an outbox, since the broker is {broker}. Set "
        "outbox_url='postgresql://...' on the App, or AQWORKER_OUTBOX_URL, to the URL of the "
        "application's own database"
    )


def no_store(what: str) -> ImproperlyConfigured:
    return ImproperlyConfigured(
        f"{what} needs a store, and RabbitMQ cannot be one. "
        "Set store='redis://...' or 'postgresql://...' on the App, or AQWORKER_STORE_URL"
    )
