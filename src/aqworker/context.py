"""What a running task can know and say about its own job."""

import math
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, Protocol

from aqworker.errors import BadData, InvalidArgument
from aqworker.formats.codec import TaskCodec, read_plain
from aqworker.formats.message import Message, Stamp
from aqworker.formats.records import Progress, clip
from aqworker.formats.waits import Wait

Decoded = tuple[list[Any], dict[str, Any]]


class TaskInfo(Protocol):
    """What a job needs to know of its task."""

    @property
    def codec(self) -> TaskCodec: ...
    @property
    def hides_arguments(self) -> bool: ...
    def _soonest_retry(self, attempt: int) -> float | None: ...


class WaitListener(Protocol):
    """Hears when a task waits for another job."""

    def on_wait(self, wait: Wait) -> None:
        """A wait has begun, or its job has started or stopped."""

    async def after_wait(self, serial: int, interrupted: bool) -> None:
        """A wait is over. Return when the task may go on."""


class JobInfo:
    """What a job's message says, for the sender and the worker alike."""

    __slots__ = ("_decoded", "_message", "_task", "queue")

    def __init__(self, message: Message, queue: str, task: TaskInfo | None) -> None:
        self._message = message
        self._task = task
        self._decoded: Decoded | None = None
        self.queue = queue
        """The name of the job's queue."""

    @property
    def id(self) -> str:
        """The job's id. It is the same in every attempt."""
        return self._message.id

    @property
    def task(self) -> str:
        """The task's name."""
        return self._message.task

    @property
    def args(self) -> tuple[Any, ...]:
        """The positional arguments, as the task receives them. Hidden ones are included."""
        return tuple(self._arguments()[0])

    @property
    def kwargs(self) -> Mapping[str, Any]:
        """The keyword arguments, as the task receives them. Hidden ones are included."""
        return MappingProxyType(self._arguments()[1])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"

    def __str__(self) -> str:
        return f"{self.task}[{self.id}]"

    @property
    def _is_hidden(self) -> bool:
        return self._message.hidden or (self._task is not None and self._task.hides_arguments)

    def _arguments(self) -> Decoded:
        if self._decoded is None:
            args, kwargs = self._message.args, self._message.kwargs
            try:
                if self._task is None:
                    self._decoded = read_plain(args), read_plain(kwargs)
                else:
                    self._decoded = self._task.codec.decode_arguments(args, kwargs)
            except Exception as error:
                raise BadData(error) from None
        return self._decoded


class CurrentJob(JobInfo):
    """The job that is being run. A task gets it from `current_job()`, and so does middleware."""

    __slots__ = ("_report", "_waits")
    _task: TaskInfo

    def __init__(
        self,
        message: Message,
        queue: str,
        report: Callable[[Progress], None],
        task: TaskInfo,
        waits: WaitListener | None = None,
    ) -> None:
        self._message, self.queue, self._task, self._decoded = message, queue, task, None
        self._report, self._waits = report, waits

    @property
    def parent_id(self) -> str | None:
        """The id of the job that enqueued this one, or of the workflow step before it."""
        return self._message.parent

    @property
    def root_id(self) -> str:
        """The id of the job's first ancestor. A job with no parent or workflow is its own root."""
        return self._message.root or self._message.id

    @property
    def attempt(self) -> int:
        """The number of this attempt, counted from 1."""
        return self._message.attempt

    @property
    def is_last_attempt(self) -> bool:
        """Whether an exception would now end the job, with no retry.

        That is so if the task has no `Retry` policy or has used up its attempts, or if the job
        expires before its next retry could start.
        """
        wait, expires = self._task._soonest_retry(self.attempt), self._message.expires
        return wait is None or (expires is not None and expires < time.time() + wait)

    @property
    def stamps(self) -> Mapping[str, Stamp | list[Stamp]]:
        """The labels that the sender gave in `options(stamps=...)`."""
        return MappingProxyType(self._message.stamps or {})

    @property
    def headers(self) -> Mapping[str, str]:
        """The headers that the sender's middleware added."""
        return MappingProxyType(self._message.headers or {})

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Report how far the job has come. This never blocks, so it is safe in a tight loop."""
        self._report(
            Progress(
                _number("done", done),
                None if total is None else _number("total", total),
                clip(str(message), 1000),
            )
        )


def _number(name: str, value: float) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise InvalidArgument(f"progress: {name} must be a finite number, not {value!r}")
    return int(value) if isinstance(value, int) else float(value)


running_job: ContextVar[CurrentJob | None] = ContextVar("aqworker_job", default=None)


def current_job() -> CurrentJob:
    """Return the job that this code is running for. Raises RuntimeError outside a task."""
    if (job := running_job.get()) is None:
        raise RuntimeError("current_job() was called outside a task")
    return job
