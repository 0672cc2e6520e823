"""Handing reports to the threads that carry them out, and waiting out Celery's outages."""

import asyncio
import functools
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Self, TypeVar

from celery import Celery, states
from celery.app.task import Context

from aqworker.errors import BrokerUnavailable, ImproperlyConfigured
from aqworker.formats.message import Message
from aqworker.formats.records import Record
from aqworker.integrations.celery import databases
from aqworker.integrations.celery.jobs import request_of
from aqworker.integrations.celery.outages import (
    BACKEND_OR_BROKER,
    as_result_outage,
    describe_error,
    raise_if_outage,
)
from aqworker.integrations.celery.results import built_ins, chords, reports, storing
from aqworker.integrations.celery.results.backends import Backends
from aqworker.integrations.celery.results.blocking_retry import BlockingRetry
from aqworker.integrations.celery.results.endings import StepEnding
from aqworker.integrations.celery.results.errbacks import Errbacks
from aqworker.integrations.celery.results.reports import StateReport
from aqworker.integrations.celery.results.values import value_of
from aqworker.integrations.celery.threads import CallThread
from aqworker.runtime.batching import Batcher
from aqworker.runtime.outages import Outages
from aqworker.runtime.timing import mark_retrieved, spawn, stop
from aqworker.worker.run.runs import Run
from aqworker.worker.settle.verdicts import Verdict
from aqworker.worker.wiring import Owner, Parts

logger = logging.getLogger("aqworker")

T = TypeVar("T")

_THREADS = 4
"""Celery's default `broker_pool_limit` is 10, and each may hold a connection of that pool."""


class Results:
    """Answers the senders of Celery's tasks, within an `async with` block.

    A plain result for Redis goes in a batch. Anything else takes one of a few threads by itself,
    so that its job is acked as soon as its next step has been sent.
    """

    def __init__(self, celery_app: Celery, worker: Owner, parts: Parts) -> None:
        self._celery_app, self._worker, self._parts = celery_app, worker, parts
        self._retry = BlockingRetry()
        self._backends = Backends(celery_app, Errbacks(parts.tasks, self._retry))
        # Not the worker's own, which gives up without `broker_connection_retry`, and makes the
        # worker read as unhealthy although its other tasks run.
        self._outages = Outages(lambda _: True)
        self._batch_thread = CallThread("results-batches", BACKEND_OR_BROKER)
        self._threads = [CallThread(f"results-{n}", BACKEND_OR_BROKER) for n in range(_THREADS)]
        self._idle = asyncio.LifoQueue[CallThread]()
        for thread in self._threads:
            self._idle.put_nowait(thread)
        self._batches = Batcher[StateReport, None](self._store_together)
        self._is_batching = False
        self._starts: dict[str, asyncio.Task[None]] = {}

    async def __aenter__(self) -> Self:
        self._backends.refuse_pickle()
        try:
            await self._open_backend()
        except BaseException:
            await self.__aexit__()
            raise
        self._worker.app.include(built_ins.TASKS)
        tracked = (task.track_started for task in self._celery_app.tasks.values())
        if self._celery_app.conf.task_track_started or any(tracked):
            self._parts.observers.append(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._retry.close()
        await stop(*self._starts.values())
        await self._batches.close()
        threads = self._batch_thread, *self._threads
        await asyncio.gather(*(each.close(self._backends.disconnect) for each in threads))

    async def answer(self, message: Message, record: Record) -> None:
        """Return once Celery has a job's new state. No outage or bad result makes this raise."""
        if starting := self._starts.get(message.id):  # or it could overwrite this state
            await asyncio.wait([starting])
        if report := reports.of_record(message, record, self._worker.hostname):
            if report.state == states.SUCCESS and message.task in built_ins.BACKEND_TASKS:
                await self._until_done(
                    self._on_thread, lambda: self._run_backend_task(message, report)
                )
            await self._deliver(report, len(record.result))

    async def refuse(self, request: Context, error: Exception) -> None:
        """End a task that never became a job. With TaskRevokedError, it reads as revoked."""
        await self._deliver(reports.of_error(request, error))

    async def mark_revoked(self, ids: Sequence[str]) -> None:
        """Store REVOKED for those of these tasks that are waiting. Raises BrokerUnavailable."""
        for id in ids:
            await self._on_thread(functools.partial(storing.mark_revoked, self._backends, id))

    def on_begin(self, run: Run) -> None:
        """Store STARTED, if the app tracks that. It is not retried, since it is soon stale."""
        job = run.message
        if job.foreign is None or job.id in self._starts or (request := request_of(job)) is None:
            return
        task = self._celery_app.tasks.get(job.sent_as or job.task)
        if task.track_started if task else self._celery_app.conf.task_track_started:
            report = reports.of_start(request, job, self._worker.hostname, run.pid or os.getpid())
            self._starts[job.id] = starting = spawn(self._store(report))
            starting.add_done_callback(mark_retrieved)
            starting.add_done_callback(lambda _: self._starts.pop(job.id))

    def on_received(self, run: Run) -> None:
        """Celery stores no state for this."""

    def on_verdict(self, message: Message, queue: str, verdict: Verdict, run: Run | None) -> None:
        """The settler calls `answer` once the verdict is stored."""

    async def _open_backend(self) -> None:
        """A database backend connects at once, but its outage must not keep other tasks waiting."""
        try:
            async with asyncio.timeout(self._worker.settings.broker_connection_timeout):
                self._is_batching = storing.can_pipeline(
                    await self._on_thread(lambda: self._backends.usual)
                )
        except (BrokerUnavailable, TimeoutError):
            logger.warning("Celery's result backend is not available yet. Results will wait for it")
        except Exception as error:
            problem = f"Celery's result backend cannot be used: {describe_error(error)}"
            raise ImproperlyConfigured(problem) from None

    async def _deliver(self, report: StateReport, size: int = 0) -> None:
        if report.ends_step:
            ending = StepEnding(self._backends, self._retry, report)
            await self._until_done(self._on_thread, ending.carry_out)
        elif report.is_stored(self._celery_app):
            await self._until_done(self._store, report, size)

    def _until_done(self, attempt: Callable[..., Awaitable[T]], *args: object) -> Awaitable[T]:
        return self._outages.retry_until_available(lambda: attempt(*args))

    async def _store(self, report: StateReport, size: int = 0) -> None:
        if self._is_batching:
            await self._batches.submit(report, size)
        else:
            await self._on_thread(lambda: storing.store(self._backends, report))

    async def _store_together(self, batch: list[StateReport]) -> list[None]:
        await self._batch_thread.call(storing.store_together, self._backends, batch)
        return [None] * len(batch)

    async def _on_thread(self, work: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return work()
            except Exception as error:
                if (outage := as_result_outage(error)) is None:
                    raise
                self._backends.disconnect()
                raise outage from None
            finally:
                databases.release_django_connections()

        thread = await self._idle.get()
        try:
            return await thread.call(attempt)
        finally:
            self._idle.put_nowait(thread)

    def _run_backend_task(self, job: Message, report: StateReport) -> None:
        """Do the work of a built-in task that needs Celery's backend."""
        try:
            backend = self._backends.usual
            if job.task == built_ins.CHORD_UNLOCK:
                args, kwargs = value_of(job.args), value_of(job.kwargs)
                chords.unlock(backend.app, report.request, args, kwargs, self._retry)
            else:
                backend.cleanup()
        except Exception as error:
            raise_if_outage(error)
            logger.error("%s[%s] has failed: %s", job.task, job.id, describe_error(error))
