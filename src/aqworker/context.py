"""What a running task can know and say about its own job."""

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from types import MappingProxyType
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from msgspec import Raw

from aqworker.config import names, units
from aqworker.config.settings import Settings
from aqworker.errors import BadData, InvalidArgument
from aqworker.formats.codec import TaskCodec, read_plain
from aqworker.formats.journal import key_of
from aqworker.formats.message import Caller, Message, Stamp
from aqworker.formats.records import Failure, Progress, clip
from aqworker.formats.waits import Wait

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

Decoded = tuple[list[Any], dict[str, Any]]


class TaskInfo(Protocol):
    """What a job needs to know of its task."""

    @property
    def codec(self) -> TaskCodec: ...
    @property
    def hides_arguments(self) -> bool: ...
    def _soonest_retry(self, attempt: int) -> float | None: ...
    def _new_execution(self, job: "CurrentJob") -> "Durable": ...
    def _settings(self) -> Settings: ...


class Runnable(Protocol[R_co]):
    """A call, a chain or a group."""

    async def _send_for(
        self, caller: Caller, id: str, on_sent: Callable[[], Awaitable[None]]
    ) -> Raw | None: ...
    async def _resume(self, id: str) -> None: ...
    def _decode(self, result: Raw) -> R_co: ...


class Durable(Protocol):
    """What carries out a job's durable methods. See durable/execution.py."""

    @property
    def is_suspending(self) -> bool: ...
    async def step(
        self, name: str, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any: ...
    async def run(self, name: str, work: Runnable[R]) -> R: ...
    async def sleep(self, name: str, duration: object) -> None: ...
    async def wait_for(self, name: str, hint: object, timeout: object, signal: str) -> Any: ...
    async def emit(self, item: object) -> None: ...
    def emit_sync(self, item: object) -> None: ...


class RunHost(Protocol):
    """The worker's side of a run, which may be in another process."""

    @property
    def asyncio_task(self) -> asyncio.Task[Any] | None:
        """For a coroutine task, the asyncio task in which it was called."""

    @property
    def worker(self) -> str:
        """The worker's name."""

    @property
    def crashes(self) -> int:
        """How many holders of the delivery have vanished."""

    @property
    def is_interrupted(self) -> bool:
        """Whether the task is being cancelled so that the job can go on in another run."""

    @property
    def half_time(self) -> float | None:
        """When half of the attempt's first time limit is used up, by the monotonic clock."""

    @property
    def is_waiting(self) -> bool:
        """Whether the task waits for another job. Any thread may ask."""

    def on_journal(self, key: str) -> None:
        """The job has turned out to have a journal."""

    def on_unstoppable(self, failure: Failure) -> None:
        """The job has failed, but its task catches everything and goes on. End the run."""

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
        """Decoded once, so that the task gets the very objects that its middleware has seen."""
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

    __slots__ = ("_execution", "_host", "_report")
    _task: TaskInfo

    def __init__(
        self,
        message: Message,
        queue: str,
        report: Callable[[Progress], None],
        task: TaskInfo,
        host: RunHost | None = None,
    ) -> None:
        self._message, self.queue, self._task, self._decoded = message, queue, task, None
        self._report, self._host = report, host
        self._execution: Durable | None = None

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

    @property
    def batch(self) -> Sequence["CurrentJob"]:
        """In a batch task, the job of each item, in the items' order. Otherwise it is empty."""
        return ()

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Report how far the job has come. This never blocks, so it is safe in a tight loop."""
        self._report(
            Progress(
                _number("done", done),
                None if total is None else _number("total", total),
                clip(str(message), 1000),
            )
        )

    @overload
    async def step(
        self, name: str, function: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def step(
        self, name: str, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    async def step(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a function here, store its result, and from then on return that result instead.

        A step runs at least once: if the worker dies before the result is stored, it runs again.
        No two steps, runs, sleeps or waits of one job may have the same name.
        """
        return await self._durable().step(name, function, args, kwargs)

    async def run(self, name: str, work: Runnable[R]) -> R:
        """Send a call, chain or group, exactly once, and return its result.

        Raises TaskFailed or TaskRevoked. The job holds no slot meanwhile, and revoking it revokes
        the work too.
        """
        return await self._durable().run(name, work)

    async def sleep(self, name: str, duration: units.Duration | datetime) -> None:
        """Wait for a duration, or until a time, holding no slot. A restart does not prolong it."""
        await self._durable().sleep(name, duration)

    @overload
    async def wait_for(
        self,
        name: str,
        type: type[R],
        *,
        timeout: units.Duration | datetime | None = None,
        signal: str | None = None,
    ) -> R: ...
    @overload
    async def wait_for(
        self,
        name: str,
        type: object = ...,
        *,
        timeout: units.Duration | datetime | None = None,
        signal: str | None = None,
    ) -> Any: ...
    async def wait_for(
        self,
        name: str,
        type: object = Any,
        *,
        timeout: units.Duration | datetime | None = None,
        signal: str | None = None,
    ) -> Any:
        """Wait for `Job.signal(name, value)`, holding no slot, and return the value.

        Raises TimeoutError. A signal that came earlier counts. To wait for one signal's name more
        than once, give it as `signal`, and give each wait a `name` of its own.
        """
        return await self._durable().wait_for(
            name, type, timeout, name if signal is None else signal
        )

    async def emit(self, item: object) -> None:
        """Add an item to what `Job.stream()` yields, and return once it is stored."""
        await self._durable().emit(item)

    def emit_sync(self, item: object) -> None:
        """Like `emit`, for a plain function or a thread."""
        self._durable().emit_sync(item)

    @property
    def is_suspending(self) -> bool:
        """Whether the task is being cancelled only so that its job can wait in the store.

        `finally` blocks run then too, and can ask this to skip what belongs to the job's end.
        """
        return self._execution is not None and self._execution.is_suspending

    def idempotency_key(self, name: str) -> str:
        """Return a key for this job and name, by which another service can recognise a repeat.

        Unlike the job's id, it stays the same when a durable job is resumed.
        """
        return names.digest(key_of(self._message), name)

    def _durable(self) -> Durable:
        with _making_execution:  # a task may emit from several threads
            if self._execution is None:
                self._execution = self._task._new_execution(self)
            return self._execution


_making_execution = threading.Lock()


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
