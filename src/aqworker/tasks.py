"""Tasks: functions that can be enqueued."""

import contextlib
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    NamedTuple,
    NoReturn,
    ParamSpec,
    Protocol,
    TypeVar,
    Unpack,
    overload,
)

from aqworker.calls import Call, TaskRef
from aqworker.client.options import NO_OPTIONS, CallOptions, CheckedOptions
from aqworker.config import callables, names
from aqworker.config.origins import Origin
from aqworker.config.settings import Settings
from aqworker.context import CurrentJob, Decoded, Durable, running_job
from aqworker.durable.direct_call import DirectCall
from aqworker.durable.execution import Execution
from aqworker.errors import ImproperlyConfigured, read
from aqworker.formats import message
from aqworker.formats.codec import TaskCodec
from aqworker.formats.records import Record
from aqworker.jobs import Job
from aqworker.runtime import blocks
from aqworker.task_options import TaskSpec

P = ParamSpec("P")
R = TypeVar("R")

OnCutShort = Callable[[Record], Awaitable[None]]


class Declaration(NamedTuple):
    function: Callable[..., Any]
    spec: TaskSpec
    origin: Origin
    included_by: Origin | None = None
    """For the task of a set, where the app included that set."""
    on_cut_short: OnCutShort | None = None
    """For a job that ends though its task has neither returned nor raised, as after a revocation
    or a crash. The worker awaits this between storing the record and the ack. It must not raise.
    """


@dataclasses.dataclass
class _FromCelery:
    """An attribute that only Celery's tasks have. `__getattr__` would slow down all the others."""

    instead: str

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, task: object, owner: type) -> NoReturn:
        raise AttributeError(f"a task has no attribute {self._name!r}. Use {self.instead}")


class Sender(Generic[P, R]):
    """Enqueues one task with fixed options. `task.options(...)` returns one."""

    def __init__(self, task: "Task[P, R]", options: CheckedOptions) -> None:
        self._task = task
        self._options = options

    def options(self, **options: Unpack[CallOptions]) -> "Sender[P, R]":
        """Set per-call options, as in `await task.options(countdown=5).enqueue(...)`."""
        return Sender(self._task, self._options.merged(options))

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Bind arguments without enqueueing yet. Raises InvalidArgument if they do not fit."""
        return self._call(args, kwargs)

    async def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Start a job, and return once the broker has it. Raises EnqueueFailed otherwise."""
        call = self._call(args, kwargs)
        draft = call._draft(message.new_id())  # as in `Call.enqueue`, without a second coroutine
        await call._task.client.send_one(draft, call._options.transaction)
        return call._job(draft)

    def enqueue_sync(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Like `enqueue`, for code that cannot await. It blocks the calling thread."""
        return self.call(*args, **kwargs).enqueue_sync()

    def _following(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Call[R]:
        """Like `call`, with the first argument left for a workflow to fill in."""
        return self._call(args, kwargs, to_come=1)

    def _call(
        self, args: Sequence[object], kwargs: Mapping[str, object], to_come: int = 0
    ) -> Call[R]:
        codec, ref = self._task.codec, self._task._ref()
        max_size = ref.client.settings.max_message_size
        if codec.takes_secret():  # known only once the annotations have been resolved
            ref = dataclasses.replace(ref, hide_arguments=True)
        return Call(ref, codec.encode_arguments(args, kwargs, max_size, to_come), self._options)


class Task(Sender[P, R]):
    """A function that `@app.task` has declared. Calling it runs it here and now, with no broker."""

    def __init__(self, declaration: Declaration, ref: Callable[[], TaskRef]) -> None:
        super().__init__(self, NO_OPTIONS)
        functools.update_wrapper(self, declaration.function, updated=())  # type: ignore[arg-type]
        self._declaration = declaration
        self._ref = ref
        self.function: Callable[P, Any] = declaration.function
        """The callable that was declared."""
        self.spec = declaration.spec
        self.name = self.spec.name
        """The task's name in messages."""

    @functools.cached_property
    def codec(self) -> TaskCodec:
        """Built on first use, by when the classes that the annotations name have been defined."""
        spec = self.spec
        return TaskCodec(
            self.name,
            self.function,
            supplied=spec.supplied,
            hidden=spec.hide_arguments,
            batched=spec.batch is not None,
        )

    @property
    def hides_arguments(self) -> bool:
        """Whether operators are kept from its arguments: by its option, or for a secret type."""
        return self.spec.hide_arguments or self.codec.takes_secret()

    def _soonest_retry(self, attempt: int) -> float | None:
        """Return the shortest wait after an attempt that raises, or None if no retry follows."""
        retry = self.spec.retry
        return retry.shortest_delay_after(attempt) if retry and attempt < retry.attempts else None

    def _new_execution(self, job: CurrentJob) -> Durable:
        if job._host is None:
            return DirectCall()
        return Execution(job, self._ref().client, job._host, self.spec.executor == "loop")

    @property
    def modules(self) -> list[str]:
        """The modules that another process must import to have this task."""
        declared = self._declaration
        return callables.modules_for(declared.function, declared.origin, declared.included_by)

    def job(self, id: str) -> Job[R]:
        """Return a handle for a job of this task, in any process."""
        ref = self._ref()
        return Job(read("a job's id", names.name, id), ref.client, ref.find_codec)

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    def __reduce__(self) -> str:
        """Be pickled by name, as the function would be, so that `multiprocessing` can take it."""
        return getattr(self, "__qualname__", self.name)

    if not TYPE_CHECKING:  # a checker is to refuse them too
        delay = _FromCelery("await task.enqueue(...), or task.enqueue_sync(...)")
        apply_async = _FromCelery("await task.options(...).enqueue(...)")
        s = _FromCelery("task.call(...)")
        si = _FromCelery("task.call(...)")
        retry = _FromCelery("raise RetryLater(delay)")
        request = _FromCelery("current_job()")

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if type(vars(Task).get(name)) is not _FromCelery]

    @blocks.contextmanager
    def _called_directly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
        """Let `current_job()` work in a direct call. Inside another task, it stays that task's."""
        queue = Settings.task_default_queue
        with contextlib.suppress(ImproperlyConfigured):  # a task of a set may have no app yet
            queue = self._ref().client.settings.task_default_queue
        job = self._job_for_direct_call(self.spec.queue or queue, (list(args), kwargs))
        token = running_job.set(running_job.get() or job)
        try:
            yield
        finally:
            running_job.reset(token)

    def _settings(self) -> Settings:
        return self._ref().client.settings

    def _job_for_direct_call(self, queue: str, arguments: Decoded) -> CurrentJob:
        envelope = message.Message(v=message.VERSION, id=message.new_id(), task=self.name)
        job = CurrentJob(envelope, queue, lambda _: None, self)
        job._decoded = arguments
        return job


class AsyncTask(Task[P, R]):
    """A task made from a coroutine function."""

    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the coroutine here and now, as a unit test would."""
        with self._called_directly(args, kwargs):
            result: R = await self.function(*args, **kwargs)
        return result


class SyncTask(Task[P, R]):
    """A task made from a plain function."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the function here and now, as a unit test would."""
        with self._called_directly(args, kwargs):
            result: R = self.function(*args, **kwargs)
        return result


class TaskDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, R], /) -> SyncTask[P, R]: ...
