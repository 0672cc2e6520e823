"""The app: a set of tasks, and the settings by which they are sent and run."""

import contextlib
import importlib
import pkgutil
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import tzinfo
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, Unpack

from aqworker.calls import Call, TaskRef, Work, enqueue_all
from aqworker.client import Client, lanes
from aqworker.client.deferred import Deferred
from aqworker.client.options import NO_OPTIONS, CallOptions, read_transaction
from aqworker.config import environment, names, units
from aqworker.config.origins import Origin
from aqworker.config.plugins import require_extra
from aqworker.config.project import Project
from aqworker.config.settings import Settings
from aqworker.control import Control
from aqworker.control.commands import Command, Handler
from aqworker.dead_letters import DeadLetters
from aqworker.drivers.backend import Backend
from aqworker.drivers.outbox import RowSource
from aqworker.errors import ImproperlyConfigured, InvalidArgument, read
from aqworker.events import Events
from aqworker.formats.codec import TaskCodec, encode_untyped
from aqworker.history import Jobs, Secrecy
from aqworker.jobs import Job
from aqworker.middleware import Middleware, Stack
from aqworker.queues import Queues
from aqworker.registry import Registry, TaskSet
from aqworker.schedules import Schedule, Schedules
from aqworker.task_options import TaskSpec
from aqworker.tasks import Task

if TYPE_CHECKING:
    from aqworker.monitor.web import Authorize, Dashboard
    from aqworker.scheduler import Scheduler
    from aqworker.worker.bridge import Bridge
    from aqworker.worker.worker import Worker

R = TypeVar("R")


class App(Registry):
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
        super().__init__()
        self.name = name
        """A label for people. It is not part of any queue's or task's name."""
        self._factory: str | None = None
        """The `module:function` that made this app for `aqworker -A`."""
        self._variables = set(environment.settings())
        """The settings that the environment had when the app read it."""
        self._task_sets: set[TaskSet] = set()
        self._lazy_modules: tuple[str, ...] = ()
        """Modules with further tasks, which a sender imports only if it must know them by name."""
        self._task_searches: list[Callable[[], None]] = []
        """Each searches a project for further tasks. Only a worker and its pool run these."""
        self._row_sources: list[Callable[[], Sequence[RowSource]]] = []
        """Each returns an integration's own tables of committed jobs, for a worker to relay."""
        project = Project(sys._getframe(1).f_globals, self._tasks)
        self.middleware = Stack(self._find_task)
        """What `add_middleware` and the settings have added."""
        self._client = Client(Settings.load(given, project), self.middleware)
        self.queues = Queues(self._client)
        """Counts and purges the app's queues."""
        self.dead_letters = DeadLetters(
            self._client, self.queues, self._find_codec, self._hides_arguments
        )
        """Lists, replays and discards the jobs that failed for good."""
        self.jobs = Jobs(self._client, self.queues, Secrecy(self._hides_arguments))
        """Finds jobs by task, state, queue, time and the words in their arguments or errors."""
        self.control = Control(self._client, self.queues.names, self.queues.purge)
        """Sends control and inspect commands to the workers."""
        self.events = Events(self.conf)
        """Subscribes to the events of tasks and workers."""
        self._origins: dict[tuple[str, str], Origin] = {}
        self.commands: dict[str, Command] = {}
        """The app's own control and inspect commands, by name."""
        self.schedules = Schedules(self._client, self._look_up)
        """Saves, deletes and lists schedules at run time, and has the declared ones by name."""
        App.instances.add(self)

    @property
    def conf(self) -> Settings:
        """The app's settings."""
        return self._client.settings

    def include(self, *task_sets: TaskSet) -> None:
        """Add the tasks and resources of task sets, and whatever those sets declare later."""
        origin = Origin.here()
        for each in task_sets:
            if not isinstance(each, TaskSet):
                raise ImproperlyConfigured(f"include takes a TaskSet, not {each!r}")
            each._join(self.name, self, origin)
            self._task_sets.add(each)

    def add_middleware(self, middleware: Middleware) -> None:
        """Wrap every enqueue and every task, inside the middleware that was added before."""
        self.middleware.add(middleware)

    def deferred(self) -> Deferred:
        """Hold the enqueues of a block. Send them together if it succeeds, or else drop them.

        To make a task depend on a database's commit, use `options(transaction=...)` instead.
        """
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

        Call it where the app is set up. At run time, use `app.schedules.save`.
        """
        schedule = Schedule(name, work, cron, tz, every, grace)
        self.schedules._lateness.check(schedule.name, schedule.name in self.schedules)
        self._claim("a schedule", schedule.name, self.schedules)
        self.schedules._declare(schedule)

    def scheduler(self) -> "Scheduler":
        """Return a scheduler to run in this process, with `async with app.scheduler():`."""
        from aqworker.scheduler import Scheduler

        self._import_lazy_modules()
        return Scheduler(self.schedules.values(), self._client, find_task=self._find_task)

    def control_command(self, function: Handler) -> Handler:
        """Give the app's workers a command for `aqworker control` and `app.control.broadcast`.

        The function or coroutine takes a `WorkerHandle`, and then the command's arguments.
        """
        self._add_command(Command(function, "control"))
        return function

    def inspect_command(self, function: Handler) -> Handler:
        """Like `control_command`, for `aqworker inspect` and `app.control.inspect().ask`."""
        self._add_command(Command(function, "inspect"))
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
        return await self._call_by_name(name, args, kwargs).options(**options).enqueue()

    def send_sync(
        self,
        name: str,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
        **options: Unpack[CallOptions],
    ) -> Job[Any]:
        """Like `send`, for code that cannot await. It blocks the calling thread."""
        return self._call_by_name(name, args, kwargs).options(**options).enqueue_sync()

    async def enqueue_many(
        self, calls: Iterable[Call[R]], *, transaction: object | None = None
    ) -> list[Job[R]]:
        """Enqueue calls in batches, and return their jobs in the same order.

        If one is invalid, none is sent. If the broker fails midway, EnqueueFailed lists the ids
        of the jobs that it accepted. With a `transaction`, they run if and only if that commits.
        """
        return await enqueue_all(self._client, list(calls), read_transaction(transaction))

    def enqueue_many_sync(
        self, calls: Iterable[Call[R]], *, transaction: object | None = None
    ) -> list[Job[R]]:
        """Like `enqueue_many`, for code that cannot await. It blocks the calling thread."""
        listed = list(calls)  # in this thread, because a generator may query a database
        within = read_transaction(transaction)
        return self._client.run_sync(lambda: enqueue_all(self._client, listed, within))

    def job(self, id: str) -> Job[Any]:
        """Return a handle for a job, in any process."""
        return Job(read("a job's id", names.name, id), self._client, self._find_codec)

    def choose_queues(self, wanted: Iterable[str] | None, settings: Settings) -> list[str]:
        """Check the queues that a worker is asked to consume. By default they are the app's own."""
        if wanted is None:
            return self._client.router.declared_queues(settings)
        chosen = list(read("a queue's name", names.one_or_more, wanted))
        for queue in chosen:
            self._client.router.check_queue(queue, settings)
        return chosen

    def worker(
        self,
        *,
        queues: Iterable[str] | None = None,
        hostname: str | None = None,
        bridges: "Iterable[Bridge]" = (),
        **settings: object,
    ) -> "Worker":
        """Return a worker to run in this process, with `async with app.worker():`.

        With `bridges`, such as a `CeleryBridge`, it also serves another task queue's senders.
        Other keywords override the app's `worker_*` and `task_*` settings for this worker alone.
        """
        from aqworker.worker.worker import Worker

        return Worker(
            self, queues=queues, hostname=hostname, overrides=settings, bridges=[*bridges]
        )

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

        self._import_lazy_modules()
        return Dashboard(self, Guard(token, authorize, unauthenticated, hosts, read_only))

    def backend(self) -> Backend:
        """Return this event loop's broker and store. For aqworker's own monitors and harness."""
        return self._client.session().backend

    @contextlib.contextmanager
    def redirected(self, url: str) -> Iterator[Client]:
        """Use another broker for the length of a block. For aqworker's own test harness."""
        self._import_lazy_modules()
        with contextlib.ExitStack() as block:
            for task_set in self._task_sets:
                block.enter_context(task_set._sent_only_by(self.name, self))
            yield block.enter_context(self._client.redirected(url))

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
            await self.backend().connect_all()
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

    @staticmethod
    def _from_factory(reference: str) -> "App":
        """Call `module:function`, and note it so that pool processes can do the same."""
        if not isinstance(app := pkgutil.resolve_name(reference)(), App):
            raise ImproperlyConfigured(
                f"{reference} must return an App, not {type(app).__name__}. "
                "Write a function that returns aqworker's App, and name that"
            )
        app._factory = reference
        return app

    def _call_by_name(
        self, name: str, args: Sequence[object], kwargs: Mapping[str, object] | None
    ) -> Call[Any]:
        kwargs = {} if kwargs is None else kwargs
        if not isinstance(args, list | tuple):
            raise InvalidArgument(f"args must be a list, not {type(args).__name__}")
        if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
            raise InvalidArgument("kwargs must be a dict whose keys are str")
        name = read("a task's name", names.name, name)
        ref = TaskRef(self._client, self._find_codec, name, lanes.INLINE)
        arguments = encode_untyped(name, args, kwargs, self.conf.max_message_size)
        if task := self._look_up(name):
            typed_args, typed_kwargs = task.codec.decode_arguments(arguments.args, arguments.kwargs)
            return task.call(*typed_args, **typed_kwargs)
        return Call(ref, arguments, NO_OPTIONS)

    def _ref_of(self, spec: TaskSpec) -> Callable[[], TaskRef]:
        if spec.queue is not None:
            self._client.router.queues_of_tasks.append(spec.queue)
        terms = spec.track, spec.queue, spec.ignore_result, bool(spec.limit), spec.hide_arguments
        ref = TaskRef(self._client, self._find_codec, spec.name, *terms, batched=bool(spec.batch))
        return lambda: ref

    def _add_command(self, command: Command) -> None:
        known = self.commands.get(command.name)
        if known is None or known.function is not command.function:
            self._claim("a command", command.name, self.commands)
        self.commands[command.name] = command

    def _claim(self, kind: str, name: str, declared: Collection[str]) -> None:
        """A name is declared once, or again by the same module when that runs a second time."""
        origin, earlier = Origin.here(), self._origins.get((kind, name))
        if name in declared and not (earlier and origin.repeats(earlier)):
            raise ImproperlyConfigured(f"there is {kind} named {name!r} already")
        self._origins[kind, name] = origin

    def _look_up(self, name: str) -> Task[..., Any] | None:
        """Find a task, even if its module has yet to be imported."""
        if self._lazy_modules and self._find_task(name) is None:
            self._import_lazy_modules()
        return self._find_task(name)

    def _import_lazy_modules(self) -> None:
        for module in self._lazy_modules:
            importlib.import_module(module)
        self._lazy_modules = ()

    def _search_for_tasks(self) -> None:
        for search in self._task_searches:
            search()

    def _find_codec(self, name: str) -> TaskCodec | None:
        return task.codec if (task := self._look_up(name)) else None

    def _hides_arguments(self, name: str) -> bool:
        return (task := self._look_up(name)) is not None and task.hides_arguments
