"""Declaring tasks and resources: on an app, or on a task set that an app includes later."""

import contextlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, ParamSpec, TypeVar, Unpack, overload

from aqworker.batches import AsyncBatchTask, BatchDecorator, BatchTask, SyncBatchTask
from aqworker.calls import TaskRef
from aqworker.config import callables, units
from aqworker.config.origins import Origin
from aqworker.context import running_job
from aqworker.errors import ImproperlyConfigured
from aqworker.flow_control.limit import Limit, check_apart
from aqworker.resources import Opener, Resource, ResourceDecorator, Where
from aqworker.task_options import TaskOptions, TaskSpec
from aqworker.tasks import AsyncTask, Declaration, SyncTask, Task, TaskDecorator

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class Registry(ABC):
    """What an `App` and a `TaskSet` have in common."""

    def __init__(self) -> None:
        self._tasks: dict[str, Task[..., Any]] = {}
        self._aliases: dict[str, str] = {}
        self.tasks: Mapping[str, Task[..., Any]] = MappingProxyType(self._tasks)
        """The declared tasks, by name."""
        self.resources: dict[Hashable, Resource[Any]] = {}
        """The declared resources, in the order in which they are opened."""

    @overload
    def task(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[TaskOptions]
    ) -> AsyncTask[P, R]: ...
    @overload
    def task(
        self, function: Callable[P, R], /, **options: Unpack[TaskOptions]
    ) -> SyncTask[P, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> TaskDecorator: ...
    def task(
        self, function: Callable[..., Any] | None = None, /, **options: Unpack[TaskOptions]
    ) -> object:
        """Declare a task. A coroutine runs on the worker's loop, and a plain function in its pool.

        Any callable will do. If it is wrapped, the outermost wrapper decides where it runs.
        A `functools.partial` or a callable object needs `name=`.
        """
        if function is None:
            return lambda function: self.task(function, **options)
        return self._add_task(Declaration(function, TaskSpec.of(function, options), Origin.here()))

    @overload
    def batch_task(
        self, /, *, size: int, wait: units.Duration, **options: Unpack[TaskOptions]
    ) -> BatchDecorator: ...
    @overload
    def batch_task(
        self,
        function: Callable[[list[T]], object],
        /,
        *,
        size: int,
        wait: units.Duration,
        **options: Unpack[TaskOptions],
    ) -> BatchTask[T, Any]: ...
    def batch_task(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        size: int,
        wait: units.Duration,
        **options: Unpack[TaskOptions],
    ) -> object:
        """Declare a task that is enqueued one item at a time, and whose function takes a list.

        A worker runs a batch once it has `size` items, or once the first has waited for `wait`.
        The function returns None, or a list with a result or an exception for each item.
        If it raises, its items run again in smaller batches, so it must be safe to repeat.
        """
        if function is None:
            return lambda function: self.batch_task(function, size=size, wait=wait, **options)
        spec = TaskSpec.of(function, options, (size, wait))
        return self._add_task(Declaration(function, spec, Origin.here()))

    @overload
    def resource(
        self,
        function: Opener[R],
        /,
        *,
        where: Where | None = None,
        queues: Iterable[str] | None = None,
    ) -> Resource[R]: ...
    @overload
    def resource(
        self, /, *, where: Where | None = None, queues: Iterable[str] | None = None
    ) -> ResourceDecorator: ...
    def resource(
        self,
        function: Opener[R] | None = None,
        /,
        *,
        where: Where | None = None,
        queues: Iterable[str] | None = None,
    ) -> object:
        """Declare a generator that opens something, yields it, and closes it at shutdown.

        An async generator is opened in each worker. A plain one is also opened in each pool
        process, unless `where` is `"worker"` or `"pool"`. With `queues`, only workers that consume
        one of those queues open it. Tasks call its `.get()`.
        """
        if function is None:
            return lambda function: self.resource(function, where=where, queues=queues)
        resource = Resource(function, where, queues)
        self._add_resource(resource)
        return resource

    def _find_task(self, name: str) -> Task[..., Any] | None:
        """Look a task up by its name or an alias."""
        return self._tasks.get(name) or self._tasks.get(self._aliases.get(name, ""))

    @abstractmethod
    def _ref_of(self, spec: TaskSpec) -> Callable[[], TaskRef]:
        """Return what tells a task's handle, at each call, which app is to send it."""

    def _add_task(self, new: Declaration) -> Task[..., Any]:
        spec = new.spec
        for name in spec.name, *spec.aliases:
            if (taken := self._find_task(name)) is not None:
                old = taken._declaration
                if not callables.may_replace(new.function, new.origin, old.function, old.origin):
                    raise _name_is_taken(name, old, new)
                if repr(spec) != repr(old.spec) and not new.origin.repeats(old.origin):
                    raise ImproperlyConfigured(
                        f"the task {name} is declared twice with different options. "
                        "Give one its own name=, or set options for a call with task.options()"
                    )
        if spec.limit is not None:
            self._check_limit(new, spec.limit)
        self._tasks[spec.name] = _class_for(spec)(new, self._ref_of(spec))
        self._aliases.pop(spec.name, None)
        for alias in spec.aliases:
            self._tasks.pop(alias, None)  # a reload has renamed it
            self._aliases[alias] = spec.name
        return self._tasks[spec.name]

    def _check_limit(self, new: Declaration, limit: Limit) -> None:
        """The tasks that a reload has yet to declare again do not count."""
        for name, task in self._tasks.items():
            is_replaced = name == new.spec.name or name in new.spec.aliases
            if task.spec.limit and not (
                is_replaced or new.origin.repeats(task._declaration.origin)
            ):
                check_apart(new.spec.name, limit, name, task.spec.limit)

    def _add_resource(self, new: Resource[Any]) -> None:
        if (old := self.resources.get(new.key)) and not new.may_replace(old):
            raise ImproperlyConfigured(f"the resource {new.name} is declared twice. Rename one")
        self.resources[new.key] = new


class TaskSet(Registry):
    """Tasks and resources that are declared before any app exists. See `App.include`.

    A task of the set is sent by the app that includes the set. If an app factory has been called
    several times, that is the newest app. In a running task, it is always that task's own app.
    """

    instances: ClassVar[weakref.WeakKeyDictionary["TaskSet", None]] = weakref.WeakKeyDictionary()
    """Every set in this process, the oldest first."""

    def __init__(self) -> None:
        super().__init__()
        self._includers = weakref.WeakKeyDictionary[Registry, Origin]()
        self._newest: dict[str, Registry] = {}
        """The newest including app of each name."""
        TaskSet.instances[self] = None

    def __repr__(self) -> str:
        return f"<TaskSet of {len(self._tasks)} tasks>"

    def _join(self, name: str, app: Registry, origin: Origin) -> None:
        for resource in self.resources.values():
            app._add_resource(resource)
        for task in self._tasks.values():
            app._add_task(task._declaration._replace(included_by=origin))
        self._includers[app], self._newest[name] = origin, app

    @contextlib.contextmanager
    def _sent_only_by(self, name: str, app: Registry) -> Iterator[None]:
        usual, self._newest = self._newest, {name: app}
        try:
            yield
        finally:
            self._newest = usual

    def _add_task(self, new: Declaration) -> Task[..., Any]:
        task = super()._add_task(new)
        for app, origin in self._includers.items():
            app._add_task(new._replace(included_by=origin))
        return task

    def _add_resource(self, new: Resource[Any]) -> None:
        super()._add_resource(new)
        for app in self._includers:
            app._add_resource(new)

    def _ref_of(self, spec: TaskSpec) -> Callable[[], TaskRef]:
        return lambda: self._sender_of(spec.name).tasks[spec.name]._ref()

    def _sender_of(self, name: str) -> Registry:
        if (job := running_job.get()) is not None:
            for app in self._includers:
                if app.tasks.get(job.task) is job._task:
                    return app
        if len(self._newest) == 1:
            return next(iter(self._newest.values()))
        if self._newest:
            raise ImproperlyConfigured(
                f"{name} is in the apps {' and '.join(map(repr, self._newest))}. "
                f"Choose one, as in app.tasks[{name!r}].enqueue(...)"
            )
        raise ImproperlyConfigured(
            f"{name} belongs to no app yet. Pass its TaskSet to app.include() before you use it"
        )


def _class_for(spec: TaskSpec) -> type[Task[..., Any]]:
    if spec.executor == "loop":
        return AsyncBatchTask if spec.batch else AsyncTask
    return SyncBatchTask if spec.batch else SyncTask


def _name_is_taken(name: str, old: Declaration, new: Declaration) -> ImproperlyConfigured:
    holder, other = callables.describe(old.function), callables.describe(new.function)
    if other == holder:
        holder, other = f"another {holder}", "each"
    advice = f"Give {other} its own with name=" if name == new.spec.name else "Drop that alias"
    return ImproperlyConfigured(f"the task name {name!r} is taken by {holder}. {advice}")
