"""The app: a set of tasks, and the settings by which they are sent and run."""

import sys
import weakref
from collections.abc import Callable, Coroutine, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import tzinfo
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, Self, TypeVar, Unpack, overload

from aqworker.calls import Call, TaskRef, Work, enqueue_all
from aqworker.client import Client, lanes
from aqworker.client.deferred import Deferred
from aqworker.client.options import NO_OPTIONS, CallOptions
from aqworker.config import names, units
from aqworker.config.plugins import require_extra
from aqworker.config.project import Project
from aqworker.config.settings import Settings
from aqworker.control import Control
from aqworker.control.commands import Command, Handler
from aqworker.dead_letters import DeadLetters
from aqworker.drivers.backend import Backend
from aqworker.errors import ImproperlyConfigured, InvalidArgument, read
from aqworker.events import Events
from aqworker.formats.codec import TaskCodec, encode_untyped
from aqworker.jobs import Job
from aqworker.middleware import Middleware, Stack
from aqworker.queues import Queues
from aqworker.resources import Opener, Resource, ResourceDecorator, Where
from aqworker.schedules import Schedule
from aqworker.tasks import AsyncTask, SyncTask, Task, TaskDecorator, TaskOptions, TaskSpec

if TYPE_CHECKING:
    from aqworker.monitor.web import Authorize, Dashboard
    from aqworker.scheduler import Scheduler
    from aqworker.worker.worker import Worker

P = ParamSpec("P")
R = TypeVar("R")


class App:
    """Declare one at the top of a module. Nothing connects until it is used.

    `name` is only a label. `broker` and `store` are URLs, and any other setting can be given by
    keyword. One app may be used from several event loops and threads, and across a fork.
    """

    instances: ClassVar[weakref.WeakSet["App"]] = weakref.WeakSet()
    """Every app in this process. A pool child finds its tasks through it."""

    def __init__(
        self,
        name: str = "aqworker",
        *,
        broker: str | Sequence[str] | None = None,
        store: str | None = None,
        **settings: object,
    ) -> None:
        if not isinstance(name, str) or "://" in name:
            raise ImproperlyConfigured("App takes a name first. Give a URL as App(broker=...)")
        urls = {"broker_url": broker, "store_url": store}
        given = {key: url for key, url in urls.items() if url is not None} | settings
        self.name = name
        self._tasks: dict[str, Task[..., Any]] = {}
        project = Project(sys._getframe(1).f_globals, self._tasks)
        self.middleware = Stack(self._tasks)
        """What `add_middleware` and the settings have added."""
        self._client = Client(Settings.load(given, project), self.middleware)
        self.tasks: Mapping[str, Task[..., Any]] = MappingProxyType(self._tasks)
        """The registered tasks, by name."""
        self.queues = Queues(self._client)
        self.dead_letters = DeadLetters(
            self._client, self.queues, self._find_codec, self._hides_arguments
        )
        self.control = Control(self._client, self.queues.names, self.queues.purge)
        self.events = Events(self.conf)
        self._schedule_places: dict[str, tuple[str, object]] = {}
        self.commands: dict[str, Command] = {}
        """The app's own control and inspect commands, by name."""
        self.schedules: dict[str, Schedule] = {}
        """The declared schedules, by name."""
        self.resources: dict[Hashable, Resource[Any]] = {}
        """The declared resources, in the order in which they are opened."""
        App.instances.add(self)

    @property
    def conf(self) -> Settings:
        """The app's settings."""
        return self._client.settings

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
        """Register a task. A coroutine runs on the worker's loop, a plain function in its pool."""
        if function is None:
            return lambda function: self.task(function, **options)
        spec = TaskSpec.of(function, options)
        taken = self._tasks.get(spec.name)
        if taken is not None and not _is_same_function(taken.function, function):
            raise ImproperlyConfigured(
                f"the task name {spec.name!r} is taken by {_origin(taken.function)}. "
                f"Give {_origin(function)} another with name="
            )
        if spec.queue is not None:
            self._client.router.queues_of_tasks.append(spec.queue)
        kind = AsyncTask if spec.executor == "loop" else SyncTask
        self._tasks[spec.name] = kind(function, spec, self._client, self._find_codec)
        return self._tasks[spec.name]

    @overload
    def resource(self, function: Opener[R], /, *, where: Where | None = None) -> Resource[R]: ...
    @overload
    def resource(self, /, *, where: Where | None = None) -> ResourceDecorator: ...
    def resource(
        self, function: Opener[R] | None = None, /, *, where: Where | None = None
    ) -> object:
        """Declare a generator that opens something, yields it, and closes it at shutdown.

        An async one is opened in each worker. A plain one is also opened in each pool process,
        unless `where` names only the `"worker"` or only the `"pool"`. Tasks call its `.get()`.
        """
        if function is None:
            return lambda function: self.resource(function, where=where)
        resource = Resource(function, where)
        self.resources[resource.key] = resource
        return resource

    def add_middleware(self, middleware: Middleware) -> None:
        """Wrap every enqueue and every task, inside the middleware that was added before."""
        self.middleware.add(middleware)

    def deferred(self) -> Deferred:
        """Hold the enqueues of a block. Send them together if it succeeds, or else drop them."""
        return self._client.deferred()

    def schedule(
        self,
        name: str,
        work: Work[Any],
        *,
        cron: str | None = None,
        tz: str | tzinfo | None = None,
        every: units.Duration | None = None,
        grace: units.Duration = 3600,
    ) -> None:
        """Have `aqworker beat` or `aqworker run -B` send a call or a workflow again and again.

        Give `cron`, which is read in `tz` or else UTC, or an interval in `every`. After downtime,
        the latest tick that was missed is sent, if that was no more than `grace` ago.
        """
        schedule = Schedule(name, work, cron, tz, every, grace)
        # Its module declares it again when it is reloaded, or also runs as __main__.
        caller = sys._getframe(1)
        module = caller.f_globals.get("__name__", "")
        place = (names.importable_name(module), caller.f_globals.get("__spec__") or module)
        earlier = self._schedule_places.setdefault(schedule.name, place)
        if schedule.name in self.schedules and (earlier[0] != place[0] or earlier[1] is place[1]):
            raise ImproperlyConfigured(f"there is a schedule named {name!r} already")
        if work._client not in (None, self._client):
            raise ImproperlyConfigured(f"the schedule {name!r} has another app's tasks")
        self.schedules[schedule.name], self._schedule_places[schedule.name] = schedule, place

    def scheduler(self) -> "Scheduler":
        """Return a scheduler to run in this process, with `async with app.scheduler():`."""
        from aqworker.scheduler import Scheduler

        return Scheduler(self.schedules.values(), self._client)

    def control_command(self, function: Handler) -> Handler:
        """Give the app's workers a command for `aqworker control` and `app.control.broadcast`.

        The function or coroutine takes a `WorkerHandle`, and then the command's arguments.
        """
        self.commands[function.__name__] = Command(function, "control")
        return function

    def inspect_command(self, function: Handler) -> Handler:
        """Like `control_command`, for `aqworker inspect` and `app.control.inspect().ask`."""
        self.commands[function.__name__] = Command(function, "inspect")
        return function

    async def send(
        self,
        name: str,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
        **options: Unpack[CallOptions],
    ) -> Job[Any]:
        """Enqueue a task by name, without importing it.

        Plain JSON may stand for an annotated type, such as a dict for a dataclass. If this app
        does not have the task, only the worker can check the arguments.
        """
        kwargs = {} if kwargs is None else kwargs
        if not isinstance(args, list | tuple):
            raise InvalidArgument(f"args must be a list, not {type(args).__name__}")
        if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
            raise InvalidArgument("kwargs must be a dict whose keys are str")
        name = read("a task's name", names.name, name)
        ref = TaskRef(self._client, self._find_codec, name, lanes.INLINE)
        arguments = encode_untyped(name, args, kwargs, self.conf.max_message_size)
        if task := self._tasks.get(name):
            typed_args, typed_kwargs = task.codec.decode_arguments(arguments.args, arguments.kwargs)
            call = task.call(*typed_args, **typed_kwargs)
        else:
            call = Call(ref, arguments, NO_OPTIONS)
        return await call.options(**options).enqueue()

    async def enqueue_many(self, calls: Iterable[Call[R]]) -> list[Job[R]]:
        """Enqueue calls in batches, and return their jobs in the same order.

        If one is invalid, none is sent. If the broker fails midway, EnqueueFailed lists the ids
        of the jobs that it accepted.
        """
        return await enqueue_all(self._client, list(calls))

    def job(self, id: str) -> Job[Any]:
        """Return a handle for a job, in any process."""
        return Job(read("a job's id", names.name, id), self._client, self._find_codec)

    def choose_queues(self, wanted: Iterable[str] | None, settings: Settings) -> list[str]:
        """Check the queues that a worker is asked to consume. By default they are the app's own."""
        if wanted is None:
            return self._client.router.declared_queues(settings)
        listed = [wanted] if isinstance(wanted, str) else wanted
        chosen = list(dict.fromkeys(read("a queue's name", names.name, each) for each in listed))
        for queue in chosen:
            self._client.router.check_queue(queue, settings)
        return chosen

    def worker(
        self,
        *,
        queues: Iterable[str] | None = None,
        hostname: str | None = None,
        **settings: object,
    ) -> "Worker":
        """Return a worker to run in this process, with `async with app.worker():`.

        Keywords override the app's `worker_*` and `task_*` settings for this worker alone.
        """
        from aqworker.worker.worker import Worker

        return Worker(self, queues=queues, hostname=hostname, overrides=settings)

    def dashboard(
        self,
        *,
        token: str | None = None,
        authorize: "Authorize | None" = None,
        unauthenticated: bool = False,
        hosts: Iterable[str] = (),
        read_only: bool = False,
    ) -> "Dashboard":
        """Return the web monitor, as an ASGI app to mount in your own.

        Choose who may use it: whoever has a `token`, whomever `authorize(request)` accepts, or
        with `unauthenticated` anyone. `hosts` are the names, beside localhost, that lead to it.
        """
        require_extra("monitor", "the dashboard", "starlette", "prometheus_client")
        from aqworker.monitor.web import Dashboard, Guard

        return Dashboard(self, Guard(token, authorize, unauthenticated, hosts, read_only))

    def backend(self) -> Backend:
        """Return this event loop's broker and store. For aqworker's own monitors and harness."""
        return self._client.session().backend

    def redirected(self, url: str) -> AbstractContextManager[Client]:
        """Use another broker for the length of a block. For aqworker's own test harness."""
        return self._client.redirected(url)

    def main(self) -> None:
        """Be the `aqworker` command for this app, as in `python -m server run`."""
        from aqworker.cli import main

        main(self)

    async def close(self) -> None:
        """Close this event loop's connections. They open again if the app is used again."""
        await self._client.close()

    async def __aenter__(self) -> Self:
        self._client.sessions().users += 1
        try:
            await self.backend().connect()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        sessions = self._client.sessions()
        sessions.users -= 1
        if sessions.users <= 0:
            await self.close()

    def __repr__(self) -> str:
        return f"<App {self.name!r} on {self.conf.broker}>"

    def _find_codec(self, name: str) -> TaskCodec | None:
        return self._tasks[name].codec if name in self._tasks else None

    def _hides_arguments(self, name: str) -> bool:
        return name in self._tasks and self._tasks[name].hides_arguments


def _is_same_function(old: Callable[..., object], new: Callable[..., object]) -> bool:
    """A function comes twice if its module is reloaded, or also runs as `__main__`.

    Closures and lambdas share a qualified name with their siblings, so it says nothing of them.
    """
    return old is new or (_origin(old) == _origin(new) and "<" not in new.__qualname__)


def _origin(function: Callable[..., object]) -> str:
    return f"{names.importable_name(function.__module__)}.{function.__qualname__}"
