"""The class that TASKS names."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any, ParamSpec, TypeVar

from asgiref.sync import sync_to_async
from django import tasks
from django.apps import apps
from django.core import checks
from django.tasks import DEFAULT_TASK_QUEUE_NAME, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils import timezone

from aqworker.client import following
from aqworker.client.history import with_arguments
from aqworker.client.options import NO_OPTIONS, CheckedOptions
from aqworker.client.prepare import pending_record
from aqworker.config import names
from aqworker.config.settings import Settings
from aqworker.errors import ImproperlyConfigured, no_store
from aqworker.formats import message
from aqworker.formats.records import Record
from aqworker.integrations.django.backend import (
    declarations,
    priorities,
    results,
    search,
    sending,
    unsent,
    values,
)
from aqworker.integrations.django.backend.declarations import Declared
from aqworker.integrations.django.backend.options import (
    BackendOptions,
    DjangoTask,
    TaskResult,
    TaskWithOptions,
)
from aqworker.integrations.django.backend.signals import TaskSignal
from aqworker.integrations.django.project import project_app
from aqworker.tasks import Sender

P = ParamSpec("P")
R = TypeVar("R")

_INSTALLED_APP = "aqworker.integrations.django"


class AqworkerBackend(BaseTaskBackend):
    """Runs the tasks of `django.tasks` on aqworker's workers.

    Django makes one for each thread and each async request, so it keeps no state of its own.
    """

    task_class = TaskWithOptions
    supports_defer = True
    supports_async_task = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self._params = params
        self._app = app = project_app()
        _add_once(app._task_searches, _declare_project_tasks)
        _add_once(app._row_sources, _leftovers)
        with contextlib.suppress(ImproperlyConfigured):  # which the system checks report
            _add_once(app.conf._spreads, _priority_spread)
            for queue in self._options.queues:
                if queue != DEFAULT_TASK_QUEUE_NAME:
                    _add_once(app._client.router.queues_of_tasks, queue)

    @property
    def supports_get_result(self) -> bool:  # type: ignore[override]
        return self._app._client.has_store

    @property
    def supports_priority(self) -> bool:  # type: ignore[override]
        with contextlib.suppress(ImproperlyConfigured):
            return self._options.priority_levels > 1
        return True

    def validate_task(self, task: DjangoTask) -> None:
        if not isinstance(task.run_after, datetime | None):
            raise InvalidTask(f"run_after must be a datetime, not {type(task.run_after).__name__}.")
        super().validate_task(task)
        # A mistake in the settings is for the system checks, and must not stop an import first.
        with contextlib.suppress(ImproperlyConfigured):
            self._declare(task)

    def enqueue(
        self, task: "tasks.Task[P, R]", args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "tasks.TaskResult[P, R]":
        job = self._prepare(task, args, kwargs)
        job.send(self._options.wait_for_commit)
        return job.result

    async def aenqueue(
        self, task: "tasks.Task[P, R]", args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "tasks.TaskResult[P, R]":
        job = self._prepare(task, args, kwargs)
        await job.send_async()
        return job.result

    def get_result(self, result_id: str) -> TaskResult:
        record = self._app._client.run_sync(lambda: self._read(result_id))
        if record is None and (held := sending.uncommitted(result_id)):
            return held
        record = record or self._read_unsent(result_id)
        if record and not self._app._find_task(record.task):
            _declare_project_tasks()
        return self._result(result_id, record)

    async def aget_result(self, result_id: str) -> TaskResult:
        record = await self._read(result_id) or await sync_to_async(self._read_unsent)(result_id)
        if record and not self._app._find_task(record.task):
            await sync_to_async(_declare_project_tasks)()
        return self._result(result_id, record)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        found: list[checks.CheckMessage] = []
        label = f"TASKS[{self.alias!r}]"
        if not apps.is_installed(_INSTALLED_APP):
            problem = f"{label} needs {_INSTALLED_APP!r} in INSTALLED_APPS"
            found.append(checks.Error(problem, id="aqworker.E101"))
        try:
            BackendOptions.read(self.alias, self._params)
        except ImproperlyConfigured as error:
            found.append(checks.Error(str(error), id="aqworker.E102"))
        with contextlib.suppress(ImproperlyConfigured):  # AQWORKER has a check of its own
            if not self.supports_get_result:
                problem = f"{label} keeps no results, because RabbitMQ cannot store them"
                hint = "For get_result() and refresh(), set AQWORKER['STORE_URL']"
                found.append(checks.Warning(problem, hint, id="aqworker.W101"))
        return found

    @functools.cached_property
    def _options(self) -> BackendOptions:
        return BackendOptions.read(self.alias, self._params)

    def _declare(self, task: DjangoTask) -> Declared:
        """A task has the same options in every process, whichever alias `using` gives it."""
        if declared := declarations.known(task):
            return declared
        task, backends = declarations.original(task), _backends()
        home = backends.get(task.backend) or next(iter(backends.values()), self)
        return declarations.declare(self._app, task, home.alias, home._options)

    def _prepare(
        self, task: DjangoTask, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> sending.Sending:
        self.validate_task(task)
        native = self._declare(task).native
        arguments = values.plain([args, kwargs], f"{native.name}: the arguments")
        call = Sender(native, self._call_options(task, native.spec.queue))._call(*arguments)
        draft = call._draft(message.new_id())
        draft.message.memo = str(results.Memo.of(task))
        result = results.result_of(task, pending_record(draft.message), arguments)
        enqueued = TaskSignal(task_enqueued, type(self), result)
        return sending.Sending(self._app._client, draft, enqueued)

    def _call_options(self, task: DjangoTask, own_queue: str | None) -> CheckedOptions:
        """Django's defaults stand for no choice, and so leave it to the app's routes."""
        queue: str | None = task.queue_name
        if queue == DEFAULT_TASK_QUEUE_NAME:
            queue = own_queue and self._app.conf.task_default_queue
        if (eta := task.run_after) and timezone.is_naive(eta):
            eta = timezone.make_aware(eta, timezone.get_default_timezone())
        level = priorities.level_of(int(task.priority), self._options.priority_levels)
        options = NO_OPTIONS.merged({"queue": queue, "eta": eta})
        return dataclasses.replace(options, priority=level or None)

    async def _read(self, result_id: object) -> Record | None:
        if not self.supports_get_result:
            raise NotImplementedError(str(no_store("reading a task's result")))
        if (id := _job_id(result_id)) is None:
            return None
        backend = self._app.backend()
        record = await following.look_up(backend, id)
        return record and await with_arguments(backend.store, record)

    def _read_unsent(self, result_id: object) -> Record | None:
        """Find a job that has committed, and is not yet in the store."""
        if (id := _job_id(result_id)) is None:
            return None
        for table in unsent.tables(self._app.conf, self._options.wait_for_commit):
            if record := table.find(id):
                return record
        return self._app._client.run_sync(lambda: self._read(id))  # it may just have been sent

    def _result(self, result_id: object, record: Record | None) -> TaskResult:
        if record is None or (declared := declarations.find(self._app, record.task)) is None:
            raise TaskResultDoesNotExist(result_id)
        return results.result_of(declared.django, record)

    def _sends_to(self, queue: str, conf: Settings) -> bool:
        if not self.queues or queue in self.queues or queue == conf.task_default_queue:
            return True
        globs = [glob for glob, route in (conf.task_routes or {}).items() if route.queue == queue]
        return any(fnmatchcase(name, glob) for glob in globs for name in declarations.names())


def _backends() -> dict[str, AqworkerBackend]:
    return {each.alias: each for each in task_backends.all() if isinstance(each, AqworkerBackend)}


def _declare_project_tasks() -> None:
    """A task that names another backend is declared too, since `using` can send it here."""
    for backend in _backends().values():
        BackendOptions.read(backend.alias, backend._params)  # a mistake must stop the worker
        for task in search.project_tasks():
            with contextlib.suppress(InvalidTask):  # `using` raises the same in the sender
                backend._declare(task)


def _leftovers() -> list[unsent.Leftovers]:
    aliases = {alias for each in _backends().values() for alias in each._options.wait_for_commit}
    return list(map(unsent.Leftovers, unsent.tables(project_app().conf, aliases)))


def _job_id(result_id: object) -> str | None:
    """Return None for what cannot be a job's id. The store's own entries begin with a zero byte."""
    try:
        id = names.name(result_id)
    except ValueError:
        return None
    return id if id.isprintable() else None


def _priority_spread(conf: Settings, queue: str) -> int:
    """Return how many priorities a queue needs on either side of 0."""
    senders = [each for each in _backends().values() if each._sends_to(queue, conf)]
    return max((each._options.priority_levels // 2 for each in senders), default=0)


def _add_once(items: list[Any], item: object) -> None:
    if item not in items:
        items.append(item)
