"""One attempt, in whichever process: from a message, through the middleware, to an outcome."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context, ContextVar, copy_context
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from aqworker.client.result_channel import RepliesLost
from aqworker.config import units
from aqworker.config.settings import Settings
from aqworker.context import Decoded, current_job
from aqworker.errors import (
    BadData,
    InvalidArgument,
    Reject,
    RetryLater,
    SoftTimeLimitExceeded,
    UnknownArgument,
)
from aqworker.formats.message import Message
from aqworker.formats.records import Failure, clip
from aqworker.middleware import Returns, Stack
from aqworker.runtime import blocks
from aqworker.tasks import Task
from aqworker.worker.run import error_scopes
from aqworker.worker.run.outcomes import (
    CaughtError,
    Interrupted,
    Mismatched,
    OwnOutcome,
    Raised,
    Rejected,
    RetryRequested,
    Returned,
)

_NOTHING_KEPT = Returned()
_NO_BLOCK = nullcontext()
_NO_MIDDLEWARE = nullcontext(lambda value: None)
_LAZY = frozenset({CoroutineType, GeneratorType, AsyncGeneratorType})
_SIGNALS = (SoftTimeLimitExceeded, RetryLater, Reject)
_context_of_error: ContextVar[Context] = ContextVar("aqworker_context_of_error")


def within(middleware: Stack) -> AbstractContextManager[Returns]:
    """Return what surrounds the call of the current job's task."""
    if middleware.layers or error_scopes.are_needed():
        return _surroundings(middleware)
    return _NO_MIDDLEWARE


@blocks.contextmanager
def _surroundings(middleware: Stack) -> Iterator[Returns]:
    job = current_job()
    with error_scopes.scope_for(job._message), middleware.around_run(job) as returns:
        try:
            yield returns
        except BaseException:
            # The failure is logged later, when these blocks have reset what they had set.
            _context_of_error.set(copy_context())
            raise


def arguments() -> Decoded:
    """Decoded once, so that the task gets the very objects that its middleware has seen."""
    return current_job()._arguments()


def of_value(task: Task[..., Any], message: Message, value: object, settings: Settings) -> Returned:
    if type(value) in _LAZY:
        _refuse_if_unrun(task, value)
    ignore = task.spec.ignore_result
    ignored = settings.task_ignore_result if ignore is None else ignore
    if not message.tracked or (ignored and not message.flows):
        return _NOTHING_KEPT
    try:
        return Returned(task.codec.encode_result(value, settings.max_message_size, message.hidden))
    except Exception as error:
        raise BadData(error) from None


def _refuse_if_unrun(task: Task[..., Any], value: object) -> None:
    """No declaration shows that a wrapper passes on what it should have awaited or iterated."""
    if inspect.iscoroutine(value):
        value.close()
        cure = "Await it, and make any wrapper around the task an async def"
    elif inspect.isasyncgen(value) or inspect.isgeneratorfunction(inspect.unwrap(task.function)):
        cure = "Return a list instead"
    else:
        return
    what = type(value).__name__.replace("async_", "")
    raise BadData(InvalidArgument(f"{task.name} returned a {what}, which never ran. {cure}"))


def of_error(task: Task[..., Any], error: BaseException) -> OwnOutcome:
    """Judge an exception where it was raised, since it cannot travel to another process."""
    if isinstance(error, BadData):
        if isinstance(error.error, UnknownArgument):
            return Mismatched(Failure(InvalidArgument.__name__, clip(str(error.error))))
        return Raised(Failure.of(error.error))
    parts = list(_flattened(error))
    decisive = min(parts, key=_precedence)
    # A task group wraps even the exceptions that are meant for the worker.
    only_signals = isinstance(error, BaseExceptionGroup) and error.split(_SIGNALS)[1] is None
    cause = decisive.__cause__ if isinstance(decisive, RetryLater) else None
    culprit, caught = (cause or decisive) if only_signals or error is decisive else error, None
    if error.__traceback__ is not None:  # a time limit's error is made, but not raised
        caught = CaughtError(culprit, _context_of_error.get(copy_context()))
    failure = _failure(culprit)
    if isinstance(decisive, Reject):
        return Rejected(failure, bool(decisive.requeue), caught=caught)
    if delays := [each.delay for each in parts if isinstance(each, RetryLater)]:
        try:
            return RetryRequested(failure, max(map(units.delay, delays)), caught=caught)
        except ValueError as problem:
            return Raised(Failure.of(InvalidArgument(f"RetryLater: the delay {problem}")))
    if any(isinstance(each, RepliesLost) for each in parts):  # which is no fault of the task's
        return Interrupted()
    retry = task.spec.retry
    retryable = retry is not None and any(isinstance(each, retry.on) for each in parts)
    return Raised(failure, retryable, caught=caught)


def _flattened(error: BaseException) -> Iterator[BaseException]:
    """Yield every exception in a group, at any depth, each group after its members."""
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        yield from _flattened(member)
    yield error


def _precedence(error: BaseException) -> int:
    """Lowest wins: a request to the worker beats an error, and the more cautious request wins."""
    if isinstance(error, Reject):
        return 2 if error.requeue else 0
    return 1 if isinstance(error, RetryLater) else 3


def _failure(error: BaseException) -> Failure:
    trace = error.__traceback__
    while trace and str(trace.tb_frame.f_globals.get("__name__")).startswith("aqworker.worker."):
        trace = trace.tb_next  # the traceback starts in the task, not in the worker
    return Failure.of(error.with_traceback(trace))


def of_plain_call(
    task: Task[..., Any],
    message: Message,
    settings: Settings,
    middleware: Stack,
    limit: AbstractContextManager[None] = _NO_BLOCK,
) -> OwnOutcome:
    """Run a plain function to its end, in a thread or in a pool process."""
    try:
        with within(middleware) as returns:
            args, kwargs = arguments()
            with limit:
                value = task.function(*args, **kwargs)
            returns(value)
            return of_value(task, message, value, settings)
    except BaseException as error:
        return of_error(task, error)
