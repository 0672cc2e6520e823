"""One attempt, in whichever process: from a message, through the middleware, to an outcome."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context, ContextVar, copy_context
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from msgspec.structs import replace

from aqworker.batches import CurrentBatch
from aqworker.client.result_channel import RepliesLost
from aqworker.config import units
from aqworker.config.settings import Settings
from aqworker.context import CurrentJob, current_job, running_job
from aqworker.durable.execution import Execution
from aqworker.durable.halting import Displacement, Suspending
from aqworker.errors import (
    BadData,
    InvalidArgument,
    JournalError,
    RateLimited,
    Reject,
    RetryLater,
    SoftTimeLimitExceeded,
    UnknownArgument,
)
from aqworker.formats.error_args import encode_args
from aqworker.formats.message import Message
from aqworker.formats.records import Failure, clip
from aqworker.middleware import Returns, Stack
from aqworker.runtime import blocks
from aqworker.tasks import Task
from aqworker.worker.run import error_scopes
from aqworker.worker.run.outcomes import (
    CaughtError,
    Displaced,
    Interrupted,
    Itemized,
    JobOutcome,
    Mismatched,
    OwnOutcome,
    Raised,
    Rejected,
    RetryRequested,
    Returned,
    Suspended,
)

_MAX_AWAITED = 100
_NOTHING_KEPT = Returned()
_NO_BLOCK = nullcontext()
_NO_MIDDLEWARE = nullcontext(lambda value: None)
_LAZY = frozenset({CoroutineType, GeneratorType, AsyncGeneratorType})
_SIGNALS = (SoftTimeLimitExceeded, RetryLater, Reject)
_context_of_error: ContextVar[Context] = ContextVar("aqworker_context_of_error")


def within(middleware: Stack) -> AbstractContextManager[Returns]:
    """Return what surrounds the call of the current job's task."""
    is_needed = middleware.layers or error_scopes.are_needed()
    inner = _surroundings(middleware) if is_needed else _NO_MIDDLEWARE
    return inner if middleware.scope is None else _nested(middleware.scope(current_job()), inner)


@blocks.contextmanager
def _nested(
    outer: AbstractContextManager[None], inner: AbstractContextManager[Returns]
) -> Iterator[Returns]:
    with outer, inner as returns:
        yield returns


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


def execution() -> Execution | None:
    """Return what has carried out the current job's durable calls, if it has made any."""
    job = running_job.get()
    return job._execution if job and isinstance(job._execution, Execution) else None


def of_value(task: Task[..., Any], message: Message, value: object, settings: Settings) -> Returned:
    if type(value) in _LAZY:
        _refuse_if_unrun(task, value)
    if task.spec.batch and (batch := _current_batch()) and batch._message is message:
        return _of_results(task, batch, value, settings)
    ignore = task.spec.ignore_result
    ignored = settings.task_ignore_result if ignore is None else ignore
    if not message.tracked or (ignored and not _is_passed_on(message)):
        return _NOTHING_KEPT
    try:
        return Returned(task.codec.encode_result(value, settings.max_message_size, message.hidden))
    except Exception as error:
        raise BadData(error) from None


def _is_passed_on(message: Message) -> bool:
    return bool(message.flows or (message.foreign and message.foreign.wants_result))


def _current_batch() -> CurrentBatch | None:
    return job if isinstance(job := running_job.get(), CurrentBatch) else None


def _of_results(
    task: Task[..., Any], batch: CurrentBatch, results: object, settings: Settings
) -> Itemized:
    def of_result(job: CurrentJob, result: object) -> JobOutcome:
        if isinstance(result, BaseException):
            return of_error(task, result)
        try:
            return of_value(task, job._message, result, settings)
        except BadData as error:
            return of_error(task, error)

    return Itemized(outcomes=tuple(of_result(*each) for each in batch.share_out(results)))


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


def of_unwinding(task: Task[..., Any], error: BaseException) -> OwnOutcome:
    """Judge what has left the current job's task. If that was halted, the reason counts instead."""
    if (durable := execution()) and (reason := durable.halt.reason):
        return _of_halt(reason)
    if task.spec.batch and (batch := _current_batch()) and not batch.batch:  # none could be decoded
        return Itemized(outcomes=tuple(of_error(task, each) for each in batch.undecodable.values()))
    return of_error(task, error)


def of_error(task: Task[..., Any], error: BaseException) -> JobOutcome:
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
    if requests := [each for each in parts if isinstance(each, RetryLater)]:
        try:
            delay = max(units.delay_or_time(each.delay) for each in requests)
        except ValueError as problem:
            name = type(decisive).__name__
            return Raised(Failure.of(InvalidArgument(f"{name}: the delay {problem}")))
        is_rate_limited = any(isinstance(each, RateLimited) for each in requests)
        return RetryRequested(failure, delay, is_rate_limited, caught=caught)
    if any(isinstance(each, RepliesLost) for each in parts):  # which is no fault of the task's
        return Interrupted()
    retry = task.spec.retry
    retryable = retry is not None and any(isinstance(each, retry.on) for each in parts)
    return Raised(failure, retryable, caught=caught)


def _of_halt(reason: Suspending | Displacement | JournalError) -> OwnOutcome:
    match reason:
        case Suspending(holder, seen, waits, until):
            return Suspended(holder, seen, until, tuple(waits.values())[:_MAX_AWAITED])
        case Displacement(superseded):
            return Displaced(superseded)
    return Raised(_failure(reason), caught=CaughtError(reason, copy_context()))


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
    failure = Failure.of(error.with_traceback(trace))
    return replace(failure, args=encode_args(error)) if _is_for_foreign_job() else failure


def _is_for_foreign_job() -> bool:
    job = running_job.get()
    jobs = job.jobs if isinstance(job, CurrentBatch) else [job]
    return any(each and each._message.foreign for each in jobs)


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
            args, kwargs = current_job()._arguments()
            with limit:
                value = task.function(*args, **kwargs)
            if durable := execution():
                durable.halt.check()
            returns(value)
            return of_value(task, message, value, settings)
    except BaseException as error:
        return of_unwinding(task, error)
