"""The settings of an app: one typed object, checked whenever a value is set."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self, TypeVar

from aqworker import names, units
from aqworker.errors import ImproperlyConfigured
from aqworker.urls import Url, parse_url

T = TypeVar("T")

ENV_PREFIX = "AQWORKER_"
DEFAULT_BROKER_URL = "sqlite:///.aqworker/queue.db"

# Kubernetes sets these for any service whose name starts with "aqworker".
_SERVICE_LINK = re.compile(r"(^|_)(service_host|service_port(_\w+)?|port(_\d+_\w+)?)$")
_OTHER_NAMES = {"result_backend": "store_url", "backend": "store_url"}
_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def _boolean(value: object) -> bool:
    try:
        return _BOOLEANS[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"must be true or false, not {value!r}") from None


def _name_list(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    if not isinstance(value, Iterable):
        raise ValueError(f"must be a list of names, not {value!r}")
    return tuple(dict.fromkeys(map(names.name, value)))


def _namespace(value: object) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,40}", value)):
        raise ValueError(f"must be 1 to 40 letters, digits, dashes or underscores, not {value!r}")
    return value


def _broker_url(value: object) -> str:
    url = parse_url(value)
    # A relative path is fixed now, so that a later chdir cannot split one queue in two.
    return url.masked if url.driver == "sqlite" else str(value).strip()


def _store_url(value: object) -> str:
    if not parse_url(value).can_store:
        raise ValueError("must be a Redis or SQLite URL, because RabbitMQ cannot look up by key")
    return _broker_url(value)


def _setting(default: T, read: Callable[[object], T]) -> T:
    return field(default=default, metadata={"read": read})


@dataclass(kw_only=True, repr=False)
class Settings:
    """An app's settings. Durations are in seconds; text such as `"5 min"` is understood too."""

    broker_url: str | None = _setting(None, _broker_url)
    """Where tasks wait. Without one, an SQLite file under the working directory."""
    store_url: str | None = _setting(None, _store_url)
    """Where states and results are kept. Without one, the broker's server, if it can."""
    namespace: str = _setting("aq", _namespace)
    """The prefix that keeps deployments on one server apart."""
    imports: tuple[str, ...] = _setting((), _name_list)
    """Modules that a worker imports for the tasks that they declare."""
    max_message_size: int = _setting(8 * 2**20, units.size)
    """The most bytes in one message or result."""
    result_expires: float = _setting(units.DAY, units.positive_seconds)
    """How long a job's final state and result are kept."""
    dead_letter_expires: float = _setting(30 * units.DAY, units.positive_seconds)
    """How long a dead letter is kept."""

    broker_connection_timeout: float = _setting(5.0, units.positive_seconds)
    """How long the broker or store may take to connect, or to answer."""
    broker_allow_eviction: bool = _setting(False, _boolean)
    """Let a worker start on a Redis whose eviction policy can delete queues."""

    task_default_queue: str = _setting("default", names.name)
    """The queue of tasks that name none."""
    task_ignore_result: bool = _setting(False, _boolean)
    """Keep no state or result, for tasks that do not say."""
    task_soft_time_limit: float | None = _setting(None, units.positive_seconds)
    """The soft time limit of tasks that have none of their own."""
    task_time_limit: float | None = _setting(None, units.positive_seconds)
    """The hard time limit of tasks that have none of their own."""
    task_max_crashes: int = _setting(3, units.count)
    """How often a task may kill the process that it has to itself before it is given up."""
    task_unknown_grace: float = _setting(300.0, units.seconds)
    """How long a task that a worker does not know is offered again before it is given up."""

    worker_concurrency: int | None = _setting(None, units.count)
    """Pool processes. Without it, the CPUs available. When set, it also caps coroutines."""
    worker_coroutines: int | None = _setting(None, units.count)
    """Coroutines and thread tasks at once. Without it, `worker_concurrency` or else 100."""
    worker_prefetch_multiplier: int = _setting(2, units.count)
    """Tasks that a worker holds per slot, the running one included."""
    worker_lease: float = _setting(8.0, units.positive_seconds)
    """On Redis and SQLite, how long a worker may be silent before others take its tasks."""
    worker_shutdown_timeout: float | None = _setting(None, units.seconds)
    """How long a warm shutdown waits for running tasks before it requeues them."""
    worker_successful_max: int = _setting(10_000, units.count)
    """How many recent successes a worker remembers, so as not to run a redelivery of one."""
    worker_cancel_timeout: float = _setting(5.0, units.positive_seconds)
    """How long a cancelled coroutine may take to end before it is abandoned."""

    @classmethod
    def load(cls, given: Mapping[str, object]) -> Self:
        """Build settings from `given`, then `AQWORKER_*` variables, then the defaults."""
        settings = cls()
        for variable, text in os.environ.items():
            if not variable.upper().startswith(ENV_PREFIX) or not text.strip():
                continue
            name = variable[len(ENV_PREFIX) :].lower()
            injected = "KUBERNETES_SERVICE_HOST" in os.environ and _SERVICE_LINK.search(name)
            if name not in given and name != "app" and not injected:
                settings._set(name, text.strip(), label=f"the variable {variable}")
        settings.update(**given)
        return settings

    def update(self, **values: object) -> None:
        """Set several settings. Connections that are already open keep the old ones."""
        for name, value in values.items():
            self._set(name, value)

    @property
    def broker(self) -> Url:
        """The broker in effect."""
        return parse_url(self.broker_url) if self.broker_url else self._embedded

    @functools.cached_property
    def _embedded(self) -> Url:
        return parse_url(DEFAULT_BROKER_URL)  # once, for the same reason as in _broker_url

    @property
    def store(self) -> Url | None:
        """The store in effect, if there is one."""
        if self.store_url is not None:
            return parse_url(self.store_url)
        return self.broker if self.broker.can_store else None

    def __repr__(self) -> str:
        shown: dict[str, Any] = asdict(self) | {
            name: str(parse_url(url))
            for name in ("broker_url", "store_url")
            if (url := getattr(self, name))
        }
        return f"Settings({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    if not TYPE_CHECKING:  # a visible __setattr__ would make checkers accept any name

        def __setattr__(self, name, value):
            self._set(name, value)

    def _set(self, name: str, value: object, label: str = "") -> None:
        known = {spec.name: spec for spec in fields(self)}
        if name not in known:
            hint = names.suggestion(_OTHER_NAMES.get(name, name.lower()), known)
            raise ImproperlyConfigured(f"{label or repr(name)} is not a setting.{hint}")
        if not (value is None and known[name].default is None):
            try:
                value = known[name].metadata["read"](value)
            except ValueError as error:
                raise ImproperlyConfigured(f"{label or name} {error}") from None
        vars(self)[name] = value
