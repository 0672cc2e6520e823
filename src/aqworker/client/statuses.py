"""A job's status, as applications and operators get it. No I/O."""

import contextlib
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from aqworker.formats.codec import read_plain
from aqworker.formats.records import GROUP, Awaited, Failure, JobState, Progress, Record, StoppedBy

EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True, slots=True)
class FailedAttempt:
    """An attempt after which its job was run again."""

    attempt: int
    """Its number. A job that is requeued, or whose worker is lost, repeats the number."""
    failure: Failure
    """Why it ended: the error's type and the start of its message, less any hidden argument."""
    worker: str | None
    """The name of the worker that ran it."""
    at: datetime | None
    """When it ended, or when its worker was found to be lost."""


@dataclass(frozen=True, slots=True)
class JobStatus:
    """A job at one moment. What is not known, or has not happened yet, is None.

    Statuses are compared by the fields up to `waiting_for`.
    """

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
    waiting_for: tuple[Awaited, ...] = ()
    """What a WAITING job waits for: the first 100 things, if there are more."""
    task: str | None = field(default=None, compare=False)
    """The name of the job's task."""
    queue: str | None = field(default=None, compare=False)
    """The queue that the job was sent to."""
    args: list[Any] | None = field(default=None, compare=False, repr=False)
    """The positional arguments as plain data, with `"<hidden>"` for hidden ones and secrets."""
    kwargs: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """The keyword arguments, in the same form as `args`."""
    abridged: bool = field(default=False, compare=False, repr=False)
    """Whether long arguments are cut down to their start, as text that ends in `...`."""
    hides_arguments: bool = field(default=False, compare=False, repr=False)
    """Whether the job's arguments are kept from operators."""
    enqueued_at: datetime | None = field(default=None, compare=False, repr=False)
    """When the job, or the workflow that it is a step of, was enqueued."""
    due_at: datetime | None = field(default=None, compare=False, repr=False)
    """When a delayed job, a retry or a later step is or was due to run."""
    started_at: datetime | None = field(default=None, compare=False, repr=False)
    """When the latest run started."""
    ended_at: datetime | None = field(default=None, compare=False, repr=False)
    """When the job succeeded, failed or was revoked."""
    worker: str | None = field(default=None, compare=False, repr=False)
    """The name of the worker of the latest run."""
    parent_id: str | None = field(default=None, compare=False, repr=False)
    """The id of the job that enqueued this one, or of the step before it."""
    root_id: str | None = field(default=None, compare=False, repr=False)
    """The id of the first job in that line of parents."""
    earlier_attempts: tuple[FailedAttempt, ...] = field(default=(), compare=False, repr=False)
    """The attempts that came before, oldest first. Of very many: the first and the latest."""
    attempts_left_out: int = field(default=0, compare=False, repr=False)
    """How many attempts are missing from `earlier_attempts`, after its first."""
    workflow_id: str | None = field(default=None, compare=False, repr=False)
    """The id of the outermost chain or group that the job is a step of."""
    is_durable: bool = field(default=False, compare=False, repr=False)
    """Whether the job has a journal of steps, waits or emitted items."""
    never_ran: bool = field(default=False, compare=False, repr=False)
    """Whether the job is a chain's last step, and the chain stopped before it."""
    stopped_by: StoppedBy | None = field(default=None, compare=False, repr=False)
    """The other step that has ended the job's chain. `failure` is then that step's."""


def status_of(record: Record) -> JobStatus:
    args, kwargs = _arguments(record)
    return JobStatus(
        record.id,
        record.state,
        record.attempt,
        record.progress,
        record.failure,
        record.waiting_for,
        task=record.task or None,
        queue=record.sent_to or record.queue,
        args=args,
        kwargs=kwargs,
        abridged=bool(record.args_size),
        hides_arguments=record.hides_arguments or record.hidden,
        enqueued_at=as_datetime(record.sent),
        due_at=as_datetime(record.due),
        started_at=as_datetime(record.started),
        ended_at=as_datetime(record.at) if record.state.final else None,
        worker=record.worker,
        parent_id=record.parent,
        root_id=record.root,
        earlier_attempts=tuple(
            FailedAttempt(
                each.attempt, Failure(each.type, each.message), each.worker, as_datetime(each.at)
            )
            for each in record.earlier
        ),
        attempts_left_out=sum(each.left_out for each in record.earlier),
        workflow_id=record.workflow,
        is_durable=bool(record.journal),
        never_ran=_never_ran(record),
        stopped_by=record.stopped_by,
    )


def _never_ran(record: Record) -> bool:
    """A record that no worker of the job has written is at step 0, as is the claim of an id."""
    return bool(record.failure) and not (record.step or record.token or record.task == GROUP)


def _arguments(record: Record) -> tuple[list[Any], dict[str, Any]] | tuple[None, None]:
    """No codec of the application runs, so looking at a job has no effects."""
    if record.args:
        with contextlib.suppress(ValueError, RecursionError):
            args, kwargs = (read_plain(raw, codecs=False) for raw in (record.args, record.kwargs))
            if isinstance(args, list) and isinstance(kwargs, dict):
                return args, kwargs
    return None, None


def as_datetime(moment: float | None) -> datetime | None:
    """Cut to whole microseconds as history's positions are, so that either gives the other."""
    with contextlib.suppress(ValueError, OverflowError):
        return None if moment is None else EPOCH + timedelta(microseconds=int(moment * 1e6))
    return None
