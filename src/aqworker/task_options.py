"""The options of `@app.task()`, and checking them against the function."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypedDict

from aqworker.client import lanes
from aqworker.client.options import readers_of
from aqworker.config import callables, names, units
from aqworker.errors import ImproperlyConfigured, read
from aqworker.flow_control.limit import Limit
from aqworker.formats.codec import item_signature, resolved_signature, signature_of
from aqworker.retry import Retry

Executor = Literal["loop", "thread", "process"]

_FOR_CELERY = {
    "bind": " Call current_job() in the task instead",
    "max_retries": " Use retry=Retry(attempts=...)",
    "autoretry_for": " Use retry=Retry(on=...)",
    "retry_backoff": " Use retry=Retry(backoff=...)",
    "default_retry_delay": " Use retry=Retry(backoff=...)",
    "base": " Use middleware instead",
    "flush_every": " Use @app.batch_task(size=..., wait=...)",
    "flush_interval": " Use @app.batch_task(size=..., wait=...)",
}
MAX_BATCH = 10_000
MAX_BATCH_WAIT = 600
"""Gathered calls are unacknowledged, and RabbitMQ takes those back after half an hour."""


class TaskOptions(TypedDict, total=False):
    """The keywords of `@app.task()`."""

    name: str | None
    """The task's name in messages. By default `module.function`."""
    aliases: Iterable[str] | None
    """Earlier names of the task. A worker also runs the jobs that were sent under those."""
    supplied: Iterable[str] | None
    """Parameters that a decorator fills in, so that senders leave them out."""
    queue: str | None
    """The queue that it is sent to. By default that of its route, or `task_default_queue`."""
    retry: Retry | None
    """Which exceptions are retried, and how often. By default none is."""
    soft_time_limit: units.Duration | None
    """When to raise SoftTimeLimitExceeded inside the task."""
    time_limit: units.Duration | None
    """When to cancel the coroutine or kill the process."""
    executor: Literal["thread", "process"] | None
    """Where a plain function runs. By default in the process pool."""
    ignore_result: bool | None
    """Whether to store no state or result for its jobs."""
    rate_limit: str | float | None
    """How often each worker may start it, such as `"200/m"`."""
    limit: Limit | None
    """How many may run at once, and how often one may start, across all workers."""
    acks_late: bool | None
    """With False, a job runs at most once. If its worker is lost, it becomes a dead letter."""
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


def _batch_size(value: object) -> int:
    if (size := units.count(value)) > MAX_BATCH:
        raise ValueError(f"must be at most {MAX_BATCH:,}, not {value!r}")
    return size


def _batch_wait(value: object) -> float:
    if (wait := units.seconds(value)) > MAX_BATCH_WAIT:
        raise ValueError(f"must be at most {MAX_BATCH_WAIT // 60} minutes, not {value!r}")
    return wait


_flag = _instance_of(bool, "True or False")


@dataclass(frozen=True, slots=True)
class BatchTerms:
    """When a batch runs: once it has `size` items, or its first has waited for `wait` seconds."""

    size: int
    wait: float


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskSpec:
    """A task's checked declaration."""

    name: Annotated[str, names.name]
    executor: Annotated[Executor, _executor]
    aliases: Annotated[tuple[str, ...], names.one_or_more] = ()
    supplied: Annotated[tuple[str, ...], names.one_or_more] = ()
    queue: Annotated[str | None, names.name] = None
    retry: Annotated[Retry | None, _instance_of(Retry, "a policy such as Retry(attempts=3)")] = None
    soft_time_limit: Annotated[float | None, units.positive_seconds] = None
    time_limit: Annotated[float | None, units.positive_seconds] = None
    ignore_result: Annotated[bool | None, _flag] = None
    rate_limit: Annotated[str | None, rate_text] = None
    limit: Annotated[Limit | None, _instance_of(Limit, "a Limit(concurrency=..., rate=...)")] = None
    acks_late: Annotated[bool | None, _flag] = None
    hide_arguments: Annotated[bool, _flag] = False
    batch: Annotated[BatchTerms | None, _instance_of(BatchTerms, "set by @app.batch_task")] = None
    track: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        track = lanes.POOL if self.executor == "process" else lanes.INLINE
        object.__setattr__(self, "track", track)

    @classmethod
    def of(
        cls,
        function: Callable[..., object],
        given: Mapping[str, object],
        size_and_wait: tuple[object, object] | None = None,
    ) -> "TaskSpec":
        if isinstance(function, type):
            raise ImproperlyConfigured(
                f"@app.task takes a function, not the class {function.__name__}. "
                "Give it an instance's method, or a callable instance with name="
            )
        if not callable(function):
            raise ImproperlyConfigured(
                f"@app.task takes a function, not {function!r}. Options go by keyword"
            )
        own_name = callables.default_name(function)
        label = own_name or callables.describe(function)
        values: dict[str, Any] = {"executor": "loop" if callables.is_async(function) else "process"}
        readers = readers_of(cls)
        for option, value in given.items():
            if option not in readers:
                hint = _FOR_CELERY.get(option) or names.suggestion(option, readers)
                raise ImproperlyConfigured(f"{label}: {option!r} is not a task option.{hint}")
            if value is not None:
                reader = readers[option]
                values[option] = read(f"{label}: {option}", reader, value, ImproperlyConfigured)
        if size_and_wait is not None:
            values["batch"] = BatchTerms(
                read(f"{label}: size", _batch_size, size_and_wait[0], ImproperlyConfigured),
                read(f"{label}: wait", _batch_wait, size_and_wait[1], ImproperlyConfigured),
            )
        if not values.setdefault("name", own_name):
            raise ImproperlyConfigured(f"{label} has no name of its own. Give it name=")
        spec = cls(**values)
        if problem := spec._problem(function):
            raise ImproperlyConfigured(f"{label}: {problem}")
        return spec

    def _problem(self, function: Callable[..., object]) -> str | None:
        if callables.is_generator(function) or callables.is_async_generator(function):
            return "a generator cannot be a task. Return a list instead"
        if callables.is_async(function) != (self.executor == "loop"):
            return "a coroutine runs on the worker's loop. Remove executor=, or make it a plain def"
        if _is_unbound_method(function):
            return "a job has no `self`. Declare an instance's method, as in app.task(mailer.send)"
        if self.name in self.aliases:
            return f"{self.name!r} is its name, so it cannot also be one of its aliases"
        if self.supplied:
            parameters = signature_of(function).parameters
            takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
            for name in () if takes_any else set(self.supplied).difference(parameters):
                hint = names.suggestion(name, parameters)
                return f"supplied names {name!r}, which is not one of its parameters.{hint}"
        if self.executor == "thread" and (self.time_limit or self.soft_time_limit):
            return "a thread cannot be stopped, so it cannot have a time limit. Remove executor="
        if self.time_limit and self.soft_time_limit and self.soft_time_limit >= self.time_limit:
            return "soft_time_limit must be shorter than time_limit"
        return self._problem_as_batch(function) if self.batch else None

    def _problem_as_batch(self, function: Callable[..., object]) -> str | None:
        if self.limit:
            return (
                "a batch task cannot have a Limit, since each item would need a permit of its own. "
                "rate_limit= bounds how often a worker starts a batch"
            )
        if self.acks_late is False:
            return "a batch task cannot have acks_late=False, since a failed batch runs again"
        try:
            item_signature(resolved_signature(function, 0, self.supplied))
        except ValueError as problem:
            return str(problem)
        return None


def _is_unbound_method(function: Callable[..., object]) -> bool:
    """With an annotation, `self` is an argument like any other, and can be sent."""
    if not (inspect.isfunction(function) and "." in function.__qualname__):
        return False
    first = next(iter(signature_of(function).parameters.values()), None)
    return first is not None and first.name in ("self", "cls") and first.annotation is first.empty
