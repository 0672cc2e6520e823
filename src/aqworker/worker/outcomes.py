"""How a try at a task can end. An outcome says what happened, not what to do about it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from msgspec import Raw, Struct

from aqworker import units
from aqworker.context import current_job
from aqworker.errors import InvalidArgument, Reject, RetryLater, SoftTimeLimitExceeded
from aqworker.message import Message
from aqworker.middleware import Stack
from aqworker.records import NO_RESULT, Failure
from aqworker.settings import Settings
from aqworker.tasks import Task


class Returned(Struct, tag=True, frozen=True, omit_defaults=True, gc=False):
    result: Raw = NO_RESULT


class Raised(Struct, tag=True, frozen=True):
    failure: Failure
    retryable: bool = False
    """Whether the task's retry policy covers the exception."""


class Postponed(Struct, tag=True, frozen=True):
    """The task raised RetryLater."""

    failure: Failure
    delay: float


class Rejected(Struct, tag=True, frozen=True):
    failure: Failure
    requeue: bool


class Crashed(Struct, frozen=True):
    """The task's process died under it."""

    failure: Failure


class Interrupted(Struct, frozen=True):
    """The worker had to stop, or lost its hold on the message."""


class Revoked(Struct, frozen=True):
    """It was called off."""


class Blocked(Struct, frozen=True):
    """Its Limit has no permit free."""


class Early(Struct, frozen=True):
    """Its turn under its Limit's rate is still to come."""

    delay: float


class Expired(Struct, frozen=True):
    """Its time to start had passed."""


OwnOutcome = Returned | Raised | Postponed | Rejected
"""The outcomes that a task brings about itself, in whichever process it runs."""

Outcome = OwnOutcome | Crashed | Interrupted | Revoked | Blocked | Early | Expired

_NOTHING_KEPT = Returned()
_SIGNALS = (SoftTimeLimitExceeded, RetryLater, Reject)


def of_value(
    task: Task[..., Any], message: Message, value: object, settings: Settings
) -> OwnOutcome:
    ignore = task.spec.ignore_result
    ignored = settings.task_ignore_result if ignore is None else ignore
    if not message.tracked or (ignored and not message.flows):
        return _NOTHING_KEPT
    try:
        return Returned(task.codec.encode_result(value, settings.max_message_size))
    except Exception as error:  # never retried: the work is done, and would end the same way
        return of_bad_data(error)


def of_bad_data(error: Exception) -> Raised:
    return Raised(Failure.of(error.with_traceback(None)))


def of_error(task: Task[..., Any], error: BaseException) -> OwnOutcome:
    """Judge an exception where it was raised, since it cannot travel to another process."""
    # A task group wraps even the exceptions that are meant for the worker.
    while isinstance(error, BaseExceptionGroup) and error.split(_SIGNALS)[1] is None:
        error = error.exceptions[0]
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__package__") == __package__:
        trace = trace.tb_next  # the traceback starts in the task, not in the worker
    failure = Failure.of(error.with_traceback(trace))
    if isinstance(error, Reject):
        return Rejected(failure, bool(error.requeue))
    if isinstance(error, RetryLater):
        try:
            return Postponed(failure, units.seconds(error.delay))
        except ValueError as problem:
            return of_bad_data(InvalidArgument(f"RetryLater: the delay {problem}"))
    retry = task.spec.retry
    return Raised(failure, retry is not None and isinstance(error, retry.on))


def around_run(middleware: Stack) -> AbstractContextManager[object]:
    return middleware.around_run(current_job()) if middleware.layers else nullcontext()


def of_plain_call(
    task: Task[..., Any],
    message: Message,
    settings: Settings,
    middleware: Stack,
    limit: AbstractContextManager[None] = nullcontext(),  # noqa: B008
) -> OwnOutcome:
    """Run a plain function to its end, in a thread or in a pool process."""
    try:
        args, kwargs = task.codec.decode_arguments(message.args, message.kwargs)
    except Exception as error:
        return of_bad_data(error)
    try:
        with around_run(middleware), limit:
            value = task.function(*args, **kwargs)
    except BaseException as error:
        return of_error(task, error)
    return of_value(task, message, value, settings)
