"""A thread of its own for each task's `sync_to_async` calls, which include the async ORM's.

asgiref would run those of all tasks on one thread, with one connection. Here a task takes a thread
at its first call, and keeps it to its end. The next task reuses the thread and its connections.
"""

import copy
import functools
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext

from aqworker.context import CurrentJob
from aqworker.integrations.django.connections.holders import ConnectionHolder

logger = logging.getLogger("aqworker")

_IDLE_TIME = 10.0
"""How long a thread waits for another task, before it closes its connections and ends."""
_SLOW_QUERY = 0.25


class TaskThread:
    """Inside its block, asgiref sends this task's calls to one thread."""

    __slots__ = ("_has_ended", "_job", "_thread")

    def __init__(self, job: CurrentJob) -> None:
        self._job = job
        self._thread: _Thread | None = None
        self._has_ended = False

    def __enter__(self) -> None:
        """Each run has a context of its own, so neither variable needs a reset."""
        _current.set(self)
        SyncToAsync.thread_sensitive_context.set(_CONTEXT)

    def __exit__(self, *_: object) -> None:
        """The clean-up follows any call that still runs, and the task does not wait for it."""
        with _lock:
            self._has_ended = True
            if self._thread is not None:
                self._thread.release()

    def submit(self, function: Callable[[], object]) -> Future[object]:
        with _lock:
            if self._has_ended:  # the task has left work running, which counts as another task
                return _call_on_another_thread(copy.copy(self._job), function)
            if self._thread is threading.current_thread():  # a call has used `asyncio.run`
                return _call_on_another_thread(self._job, function)
            self._thread = self._thread or _Thread.take_for(self._job)
            return self._thread.submit(function)


def _call_on_another_thread(job: CurrentJob, function: Callable[[], object]) -> Future[object]:
    call = (thread := _Thread.take_for(job)).submit(function)
    thread.release()
    return call


class _Call(Future[object]):
    def __init__(self, on_abandoned: Callable[["_Call"], None]) -> None:
        super().__init__()
        self._on_abandoned = on_abandoned

    def cancel(self) -> bool:
        if not (is_cancelled := super().cancel()) and self.running():
            self._on_abandoned(self)
        return is_cancelled


class _Thread(threading.Thread):
    """A daemon, so that a call which cannot be stopped does not keep the process from exiting."""

    def __init__(self) -> None:
        super().__init__(name="aqworker-django", daemon=True)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._holder: ConnectionHolder | None = None
        self._running: _Call | None = None
        self._switching = threading.Lock()
        """Keeps a request to cancel one call's query from reaching the next call's."""

    @classmethod
    def take_for(cls, job: CurrentJob) -> "_Thread":
        """Call it with `_lock`. It prefers a thread that is connected, and then the latest."""
        connected = (each for each in reversed(_idle) if each._holder and each._holder.is_connected)
        if thread := next(connected, None) or next(reversed(_idle), None):
            del _idle[thread]
        else:
            (thread := cls()).start()
        thread._inbox.put(lambda: ConnectionHolder.of_this_thread().begin(job))
        return thread

    def submit(self, function: Callable[[], object]) -> _Call:
        call = _Call(self._on_abandoned)
        self._inbox.put(functools.partial(self._make, call, function))
        return call

    def release(self) -> None:
        self._inbox.put(self._end_task)

    def run(self) -> None:
        holder = self._holder = ConnectionHolder.of_this_thread()
        while work := self._next_work():
            try:
                with holder.in_use():
                    work()
            except Exception:
                logger.exception("cannot clean up the database connections of %s", holder.job)
            del work  # or an idle thread would keep a result alive

    def _next_work(self) -> Callable[[], None] | None:
        while True:
            try:
                return self._inbox.get(timeout=_IDLE_TIME)
            except queue.Empty:
                with _lock:
                    if self in _idle:
                        del _idle[self]
                        return None

    def _make(self, call: _Call, function: Callable[[], object]) -> None:
        self._running = call
        try:
            if call.set_running_or_notify_cancel():
                call.set_result(function())
        except BaseException as error:
            call.set_exception(error)
        finally:
            with self._switching:
                self._running = None
                ConnectionHolder.of_this_thread().is_cancelled = False

    def _end_task(self) -> None:
        try:
            ConnectionHolder.of_this_thread().end()
        finally:
            with _lock:
                _idle[self] = None

    def _on_abandoned(self, call: _Call) -> None:
        name = "aqworker-django-cancel"
        threading.Thread(
            target=self._cancel_slow_queries, args=[call], name=name, daemon=True
        ).start()

    def _cancel_slow_queries(self, call: _Call) -> None:
        """Cancel the slow queries of a call that nobody awaits, which would keep its connection.

        Quick queries still run, since the call may have to record what it has done.
        """
        holder, seen = self._holder, None
        assert holder is not None
        while True:
            with self._switching:
                if self._running is not call:
                    return
                holder.is_cancelled = True
                if seen is not None and holder.statement is seen:
                    holder.cancel_query()
                seen = holder.statement
            time.sleep(_SLOW_QUERY)


class _ToCurrentTask(Executor):
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return _current.get().submit(functools.partial(function, *args, **kwargs))


_current: ContextVar[TaskThread] = ContextVar("aqworker_task_thread")
_lock = threading.Lock()
_idle: dict[_Thread, None] = {}
os.register_at_fork(after_in_child=_idle.clear)

_CONTEXT = ThreadSensitiveContext()
SyncToAsync.context_to_thread_executor[_CONTEXT] = _ToCurrentTask()
