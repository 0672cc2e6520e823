"""A job's record as Django's `TaskResult`. No I/O."""

from dataclasses import fields
from datetime import UTC, datetime
from typing import Self, TypeVar

import msgspec
from django.conf import settings
from django.tasks.base import TaskError, TaskResultStatus
from django.utils import timezone

from aqworker.context import Decoded
from aqworker.errors import TaskFailed, TaskRevoked, TimeLimitExceeded
from aqworker.formats.codec import read_plain
from aqworker.formats.codec.classes import class_name
from aqworker.formats.message import NO_ARGS, PastAttempt
from aqworker.formats.records import REVOKED, Failure, JobState, Record
from aqworker.integrations.django.backend.options import DjangoTask, TaskResult

T = TypeVar("T")

UNKNOWN_WORKER = ""
"""Stands for the worker of an attempt that was dropped from a long history."""
EXPIRED_ARGUMENT = "<expired>"

_STATUSES = {
    JobState.PENDING: TaskResultStatus.READY,
    JobState.RETRY: TaskResultStatus.READY,
    JobState.STARTED: TaskResultStatus.RUNNING,
    JobState.WAITING: TaskResultStatus.RUNNING,
    JobState.SUCCESS: TaskResultStatus.SUCCESSFUL,
    JobState.FAILURE: TaskResultStatus.FAILED,
    JobState.REVOKED: TaskResultStatus.FAILED,
}


class Memo(msgspec.Struct, frozen=True):
    """What `Task.using` can change, which travels with the job."""

    backend: str
    queue_name: str
    priority: int
    run_after: datetime | None

    @classmethod
    def of(cls, task: DjangoTask) -> Self:
        at = task.run_after  # which may be of a subclass, as under a frozen clock
        at = at and datetime.combine(at.date(), at.timetz())
        return cls(task.backend, str(task.queue_name), int(task.priority), at)

    def __str__(self) -> str:
        return msgspec.json.encode(self).decode()


def result_of(declared: DjangoTask, record: Record, arguments: Decoded | None = None) -> TaskResult:
    """`arguments` take the place of the record's, in which hidden ones are masked."""
    task = _as_enqueued(declared, record)
    starts = [each.started for each in record.earlier]
    workers = [
        worker
        for each in record.earlier
        for worker in (each.worker or UNKNOWN_WORKER, *[UNKNOWN_WORKER] * each.left_out)
    ]
    if record.started and record.started not in starts:  # a retry's record has its last attempt's
        starts.append(record.started)
        workers.append(record.worker or UNKNOWN_WORKER)
    result = TaskResult(
        task=task,
        id=record.id,
        status=_STATUSES[record.state],
        enqueued_at=_moment(record.sent),
        started_at=_moment(starts[0] if starts else None),
        last_attempted_at=_moment(starts[-1] if starts else None),
        finished_at=_moment(record.at if record.state.final else None),
        args=[],
        kwargs={},
        backend=task.backend,
        errors=_errors(record),
        worker_ids=workers,
    )
    args, kwargs = arguments or _arguments(record)
    returned = read_plain(record.result) if record.result else None
    # The constructor would go through the arguments again, and does not take a return value.
    return _with(result, args=args, kwargs=kwargs, _return_value=returned)


def exception_for(record: Record) -> Exception:
    """Return an exception for a job that has failed though none was raised."""
    id, failure = record.id, record.safe_failure or record.failure or REVOKED
    if record.state is JobState.REVOKED:
        return TaskRevoked(f"job {id!r} did not finish: {failure.message}")
    if failure.class_path == class_name(TimeLimitExceeded):
        return TimeLimitExceeded(failure.message)
    return TaskFailed(id, failure.type, failure.message)


def with_changes(task: DjangoTask, **changes: object) -> DjangoTask:
    """Like `using`, with no check against today's settings, since an old result must still open."""
    values = {each.name: getattr(task, each.name) for each in fields(task)}
    return _with(object.__new__(type(task)), **values | changes)


def _as_enqueued(declared: DjangoTask, record: Record) -> DjangoTask:
    try:
        memo = msgspec.json.decode(record.memo, type=Memo)
    except msgspec.DecodeError:  # a job from `app.send` or a schedule has none
        return declared
    return with_changes(declared, **msgspec.structs.asdict(memo))


def _arguments(record: Record) -> Decoded:
    """Abridged arguments read as expired, since a caller could mistake them for the whole."""
    args, kwargs = read_plain(record.args or NO_ARGS), read_plain(record.kwargs)
    if record.args_size:
        return [EXPIRED_ARGUMENT] * len(args), dict.fromkeys(kwargs, EXPIRED_ARGUMENT)
    return args, kwargs


def _errors(record: Record) -> list[TaskError]:
    errors = [_error(each, TaskFailed) for each in record.earlier]
    if record.state is JobState.REVOKED:
        errors.append(_error(record.failure or REVOKED, TaskRevoked))
    elif record.state is JobState.FAILURE and record.failure:
        errors.append(_error(record.safe_failure or record.failure, TaskFailed))
    return errors


def _error(failure: Failure | PastAttempt, otherwise: type[Exception]) -> TaskError:
    """Django imports the class, so a cause such as a lost worker needs one too."""
    path = (failure.class_path or class_name(otherwise)).replace(":", ".")
    last_line = f"{Failure(failure.type, failure.message)}\n"
    return TaskError(exception_class_path=path, traceback=failure.traceback or last_line)


def _moment(seconds: float | None) -> datetime | None:
    if seconds is None:
        return None
    moment = datetime.fromtimestamp(seconds, UTC)
    return (
        moment if settings.USE_TZ else timezone.make_naive(moment, timezone.get_default_timezone())
    )


def _with(frozen: T, **values: object) -> T:
    for name, value in values.items():
        object.__setattr__(frozen, name, value)
    return frozen
