"""Batch tasks: each call is a job with one item, and the function gets many items at once."""

import functools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, NoReturn, Protocol, TypeVar, overload

from aqworker.context import CurrentJob, Decoded, RunHost, TaskInfo
from aqworker.errors import BadData, InvalidArgument, JournalError
from aqworker.formats.message import VERSION, Message, new_id
from aqworker.formats.records import Progress
from aqworker.tasks import Task

T = TypeVar("T")
R = TypeVar("R")
Whole = TypeVar("Whole")


def batch_message(task: str) -> Message:
    """Return what stands for a batch in the worker. It is never sent, and has no record."""
    return Message(v=VERSION, id=f"batch-{new_id()}", task=task, tracked=False)


class CurrentBatch(CurrentJob):
    """What `current_job()` is while a batch task's function runs."""

    def __init__(
        self,
        message: Message,
        queue: str,
        report: Callable[[Progress], None],
        task: TaskInfo,
        host: RunHost | None,
        items: Sequence[Message],
    ) -> None:
        super().__init__(message, queue, report, task, host)
        self.jobs = [CurrentJob(each, queue, report, task) for each in items]
        """Every job, also those that the function does not get."""

    @functools.cached_property
    def undecodable(self) -> dict[CurrentJob, BadData]:
        """The jobs whose items do not fit the task. Each fails alone, and the others run."""
        errors = {}
        for job in self.jobs:
            try:
                job._arguments()
            except BadData as error:
                errors[job] = error
        return errors

    @functools.cached_property
    def batch(self) -> Sequence[CurrentJob]:
        return tuple(job for job in self.jobs if job not in self.undecodable)

    @property
    def is_last_attempt(self) -> bool:
        """An exception ends no job that shares its batch, since that job is run again without."""
        return len(self.jobs) == 1 and self.jobs[0].is_last_attempt

    def idempotency_key(self, name: str) -> NoReturn:
        raise JournalError(
            f"a batch of {self.task} has no idempotency key, since a repeat may have other items. "
            "Ask each job in current_job().batch for its own"
        )

    def share_out(self, results: object) -> list[tuple[CurrentJob, object]]:
        """Pair each job with its part of what the function returned, or with its own error."""
        count = len(self.batch)
        if results is None:
            results = [None] * count
        if not isinstance(results, list | tuple) or len(results) != count:
            is_list = isinstance(results, list | tuple)
            what = f"a list of {len(results)}" if is_list else f"a {type(results).__name__}"  # type: ignore[arg-type]
            raise BadData(
                InvalidArgument(
                    f"{self.task} returned {what} for a batch of {count}. "
                    "Return None, or a list with a result for each item, in their order"
                )
            )
        parts = dict(zip(self.batch, results, strict=True)) | self.undecodable
        return [(job, parts[job]) for job in self.jobs]

    def _arguments(self) -> Decoded:
        if self._decoded is None:
            if self.undecodable and not self.batch:
                raise next(iter(self.undecodable.values()))
            self._decoded = [[job.args[0] for job in self.batch]], {}
        return self._decoded


class BatchTask(Task[[T], R], Generic[T, R]):
    """A function that `@app.batch_task` has declared. `enqueue` and `call` take one item."""

    def _new_execution(self, job: CurrentJob) -> NoReturn:
        raise JournalError(
            f"{self.name} is a batch task, which cannot use step, run, sleep, wait_for or emit: "
            "those belong to one job. Enqueue an ordinary task for that part"
        )

    def _job_for_direct_call(self, queue: str, arguments: Decoded) -> CurrentJob:
        items = arguments[0][0]
        items = items if isinstance(items, Sequence) else ()  # an iterator would be used up
        messages = [Message(v=VERSION, id=new_id(), task=self.name) for _ in items]
        batch = CurrentBatch(batch_message(self.name), queue, lambda _: None, self, None, messages)
        for job, item in zip(batch.jobs, items, strict=True):
            job._decoded = [item], {}
        batch._decoded = arguments
        return batch


class AsyncBatchTask(BatchTask[T, R], Generic[T, R, Whole]):
    """A batch task made from a coroutine function."""

    async def __call__(self, items: list[T], /) -> Whole:
        """Run the coroutine on these items here and now, as a unit test would."""
        with self._called_directly([items], {}):
            results: Whole = await self._declaration.function(items)
        return results


class SyncBatchTask(BatchTask[T, R], Generic[T, R, Whole]):
    """A batch task made from a plain function."""

    def __call__(self, items: list[T], /) -> Whole:
        """Run the function on these items here and now, as a unit test would."""
        with self._called_directly([items], {}):
            results: Whole = self._declaration.function(items)
        return results


class BatchDecorator(Protocol):
    """A job's result is one member of the function's list, and never an exception."""

    @overload
    def __call__(
        self, function: Callable[[list[T]], Coroutine[Any, Any, None]], /
    ) -> AsyncBatchTask[T, None, None]: ...
    @overload
    def __call__(
        self, function: Callable[[list[T]], Coroutine[Any, Any, list[R | Exception]]], /
    ) -> AsyncBatchTask[T, R, list[R | Exception]]: ...
    @overload
    def __call__(
        self, function: Callable[[list[T]], Coroutine[Any, Any, list[R]]], /
    ) -> AsyncBatchTask[T, R, list[R]]: ...
    @overload
    def __call__(
        self, function: Callable[[list[T]], Coroutine[Any, Any, Sequence[R]]], /
    ) -> AsyncBatchTask[T, R, Sequence[R]]: ...
    @overload
    def __call__(self, function: Callable[[list[T]], None], /) -> SyncBatchTask[T, None, None]: ...
    @overload
    def __call__(
        self, function: Callable[[list[T]], list[R | Exception]], /
    ) -> SyncBatchTask[T, R, list[R | Exception]]: ...
    @overload
    def __call__(
        self, function: Callable[[list[T]], list[R]], /
    ) -> SyncBatchTask[T, R, list[R]]: ...
    @overload
    def __call__(
        self, function: Callable[[list[T]], Sequence[R]], /
    ) -> SyncBatchTask[T, R, Sequence[R]]: ...
