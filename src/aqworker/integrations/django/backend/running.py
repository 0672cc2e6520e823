"""What a worker calls for a Django task: its function, between the signals."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from inspect import iscoroutinefunction
from typing import Any

from django.db import connections
from django.tasks import TaskContext, task_backends
from django.tasks.signals import task_finished, task_started
from msgspec.structs import replace

from aqworker.context import current_job
from aqworker.formats import masking
from aqworker.formats.error_copies import copy_error
from aqworker.formats.records import JobState, Record, record_of
from aqworker.integrations.django.backend import results, values
from aqworker.integrations.django.backend.options import DjangoTask, TaskResult
from aqworker.integrations.django.backend.signals import TaskSignal
from aqworker.tasks import Task
from aqworker.worker.run import attempts, outcomes
from aqworker.worker.run.runs import Run
from aqworker.worker.settle.decide import reason_to_bury

logger = logging.getLogger("aqworker")


@dataclass(frozen=True, slots=True)
class DjangoTaskRunner:
    """Runs one Django task."""

    task: DjangoTask
    """As it was declared, but with a backend of aqworker's."""

    def as_function(self) -> Callable[..., object]:
        """Return a function without annotations, since Django neither checks nor converts."""
        func = self.task.func

        def run(*args: Any, **kwargs: Any) -> Any:
            attempt = _Attempt(self, args, kwargs)
            for each in attempt.beginning():
                each.send()
            try:
                return attempt.returned(func(*attempt.args, **kwargs))
            except BaseException as error:
                attempt.raised(error)
                raise
            finally:
                for each in attempt.ending():
                    each.send()

        async def run_async(*args: Any, **kwargs: Any) -> Any:
            attempt = _Attempt(self, args, kwargs)
            for each in attempt.beginning():
                await each.asend()
            try:
                return attempt.returned(await func(*attempt.args, **kwargs))
            except BaseException as error:
                attempt.raised(error)
                raise
            finally:
                for each in attempt.ending():
                    await each.asend()

        function = run_async if iscoroutinefunction(func) else run
        for name in "__module__", "__name__", "__qualname__", "__doc__":
            setattr(function, name, getattr(func, name))
        return function

    async def on_cut_short(self, record: Record) -> None:
        """Send `task_finished` from the worker, for a task that had no chance to."""

        def announce() -> None:
            result, error = results.result_of(self.task, record), results.exception_for(record)
            TaskSignal(task_finished, self.sender_of(result), result, error).send()
            for each in connections.all(initialized_only=True):
                if not each.allow_thread_sharing:  # a connection that a test has lent stays open
                    each.close()

        try:
            await asyncio.to_thread(announce)
        except Exception:
            logger.exception("%s[%s] could not send task_finished", record.task, record.id)

    def sender_of(self, result: TaskResult) -> type:
        """A worker may lack the alias by which a job was sent."""
        known = result.backend in task_backends
        return type(task_backends[result.backend if known else self.task.backend])


class _Attempt:
    def __init__(
        self, runner: DjangoTaskRunner, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._runner, self._arguments = runner, (list(args), kwargs)
        self._job = job = current_job()
        assert isinstance(job._task, Task)
        self._task = job._task
        self._worker, self._started = job._host.worker if job._host else None, time.time()
        self._running = self._result(JobState.STARTED)
        self._sender = runner.sender_of(self._running)
        self._end: list[TaskSignal] = []
        self.args = args
        if runner.task.takes_context:
            self.args = (TaskContext(task_result=self._running), *args)

    def beginning(self) -> list[TaskSignal]:
        """A durable job that goes on after a wait has started already."""
        if self._job._message.ran:
            return []
        return [TaskSignal(task_started, self._sender, self._running)]

    def returned(self, value: object) -> object:
        """A value that cannot be stored fails the task here, before anyone hears of a success."""
        task, message = self._task, self._job._message
        value = values.plain(value, f"{task.name}: the return value")
        if message.tracked:
            task.codec.encode_result(value, task._settings().max_message_size, message.hidden)
        result = self._result(JobState.SUCCESS)
        object.__setattr__(result, "_return_value", value)
        self._end = [TaskSignal(task_finished, self._sender, result)]
        return value

    def raised(self, error: BaseException) -> None:
        """Only the last attempt's error finishes the task."""
        running = asyncio.current_task() if self._task.spec.executor == "loop" else None
        if isinstance(error, asyncio.CancelledError) and running and running.cancelling():
            return
        message = replace(self._job._message, hidden=self._job._is_hidden)
        outcome = attempts.of_unwinding(self._task, error)
        if isinstance(outcome, outcomes.AnyFailed):
            # The worker itself announces a failure that has no traceback.
            if outcome.failure.traceback and reason_to_bury(message, self._task.spec, outcome):
                result = self._result(JobState.FAILURE, failure=outcome.failure)
                if message.hidden:  # Django logs the exception
                    error = copy_error(error, lambda t: masking.scrubbed(message, t)).rebuild()
                self._end = [TaskSignal(task_finished, self._sender, result, error)]
            outcomes.portable(outcome)

    def ending(self) -> list[TaskSignal]:
        """If the worker has stopped the run, whatever the task did next does not count."""
        host, end, self._end = self._job._host, self._end, []
        return [] if isinstance(host, Run) and host.stop else end

    def _result(self, state: JobState, **fields: Any) -> TaskResult:
        message = self._job._message
        record = record_of(message, state, worker=self._worker, started=self._started, **fields)
        return results.result_of(self._runner.task, record, self._arguments)
