"""Making a Django task a task of the app, under its module path."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django import tasks
from django.tasks.exceptions import InvalidTask

from aqworker.app import App
from aqworker.config import origins
from aqworker.errors import ImproperlyConfigured
from aqworker.integrations.django.backend import results
from aqworker.integrations.django.backend.options import BackendOptions, DjangoTask, keywords_of
from aqworker.integrations.django.backend.running import DjangoTaskRunner
from aqworker.task_options import TaskSpec
from aqworker.tasks import Declaration, Task


@dataclass(frozen=True, slots=True)
class Declared:
    """One task, as Django and aqworker each know it."""

    django: DjangoTask
    native: Task[..., Any]


_declared: dict[str, Declared] = {}
_superseded: weakref.WeakSet[Callable[..., object]] = weakref.WeakSet()
"""The functions from before a reload. Their tasks can still be enqueued, and declare nothing."""
_lock = threading.RLock()


def name_of(task: DjangoTask) -> str:
    return f"{origins.importable_name(task.func.__module__)}.{task.func.__qualname__}"


def names() -> list[str]:
    return list(_declared)


def find(app: App, name: str) -> Declared | None:
    """Return the Django task that has this name or alias."""
    native = app._find_task(name)
    return _declared.get(native.name) if native else None


def declare(app: App, task: DjangoTask, alias: str, options: BackendOptions) -> Declared:
    """Add a task to the app, unless it is there. `alias` and `options` are its backend's."""
    with _lock:  # two threads may be the first to use a task that was made for another backend
        return known(task) or _add(app, task, alias, options)


def known(task: DjangoTask) -> Declared | None:
    """Every `Task` asks this as it is made, and so does each copy that `using` makes."""
    declared = _declared.get(name_of(task))
    return declared if declared and _is_copy(task, declared.django) else None


def _add(app: App, task: DjangoTask, alias: str, options: BackendOptions) -> Declared:
    name = name_of(task)
    if not task.func.__name__.isidentifier():
        raise InvalidTask(f"{name} has no name by which a worker could find it. Write it with def")
    if name in _declared and _declared[name].django.func is task.func:
        raise InvalidTask(f"{name} is declared twice with different options. Write two functions")
    has_own_queue = task.backend == alias and task.queue_name != tasks.DEFAULT_TASK_QUEUE_NAME
    given = {"name": name, "queue": task.queue_name if has_own_queue else None}
    runner = DjangoTaskRunner(results.with_changes(task, backend=alias))
    function = runner.as_function()
    try:
        spec = TaskSpec.of(function, options.of_task(name, task) | given)
        declaration = Declaration(function, spec, origins.Origin.here(), None, runner.on_cut_short)
        native = app._add_task(declaration)
    except ImproperlyConfigured as error:
        raise InvalidTask(str(error)) from None
    if name in _declared:
        _superseded.add(_declared[name].django.func)
    _declared[name] = Declared(runner.task, native)
    return _declared[name]


def _is_copy(task: DjangoTask, of: DjangoTask) -> bool:
    if task.func is not of.func:
        return task.func in _superseded
    return (task.takes_context, keywords_of(task)) == (of.takes_context, keywords_of(of))


def original(task: DjangoTask) -> DjangoTask:
    """Return the task that `using` has copied, if its module has it."""
    try:
        module = sys.modules[task.func.__module__]
        found = functools.reduce(getattr, task.func.__qualname__.split("."), module)
    except (KeyError, AttributeError):
        return task
    return found if isinstance(found, tasks.Task) and found.func is task.func else task
