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
    """An app's settings. Durations are in seconds; text such as `"5 min"` is understood too."""

    broker_url: str | None = _setting(None, readers.broker_url)
    """Where tasks wait. Without one, an SQLite file at the root of the project."""
    store_url: str | None = _setting(None, readers.store_url)
    """Where states and results are kept. Without one, the broker's server, if it can."""
    broker_credentials: Any = _setting(None, Credentials.read)
    """A function or redis-py `CredentialProvider` that is asked for the login at each connect."""
    store_credentials: Any = _setting(None, Credentials.read)
    """The same for the store. Without it, the broker's, if both URLs name one server and user."""
    namespace: str = _setting("aq", readers.namespace)
    """The prefix that keeps deployments on one server apart."""
    imports: tuple[str, ...] = _setting((), readers.name_list)
    """Modules that a worker imports for the tasks that they declare."""
    max_message_size: int = _setting(8 * 2**20, units.size)
    """The most bytes in one message or result."""
    result_expires: float = _setting(units.DAY, units.positive_seconds)
    """How long a job's final state and result are kept."""
    dead_letter_expires: float = _setting(30 * units.DAY, units.positive_seconds)
    """How long a dead letter is kept."""
    tracing: bool = _setting(False, readers.boolean)
    """Make OpenTelemetry spans for enqueueing and running."""

    broker_connection_timeout: float = _setting(5.0, units.positive_seconds)
    """How long the broker or store may take to connect, or to answer."""
    broker_connection_retry: bool = _setting(True, readers.boolean)
    """Whether a running worker waits out an outage. Otherwise it stops."""
    broker_connection_retry_on_startup: bool = _setting(False, readers.boolean)
    """Whether a starting worker waits for a broker that it cannot reach."""
    broker_allow_eviction: bool = _setting(False, readers.boolean)
    """Let a worker start on a Redis whose eviction policy can delete tasks and results."""
    redis_min_replicas: int | None = _setting(None, functools.partial(units.count, least=0))
    """How many replicas must have a task before `enqueue` returns. Unset, the live ones."""
    redis_address_remap: str | None = _setting(None, readers.reference)
    """A function from the `(host, port)` that a cluster or sentinel names to the one to use."""
    control_queue_durable: bool = _setting(False, readers.boolean)
    """On RabbitMQ, keep broadcasts for a minute for a process that is reconnecting."""
    control_queue_exclusive: bool = _setting(False, readers.boolean)
    """On RabbitMQ, delete a process's broadcast queue when its connection closes (the default)."""

    task_queues: tuple[Queue, ...] = _setting((), routes.read_queues)
    """Further queues of the app, as names or as `Queue(name, priorities=3)`."""
    task_routes: dict[str, Route] | None = _setting(None, routes.read_routes)
    """Globs of task names, each with a queue's name or a dict of `queue` and `priority`."""
    task_create_missing_queues: bool = _setting(True, readers.boolean)
    """Whether any other queue may be sent to or consumed."""
    task_acks_late: bool = _setting(True, readers.boolean)
    """Run a task again if its worker is lost, for tasks that do not say."""
    task_default_queue: str = _setting("default", names.name)
    """The queue of tasks that name none."""
    task_ignore_result: bool = _setting(False, readers.boolean)
    """Keep no state or result, for tasks that do not say."""
    task_soft_time_limit: float | None = _setting(None, units.positive_seconds)
    """The soft time limit of tasks that have none of their own."""
    task_time_limit: float | None = _setting(None, units.positive_seconds)
    """The hard time limit of tasks that have none of their own."""
    task_max_crashes: int = _setting(3, units.count)
    """How often a task may kill the process that it has to itself before it is given up."""
    task_unknown_grace: float = _setting(300.0, units.seconds)
    """How long a task that a worker does not know is offered again before it is given up."""
    task_send_sent_event: bool = _setting(False, readers.boolean)
    """Whether a process that enqueues sends the event `task-sent`."""

    worker_concurrency: int | None = _setting(None, units.count)
    """Pool processes. Without it, the CPUs available. When set, it also caps coroutines."""
    worker_coroutines: int | None = _setting(None, units.count)
    """Coroutines and thread tasks at once. Without it, `worker_concurrency` or else 100."""
    worker_max_waiting: int = _setting(10_000, units.count)
    """Coroutine tasks that may wait for other jobs at once, each without holding a slot."""
    worker_loop: str = _setting("uvloop", readers.one_of("uvloop", "asyncio"))
    """The event loop of `aqworker run`: `uvloop`, or `asyncio` for libraries that need it."""
    worker_prefetch_multiplier: int = _setting(2, units.count)
    """Tasks that a worker holds per slot, the running one included."""
    worker_prefetch_bytes: int = _setting(48 * 2**20, units.size)
    """The most bytes of messages and unwritten results that a worker holds per kind of slot."""
    worker_lease: float = _setting(8.0, units.positive_seconds)
    """How long a worker's host may be silent before others take its tasks."""
    worker_shutdown_timeout: float | None = _setting(None, units.seconds)
    """How long a warm shutdown waits for running tasks before it requeues them."""
    worker_successful_max: int = _setting(10_000, units.count)
    """How many successes with no stored result a worker remembers, so as not to repeat one."""
    worker_pool: str = _setting("processes", readers.reference)
    """For plain functions: `processes`, `threads`, `solo`, an entry point or `module:Class`."""
    worker_pool_restarts: bool = _setting(False, readers.boolean)
    """Whether `pool_restart` is obeyed."""
    worker_reloader: str | None = _setting(None, readers.reference)
    """The function with which `pool_restart` reloads a module. Without it, `importlib.reload`."""
    worker_autoscale: tuple[int, int] | None = _setting(None, readers.autoscale)
    """The most and the fewest pool processes, if their number is to follow the work."""
    worker_autoscale_keepalive: float = _setting(30.0, units.seconds)
    """How long an autoscaled pool is too large before it shrinks."""
    worker_autoscaler: str | None = _setting(None, readers.reference)
    """A subclass of `Autoscaler`, with a rule of its own."""
    worker_max_tasks_per_child: int | None = _setting(None, units.count)
    """Replace a pool process after this many tasks."""
    worker_max_memory_per_child: int | None = _setting(None, units.kibibytes)
    """Replace a pool process that has more resident memory after a task. In KiB, or with a unit."""
    worker_disable_rate_limits: bool = _setting(False, readers.boolean)
    """Apply no rate limits."""
    worker_revoke_expires: float = _setting(10_800.0, units.positive_seconds)
    """How long a revocation is kept, unless a store shows that its job is still waiting."""
    worker_revoke_max: int = _setting(50_000, units.count)
    """How many revocations a worker keeps in memory."""
    worker_state_db: str | None = _setting(None, readers.text_or_path)
    """A file in which a worker keeps its revocations across restarts."""
    worker_cancel_long_running_tasks_on_connection_loss: bool = _setting(False, readers.boolean)
    """Cancel running tasks when the broker has taken them back."""
    worker_enable_prefetch_count_reduction: bool = _setting(True, readers.boolean)
    """Whether tasks that are still running after a reconnection count against the prefetch."""
    worker_log_format: str = _setting("text", readers.one_of("text", "json"))
    """`text` or `json`."""
    worker_autoreload_polling: bool = _setting(False, readers.boolean)
    """Have `--autoreload` poll, for file systems that send no events."""
    worker_cancel_timeout: float = _setting(5.0, units.positive_seconds)
    """How long a cancelled coroutine may take to end before it is abandoned."""
    worker_send_task_events: bool = _setting(False, readers.boolean)
    """Send task events even while no monitor is watching."""
    worker_heartbeat_interval: float = _setting(2.0, units.positive_seconds)
    """The time between a worker's heartbeat events."""
    worker_http_port: int | None = _setting(None, units.port)
    """Serve /metrics, /healthz and /readyz on this port."""
    worker_http_host: str = _setting("127.0.0.1", readers.text_or_path)
    """The address on which they are served."""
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

    @property
    def broker(self) -> Url:
        """The broker in effect."""
        url = parse_url(self.broker_url) if self.broker_url else self._project.url
        return _with_credentials(url, "broker_credentials", self.broker_credentials)

    @functools.cached_property
    def _project(self) -> Project:
        return Project()

    @property
    def store(self) -> Url | None:
        """The store in effect, if there is one."""
        broker = self.broker
        url = parse_url(self.store_url) if self.store_url else broker
        if not url.can_store:
            if self.store_credentials:
                raise no_store("store_credentials")
            return None
        inherited = broker.credentials if url.shares_login_with(broker) else None
        return _with_credentials(url, "store_credentials", self.store_credentials or inherited)

    def priorities(self, queue: str) -> int:
        """How many priorities a queue declares."""
        return next((each.priorities for each in self.task_queues if each.name == queue), 1)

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
"""Those that a sender reads when it connects. It reads the others at each call."""

_holds: dict[object, tuple[Settings, str]] = {}
os.register_at_fork(after_in_child=_holds.clear)
