"""The settings of an app: one typed object, checked whenever a value is set."""

import contextlib
import copy
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self, TypeVar

from aqworker.config import environment, names, readers, routes, text, units
from aqworker.config.credentials import Credentials
from aqworker.config.project import Project
from aqworker.config.routes import Queue, Route
from aqworker.config.urls import Url, parse_url
from aqworker.errors import ImproperlyConfigured, no_store, read

T = TypeVar("T")

_OTHER_NAMES = {"result_backend": "store_url", "backend": "store_url"}
_RIVALS = {
    "control_queue_durable": "control_queue_exclusive",
    "control_queue_exclusive": "control_queue_durable",
}


def _with_credentials(url: Url, setting: str, credentials: Credentials | None) -> Url:
    if credentials and url.driver == "sqlite":
        raise ImproperlyConfigured(f"{setting} is set, but {url} is a file and has no login")
    return replace(url, credentials=credentials)


def _setting(default: T, reader: Callable[[object], T]) -> T:
    return field(default=default, metadata={"reader": reader})


@dataclass(kw_only=True, repr=False)
class Settings:
    """An app's settings, as `app.conf`. Each value is checked when it is set.

    A duration can be given as seconds, a `timedelta` or text such as `"5 min"`, and reads back as
    seconds. A size can be given as bytes or text such as `"8 MiB"`, and reads back as bytes.
    """

    broker_url: str | None = _setting(None, readers.broker_url)
    """The URL of the broker, where tasks wait. By default it is an SQLite file at the root of the
    project.
    """
    store_url: str | None = _setting(None, readers.store_url)
    """The URL of the store, which keeps jobs' states and results. By default it is the broker's
    server, except on RabbitMQ, which cannot be a store.
    """
    outbox_url: str | None = _setting(None, readers.outbox_url)
    """The URL of the application's own PostgreSQL database, in whose transactions tasks are
    enqueued with `options(transaction=...)`. By default it is the broker, if that is PostgreSQL.
    """
    broker_credentials: Any = _setting(None, Credentials.read)
    """A function or a redis-py `CredentialProvider` that is asked for the broker's login each time
    a connection is made.
    """
    store_credentials: Any = _setting(None, Credentials.read)
    """Like `broker_credentials`, for the store. By default the store uses the broker's, if both
    URLs name the same server and user.
    """
    outbox_credentials: Any = _setting(None, Credentials.read)
    """Like `store_credentials`, for the outbox."""
    namespace: str = _setting("aq", readers.namespace)
    """The prefix of every key and queue, which keeps deployments on one server apart."""
    imports: tuple[str, ...] = _setting((), readers.name_list)
    """Modules that a worker imports, so that it knows the tasks that they declare."""
    max_message_size: int = _setting(8 * 2**20, units.size)
    """The size limit of one message or result, once it is encoded."""
    result_expires: float = _setting(units.DAY, units.positive_seconds)
    """How long a job's final state and result are kept."""
    dead_letter_expires: float = _setting(30 * units.DAY, units.positive_seconds)
    """How long a dead letter is kept."""
    history: bool = _setting(True, readers.boolean)
    """Whether the store lists jobs and keeps their arguments, for `app.jobs` and the monitors."""
    history_successes: int = _setting(10_000, functools.partial(units.count, least=0))
    """Redis lists this many of the jobs that succeeded last, and at times up to twice as many.
    Other stores list every success until its result expires.
    """
    journal_max_steps: int = _setting(10_000, units.count)
    """How many steps, runs, sleeps and waits one durable job may have, and how many signals."""
    journal_max_bytes: int = _setting(64 * 2**20, units.size)
    """The size limit of one job's journal, with its steps' results and its signals."""
    stream_max_bytes: int = _setting(64 * 2**20, units.size)
    """The size limit of all that one job emits."""
    tracing: bool = _setting(False, readers.boolean)
    """Make an OpenTelemetry span for each enqueue and each run."""

    broker_connection_timeout: float = _setting(5.0, units.positive_seconds)
    """How long the broker or the store may take to accept a connection, or to answer a request."""
    broker_connection_retry: bool = _setting(True, readers.boolean)
    """Whether a running worker that loses its broker keeps trying to reconnect. If false, the
    worker stops.
    """
    broker_connection_retry_on_startup: bool = _setting(False, readers.boolean)
    """Whether a starting worker waits for a broker that it cannot reach. If false, the worker exits
    with an error.
    """
    broker_allow_eviction: bool = _setting(False, readers.boolean)
    """Let a worker start on a Redis server whose eviction policy can delete tasks and results."""
    redis_min_replicas: int | None = _setting(None, functools.partial(units.count, least=0))
    """How many Redis replicas must have a task before `enqueue` returns. By default, all the
    replicas that are live.
    """
    redis_address_remap: str | None = _setting(None, readers.reference)
    """A function that takes the `(host, port)` which a Redis cluster or sentinel announces, and
    returns the address to connect to.
    """
    control_queue_durable: bool = _setting(False, readers.boolean)
    """On RabbitMQ, keep a process's broadcasts for a minute while it reconnects. It cannot be set
    together with `control_queue_exclusive`.
    """
    control_queue_exclusive: bool = _setting(False, readers.boolean)
    """On RabbitMQ, delete a process's broadcast queue when its connection closes. That is also what
    happens if neither this nor `control_queue_durable` is set.
    """

    task_queues: tuple[Queue, ...] = _setting((), routes.read_queues)
    """The app's queues, besides the default queue and those that tasks and routes name. Each is a
    name or a `Queue(name, priorities=3)`.
    """
    task_routes: dict[str, Route] | None = _setting(None, routes.read_routes)
    """Which tasks go to which queue. It maps globs of task names to a queue's name, or to a dict of
    `queue` and `priority`.
    """
    task_create_missing_queues: bool = _setting(True, readers.boolean)
    """Whether a queue that the app does not declare may be sent to or consumed."""
    task_acks_late: bool = _setting(True, readers.boolean)
    """Whether a task runs again if its worker is lost while it runs. A task's own `acks_late`
    overrides this.
    """
    task_default_queue: str = _setting("default", names.name)
    """The queue for a task that neither the call, the task nor a route sends elsewhere."""
    task_ignore_result: bool = _setting(False, readers.boolean)
    """Keep no state or result for jobs. A task's own `ignore_result` overrides this."""
    task_soft_time_limit: float | None = _setting(None, units.positive_seconds)
    """How long a task may run before `SoftTimeLimitExceeded` is raised in it. A task's own
    `soft_time_limit` overrides this.
    """
    task_time_limit: float | None = _setting(None, units.positive_seconds)
    """How long a task may run before it is stopped. A task's own `time_limit` overrides this."""
    task_max_crashes: int = _setting(3, units.count)
    """How many times a job may crash a process in which it runs alone, before it becomes a dead
    letter.
    """
    task_unknown_grace: float = _setting(300.0, units.seconds)
    """How long a job is offered again, for a newer worker to take, when a worker does not know its
    task or its arguments. After that it becomes a dead letter.
    """
    task_send_sent_event: bool = _setting(False, readers.boolean)
    """Whether a process that enqueues a task also sends the event `task-sent`."""

    worker_concurrency: int | None = _setting(None, units.count)
    """The number of pool processes. By default, the number of CPUs available. If you set it, it is
    also the default of `worker_coroutines`.
    """
    worker_coroutines: int | None = _setting(None, units.count)
    """How many coroutine and thread tasks a worker runs at once. By default, `worker_concurrency`
    if that is set, and otherwise 100.
    """
    worker_max_waiting: int = _setting(10_000, units.count)
    """How many coroutine tasks in a worker may wait for other jobs at once without holding a slot.
    """
    worker_loop: str = _setting("uvloop", readers.one_of("uvloop", "asyncio"))
    """The event loop of `aqworker run`: `uvloop`, or `asyncio` for libraries that need asyncio's
    own loop, such as nest_asyncio.
    """
    worker_prefetch_multiplier: int | None = _setting(None, units.count)
    """How many tasks a worker holds for each slot, including the task that runs in it. By default
    it holds 2, and more while it works through a backlog of short tasks, except on RabbitMQ.
    """
    worker_prefetch_bytes: int = _setting(48 * 2**20, units.size)
    """How many bytes of messages and unwritten results a worker may hold for each kind of slot."""
    worker_lease: float = _setting(8.0, units.positive_seconds)
    """How long a worker's host may be silent before other workers take over its tasks."""
    worker_shutdown_timeout: float | None = _setting(None, units.seconds)
    """How long a warm shutdown waits for running tasks before it cancels and requeues them. By
    default it waits until they end.
    """
    worker_successful_max: int = _setting(10_000, units.count)
    """How many successful jobs with no stored result a worker remembers, so that it does not run a
    redelivered one again.
    """
    worker_pool: str = _setting("processes", readers.reference)
    """Where plain functions run: `processes`, `threads`, `solo`, the name of an entry point, or
    `module:Class`.
    """
    worker_pool_restarts: bool = _setting(False, readers.boolean)
    """Whether a worker obeys the control command `pool_restart`."""
    worker_reloader: str | None = _setting(None, readers.reference)
    """The function with which `pool_restart` reloads a module. By default, `importlib.reload`."""
    worker_autoscale: tuple[int, int] | None = _setting(None, readers.autoscale)
    """The largest and smallest number of pool processes, such as `10,3`. With it, the pool grows
    and shrinks with the work.
    """
    worker_autoscale_keepalive: float = _setting(30.0, units.seconds)
    """How long an autoscaled pool must have been larger than needed before it shrinks."""
    worker_autoscaler: str | None = _setting(None, readers.reference)
    """A subclass of `Autoscaler` that chooses the pool's size by a rule of your own."""
    worker_max_tasks_per_child: int | None = _setting(None, units.count)
    """Replace a pool process after it has run this many tasks."""
    worker_max_memory_per_child: int | None = _setting(None, units.kibibytes)
    """Replace a pool process if it has more resident memory than this after a task. Give a unit, as
    in `500MB`, because a bare number means KiB.
    """
    worker_disable_rate_limits: bool = _setting(False, readers.boolean)
    """Ignore every task's `rate_limit`."""
    worker_revoke_expires: float = _setting(10_800.0, units.positive_seconds)
    """How long a revocation is kept. It is kept for longer if the store shows that its job is still
    waiting.
    """
    worker_revoke_max: int = _setting(50_000, units.count)
    """How many revocations a worker keeps in memory."""
    worker_state_db: str | None = _setting(None, readers.text_or_path)
    """A file in which a worker keeps its revocations across restarts."""
    worker_cancel_long_running_tasks_on_connection_loss: bool = _setting(False, readers.boolean)
    """Cancel running tasks when the connection is lost and the broker has taken their messages
    back.
    """
    worker_enable_prefetch_count_reduction: bool = _setting(True, readers.boolean)
    """Whether tasks that are still running after a reconnection count against the prefetch."""
    worker_log_format: str = _setting("text", readers.one_of("text", "json"))
    """The format of the worker's log: `text` or `json`."""
    worker_autoreload_polling: bool = _setting(False, readers.boolean)
    """Make `--autoreload` poll for changes, for file systems that send no events."""
    worker_cancel_timeout: float = _setting(5.0, units.positive_seconds)
    """How long a cancelled coroutine may take to end before the worker abandons it."""
    worker_send_task_events: bool = _setting(False, readers.boolean)
    """Send task events even while no monitor is watching."""
    worker_heartbeat_interval: float = _setting(2.0, units.positive_seconds)
    """The time between a worker's heartbeat events."""
    worker_http_port: int | None = _setting(None, units.port)
    """Serve /metrics, /healthz and /readyz on this port."""
    worker_http_host: str = _setting("127.0.0.1", readers.text_or_path)
    """The address on which /metrics, /healthz and /readyz are served."""
    worker_health_timeout: float = _setting(10.0, units.positive_seconds)
    """How long the event loop may be blocked before /healthz fails."""

    @classmethod
    def load(cls, given: Mapping[str, object], project: Project | None = None) -> Self:
        """Build settings from `given`, then `AQWORKER_*` variables, then the defaults."""
        settings = cls()
        vars(settings)["_project"] = project or Project()
        for name, variable in environment.settings().items():
            if name not in given:
                # A URL that a template rendered as None must not come to mean the default file.
                unset = variable.is_null and not name.endswith("_url")
                settings._set(name, None if unset else variable.text, label=str(variable))
        settings.update(**given)
        return settings

    def update(self, **values: object) -> None:
        """Set several settings, or none if one is refused. They apply to calls that begin later."""
        changed = copy.copy(self)
        for name, value in values.items():
            changed._set(name, value)
        for name in values:
            self._check_not_held(name, getattr(changed, name))
        vars(self).update({name: getattr(changed, name) for name in values})

    @contextlib.contextmanager
    def _held_by(self, holder: str) -> Iterator[None]:
        """Refuse to change the connection settings under something that could not follow."""
        _holds[key := object()] = self, holder
        try:
            yield
        finally:
            _holds.pop(key, None)

    def _is_held_by(self, holder: str) -> bool:
        return any(held is self and by == holder for held, by in list(_holds.values()))

    @property
    def broker(self) -> Url:
        """The broker's URL: `broker_url`, or else that of the default SQLite file."""
        url = parse_url(self.broker_url) if self.broker_url else self._project.url
        return _with_credentials(url, "broker_credentials", self.broker_credentials)

    @functools.cached_property
    def _project(self) -> Project:
        return Project()

    @property
    def store(self) -> Url | None:
        """The store's URL: `store_url`, or else the broker's. On RabbitMQ alone it is None."""
        broker = self.broker
        url = parse_url(self.store_url) if self.store_url else broker
        if not url.can_store:
            if self.store_credentials:
                raise no_store("store_credentials")
            return None
        inherited = broker.credentials if url.shares_login_with(broker) else None
        return _with_credentials(url, "store_credentials", self.store_credentials or inherited)

    @property
    def outbox(self) -> Url | None:
        """The outbox's URL: `outbox_url`, or else the broker's, if that is PostgreSQL."""
        broker = self.broker
        url = parse_url(self.outbox_url) if self.outbox_url else broker
        if not url.has_outbox:
            return None
        inherited = broker.credentials if url.shares_login_with(broker) else None
        return _with_credentials(url, "outbox_credentials", self.outbox_credentials or inherited)

    def priorities(self, queue: str) -> int:
        """Return how many priorities a queue has in `task_queues`, which by default is 1."""
        return next((each.priorities for each in self.task_queues if each.name == queue), 1)

    def _priority_range(self, queue: str) -> range:
        """Return every priority for which a queue has lanes."""
        spread = max((of(self, queue) for of in self._spreads), default=0)
        return range(-spread, max(self.priorities(queue), spread + 1))

    @functools.cached_property
    def _spreads(self) -> "list[Callable[[Settings, str], int]]":
        """Each says how many priorities on either side of 0 an integration needs in a queue."""
        return []

    def masked(self) -> dict[str, Any]:
        """Return every setting, with passwords hidden."""
        return {
            name: str(parse_url(value) if name.endswith("_url") else value)
            if value and name.endswith(("_url", "_credentials"))
            else value
            for name, value in asdict(self).items()
        }

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{key}={value!r}' for key, value in self.masked().items())})"

    if not TYPE_CHECKING:  # a visible __setattr__ would make checkers accept any name

        def __setattr__(self, name, value):
            if name in vars(self):
                self.update(**{name: value})
            else:
                self._set(name, value)

    def _check_not_held(self, name: str, value: object) -> None:
        for held, holder in list(_holds.values()):
            if held is self and name in CONNECTION_SETTINGS and value != getattr(self, name):
                raise ImproperlyConfigured(
                    f"{name} cannot be changed while {holder} of this app is running. "
                    "Set it before that starts, or use another App"
                )

    def _set(self, name: str, value: object, label: str = "") -> None:
        known = {spec.name: spec for spec in fields(self)}
        if name not in known:
            hint = names.suggestion(_OTHER_NAMES.get(name, name.lower()), known)
            raise ImproperlyConfigured(f"{label or repr(name)} is not a setting.{hint}")
        if isinstance(value, str):  # it may have come from a variable of the application's own
            value = text.unquoted(value)
        if not (value is None and known[name].default is None):
            value = read(label or name, known[name].metadata["reader"], value, ImproperlyConfigured)
        if value and name in _RIVALS and vars(self).get(_RIVALS[name]):
            raise ImproperlyConfigured(f"{name} and {_RIVALS[name]} cannot both be set")
        vars(self)[name] = value


CONNECTION_SETTINGS = (
    *(each.name for each in fields(Settings) if not re.match("task_|worker_|imports", each.name)),
    "worker_lease",
    "worker_revoke_expires",
)
"""The settings that a sender reads when it connects. It reads the others at each call."""

_holds: dict[object, tuple[Settings, str]] = {}
os.register_at_fork(after_in_child=_holds.clear)
