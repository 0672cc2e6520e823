"""A backend's entry in TASKS, and the keywords that `@task` takes from Django 6.1 on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, Literal, Self

from django import tasks
from django.db import connections

from aqworker.client.options import readers_of
from aqworker.config import names, readers, units
from aqworker.errors import ImproperlyConfigured, read
from aqworker.flow_control.limit import Limit
from aqworker.integrations.django.backend import priorities
from aqworker.retry import Retry
from aqworker.task_options import TaskSpec

if TYPE_CHECKING:  # only the stubs are generic
    DjangoTask = tasks.Task[Any, Any]
    TaskResult = tasks.TaskResult[Any, Any]
else:
    DjangoTask, TaskResult = tasks.Task, tasks.TaskResult


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskWithOptions(DjangoTask):
    """What `@task` makes. The further fields are those of `@app.task`."""

    aliases: Iterable[str] | None = field(default=None, hash=False)
    retry: Retry | None = None
    soft_time_limit: units.Duration | None = None
    time_limit: units.Duration | None = None
    executor: Literal["thread", "process"] | None = None
    ignore_result: bool | None = None
    rate_limit: str | float | None = None
    limit: Limit | None = None
    acks_late: bool | None = None
    hide_arguments: bool | None = None


_DJANGO_FIELDS = {each.name for each in fields(tasks.Task)}
_TASK_OPTIONS = [each.name for each in fields(TaskWithOptions) if each.name not in _DJANGO_FIELDS]
_SHARED_OPTIONS = [name for name in _TASK_OPTIONS if name != "aliases"]
_READERS: dict[str, Callable[[object], Any]] = readers_of(TaskSpec) | {
    "priority_levels": priorities.read_levels,
    "wait_for_commit": lambda value: _databases(value),
    "tasks": lambda value: value,
}


@dataclass(frozen=True)
class BackendOptions:
    """A backend's QUEUES and OPTIONS, checked."""

    queues: Sequence[str]
    for_all: Mapping[str, object]
    by_pattern: Mapping[str, Mapping[str, object]]
    priority_levels: int = priorities.MOST_LEVELS
    wait_for_commit: Sequence[str] = field(default_factory=lambda: list(connections))
    """The aliases of the databases whose transactions a task waits for."""

    @classmethod
    def read(cls, alias: str, params: Mapping[str, object]) -> Self:
        label = f"TASKS[{alias!r}]['QUEUES']"
        queues = read(label, _queues, params.get("QUEUES", ()), ImproperlyConfigured)
        label, own = f"TASKS[{alias!r}]['OPTIONS']", ["priority_levels", "wait_for_commit"]
        given = _entries(label, params.get("OPTIONS", {}), [*_SHARED_OPTIONS, *own, "tasks"])
        label += "['tasks']"
        by_pattern = {
            str(pattern).strip(): _entries(f"{label}[{pattern!r}]", options, _TASK_OPTIONS)
            for pattern, options in _as_dict(label, given.pop("tasks", {})).items()
        }
        terms = {name: given.pop(name) for name in own if name in given}
        return cls(queues, given, by_pattern, **terms)

    def of_task(self, name: str, task: DjangoTask) -> dict[str, object]:
        """The decorator beats the first pattern that matches, and that beats the other OPTIONS."""
        matching = (each for glob, each in self.by_pattern.items() if fnmatchcase(name, glob))
        shared, own = {**self.for_all, **next(matching, {})}, keywords_of(task)
        # A shared option is skipped where it cannot apply, as the app's settings are.
        if iscoroutinefunction(task.func):
            shared.pop("executor", None)
        if (shared | own).get("executor") == "thread":
            shared = {key: value for key, value in shared.items() if "time_limit" not in key}
        return shared | own


def keywords_of(task: DjangoTask) -> dict[str, object]:
    """Return what a task's decorator says about how aqworker is to run it."""
    given = {
        name: getattr(task, name) for name in _TASK_OPTIONS if isinstance(task, TaskWithOptions)
    }
    return {name: value for name, value in given.items() if value is not None}


def _entries(label: str, given: object, known: list[str]) -> dict[str, Any]:
    entries = {}
    for typed, value in _as_dict(label, given).items():
        if (key := str(typed).strip().lower()) not in known:
            hint = names.suggestion(key, known) or f" Use {', '.join(known)}"
            raise ImproperlyConfigured(f"{label} has {typed!r}, which is not an option.{hint}")
        if value is not None:
            entries[key] = read(f"{label}[{typed!r}]", _READERS[key], value, ImproperlyConfigured)
    return entries


def _as_dict(label: str, value: object) -> Mapping[object, object]:
    if not isinstance(value, Mapping):
        raise ImproperlyConfigured(f"{label} must be a dict, not {type(value).__name__}")
    return value


def _databases(value: object) -> list[str]:
    if not isinstance(value, list | tuple | set | frozenset):
        return list(connections) if readers.boolean(value) else []
    for alias in value:
        if alias not in list(connections):
            raise ValueError(f"has {alias!r}, which is not one of DATABASES")
    return [alias for alias in connections if alias in value]


def _queues(value: object) -> list[str]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise ValueError(f"must be a list of names, not {value!r}")
    return sorted(map(names.name, value))
