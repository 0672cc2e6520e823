"""Calling the tasks that were linked to another's failure. All of this blocks."""

import asyncio
import copy
import functools
import inspect
import logging
from typing import Any

from kombu.exceptions import OperationalError

from aqworker.errors import TaskFailed
from aqworker.integrations.celery.outages import describe_error
from aqworker.integrations.celery.results.blocking_retry import BlockingRetry
from aqworker.integrations.celery.results.reports import lineage_from
from aqworker.tasks import Task
from aqworker.worker.run.loaded_tasks import LoadedTasks

logger = logging.getLogger("aqworker")

_SHOWN = ("id", "task", "args", "kwargs", "retries", "root_id", "parent_id", "group")


class Errbacks:
    """Celery sends most errbacks as tasks, with the failed id.

    An errback that takes `(request, exc, traceback)` is called in the worker where the task failed.
    If that errback is an aqworker task, it is enqueued here, with a dict and a `TaskFailed`.
    """

    def __init__(self, tasks: LoadedTasks, retry: BlockingRetry) -> None:
        self._tasks, self._retry = tasks, retry
        self._loop = asyncio.get_running_loop()

    def call(self, backend: Any, request: Any, error: Exception, traceback: str | None) -> None:
        """This never raises, so one errback's fault does not keep the others from running."""
        for each in request.errbacks or ():
            try:
                self._call(backend, backend.app.signature(each), request, error, traceback)
            except Exception as fault:
                template = "an errback of %s[%s] has failed: %s"
                logger.error(template, request.task, request.id, describe_error(fault))

    def _call(
        self, backend: Any, errback: Any, request: Any, error: Exception, traceback: str | None
    ) -> None:
        ours = self._tasks.get(self._tasks.aliases.get(errback.task, errback.task))
        if ours is None:
            alone = copy.copy(request)
            alone.errbacks, alone.delivery_info = [errback], request.delivery_info or {}
            as_raised = backend.exception_to_python(backend.prepare_exception(error))
            call = functools.partial(type(backend)._call_task_errbacks, backend)
            # Only a failure to publish is retried. The errback may raise ConnectionError itself.
            self._retry.until_available(
                lambda: call(alone, as_raised, traceback), on=OperationalError
            )
        elif _takes_the_error(ours.declared, errback):
            failed = TaskFailed(request.id, type(error).__name__, str(error), traceback or "")
            shown = {name: getattr(request, name, None) for name in _SHOWN}
            args = [shown, failed, traceback, *errback.args]
            self._retry.until_available(lambda: self._enqueue(errback.task, args, errback.kwargs))
        else:
            lineage = lineage_from(request)
            self._retry.until_available(lambda: errback.apply_async((request.id,), **lineage))

    def _enqueue(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        sending = self._tasks.app.send(name, args, kwargs)
        asyncio.run_coroutine_threadsafe(sending, self._loop).result()


def _takes_the_error(task: Task[..., Any], errback: Any) -> bool:
    if errback.immutable:
        return False
    try:
        inspect.Signature(task.codec.parameters()).bind(1, 2, 3, *errback.args, **errback.kwargs)
    except TypeError:
        return False
    return True
