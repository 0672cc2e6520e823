"""Tasks: functions that can be enqueued."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from aqworker.calls import Call, TaskRef
from aqworker.client import Client, lanes
from aqworker.client.options import NO_OPTIONS, CallOptions, CheckedOptions, readers_of
from aqworker.config import names, units
from aqworker.context import CurrentJob, running_job
from aqworker.errors import ImproperlyConfigured, read
from aqworker.flow_control.limit import Limit
from aqworker.formats import message
from aqworker.formats.codec import TaskCodec
from aqworker.jobs import FindCodec, Job
from aqworker.retry import Retry

P = ParamSpec("P")
R = TypeVar("R")

Executor = Literal["loop", "thread", "process"]


class TaskOptions(TypedDict, total=False):
    """The keywords of `@app.task()`."""

    name: str | None
    """The name in messages. By default `module.function`."""
    queue: str | None
    retry: Retry | None
    soft_time_limit: units.Duration | None
    """When to raise SoftTimeLimitExceeded inside the task."""
    time_limit: units.Duration | None
    """When to cancel the coroutine or kill the process."""
    executor: Literal["thread", "process"] | None
    """Where a plain function runs. By default in the process pool."""
    ignore_result: bool | None
    """Keep no state or result."""
    rate_limit: str | float | None
    """How often each worker may start it, such as `"200/m"`."""
    limit: Limit | None
    """How many may run at once, and how often one may start, across all workers."""
    acks_late: bool | None
    """With False it runs at most once: if its worker is lost meanwhile, it is a dead letter."""
    hide_arguments: bool | None
    """Keep its arguments out of events, the monitors and the replies to inspect commands."""


def _instance_of(cls: type, example: str) -> Callable[[object], object]:
    def check(value: object) -> object:
        if not isinstance(value, cls):
            raise ValueError(f"must be {example}, not {value!r}")
        return value

    return check


def _executor(value: object) -> object:
    if value not in ("thread", "process"):
        raise ValueError(f"must be 'thread' or 'process', not {value!r}")
    return value


def rate_text(value: object) -> str | None:
    return str(value).strip() if units.rate(value) else None


_flag = _instance_of(bool, "True or False")


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskSpec:
    """A task's checked declaration."""

    name: Annotated[str, names.name]
    executor: Annotated[Executor, _executor]
    queue: Annotated[str | None, names.name] = None
    retry: Annotated[Retry | None, _instance_of(Retry, "a policy such as Retry(attempts=3)")] = None
    soft_time_limit: Annotated[float | None, units.positive_seconds] = None
    time_limit: Annotated[float | None, units.positive_seconds] = None
    ignore_result: Annotated[bool | None, _flag] = None
    rate_limit: Annotated[str | None, rate_text] = None
    limit: Annotated[Limit | None, _instance_of(Limit, "a Limit(concurrency=..., rate=...)")] = None
    acks_late: Annotated[bool | None, _flag] = None
    hide_arguments: Annotated[bool, _flag] = False

    @property
    def track(self) -> str:
        return lanes.POOL if self.executor == "process" else lanes.INLINE

    @classmethod
    def of(cls, function: Callable[..., object], given: Mapping[str, object]) -> "TaskSpec":
        if not inspect.isroutine(function):
            raise ImproperlyConfigured(
                f"@app.task takes a function, not {function!r}. Options go by keyword"
            )
        label = f"{names.importable_name(function.__module__)}.{function.__name__}"
        is_coroutine = inspect.iscoroutinefunction(function)
        values: dict[str, Any] = {"name": label, "executor": "loop" if is_coroutine else "process"}
        readers = readers_of(cls)
        for option, value in given.items():
            if option not in readers:
                hint = names.suggestion(option, readers)
                raise ImproperlyConfigured(f"{label}: {option!r} is not a task option.{hint}")
            if value is not None:
                reader = readers[option]
                values[option] = read(f"{label}: {option}", reader, value, ImproperlyConfigured)
        spec = cls(**values)
        if problem := spec._problem(function):
            raise ImproperlyConfigured(f"{label}: {problem}")
        return spec

    def _problem(self, function: Callable[..., object]) -> str | None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            return "a generator cannot be a task. Return a list instead"
        if inspect.iscoroutinefunction(function) != (self.executor == "loop"):
            return "a coroutine runs on the worker's loop. Remove executor=, or make it a plain def"
        if self.executor != "loop" and inspect.iscoroutinefunction(inspect.unwrap(function)):
            return "a decorator has hidden that it is a coroutine. Make the wrapper an async def"
        if self.executor == "thread" and (self.time_limit or self.soft_time_limit):
            return "a thread cannot be stopped, so it cannot have a time limit. Remove executor="
        if self.time_limit and self.soft_time_limit and self.soft_time_limit >= self.time_limit:
            return "soft_time_limit must be shorter than time_limit"
        return None


class Sender(Generic[P, R]):
    """Enqueues one task with fixed options. `task.options(...)` returns one."""

    def __init__(
        self, ref: TaskRef, codec: Callable[[], TaskCodec], options: CheckedOptions
    ) -> None:
        self._task = ref
        self._codec = codec
        self._options = options

    def options(self, **options: Unpack[CallOptions]) -> "Sender[P, R]":
        """Set per-call options, as in `await task.options(countdown=5).enqueue(...)`."""
        return Sender(self._task, self._codec, self._options.merged(options))

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Bind arguments without enqueueing yet. Raises InvalidArgument if they do not fit."""
        max_size = self._task.client.settings.max_message_size
        arguments = self._codec().encode_arguments(args, kwargs, max_size)
        return Call(self._task, arguments, self._options)

    async def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Start a job, and return once the broker has it. Raises EnqueueFailed otherwise."""
        return await self.call(*args, **kwargs).enqueue()

    def enqueue_sync(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Like `enqueue`, for code that cannot await. It blocks the calling thread."""
        return self.call(*args, **kwargs).enqueue_sync()

    def _following(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Call[R]:
        """Like `call`, with the first argument left for a workflow to fill in."""
        max_size = self._task.client.settings.max_message_size
        arguments = self._codec().encode_arguments(args, kwargs, max_size, to_come=1)
        return Call(self._task, arguments, self._options)


class Task(Sender[P, R]):
    """A function that `@app.task` has registered. Calling it runs it here and now."""

    def __init__(
        self, function: Callable[P, Any], spec: TaskSpec, client: Client, find_codec: FindCodec
    ) -> None:
        ref = TaskRef(
            client,
            find_codec,
            spec.name,
            spec.track,
            spec.queue,
            spec.ignore_result,
            bool(spec.limit),
            spec.hide_arguments,
        )
        super().__init__(ref, lambda: self.codec, NO_OPTIONS)
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self.function = function
        self.spec = spec
        self.name = spec.name

    @functools.cached_property
    def codec(self) -> TaskCodec:
        """Built on first use, by when the classes that the annotations name have been defined."""
        return TaskCodec(self.name, self.function)

    @property
    def hides_arguments(self) -> bool:
        """A secret that is sent by name is plain text, which only its parameter gives away."""
        return self.spec.hide_arguments or self.codec.takes_secret()

    @property
    def max_attempts(self) -> int:
        """How many times an exception lets the task be tried: 1 if it has no `Retry` policy."""
        return self.spec.retry.attempts if self.spec.retry else 1

    def job(self, id: str) -> Job[R]:
        """Return a handle for a job of this task, in any process."""
        return Job(read("a job's id", names.name, id), self._task.client, self._task.find_codec)

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    @contextlib.contextmanager
    def _called_directly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
        """Let `current_job()` work in a direct call. Inside another task, it stays that task's."""
        envelope = message.Message(v=message.VERSION, id=message.new_id(), task=self.name)
        queue = self.spec.queue or self._task.client.settings.task_default_queue
        job = CurrentJob(envelope, queue, lambda _: None, self)
        job._decoded = list(args), kwargs
        token = running_job.set(running_job.get() or job)
        try:
            yield
        finally:
            running_job.reset(token)


class AsyncTask(Task[P, R]):
    """A task made from a coroutine function."""

    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with self._called_directly(args, kwargs):
            result: R = await self.function(*args, **kwargs)
        return result


class SyncTask(Task[P, R]):
    """A task made from a plain function."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with self._called_directly(args, kwargs):
            result: R = self.function(*args, **kwargs)
        return result


class TaskDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, R], /) -> SyncTask[P, R]: ...
