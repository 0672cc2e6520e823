"""One run of a durable task: the rules that all its calls share, and how it ends."""

import asyncio
import contextlib
import inspect
import math
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from aqworker.client import Client
from aqworker.config import names
from aqworker.context import CurrentJob, RunHost, Runnable
from aqworker.durable.causes import with_causes
from aqworker.durable.emitting import Emitter
from aqworker.durable.halting import Halt, Suspending
from aqworker.durable.journal import Journal
from aqworker.durable.ordering import FinishOrder
from aqworker.durable.patience import Patience
from aqworker.durable.replay import Replay
from aqworker.durable.scopes import Scope, current_scope
from aqworker.durable.setbacks import Setbacks
from aqworker.durable.steps import Steps
from aqworker.durable.waits import Waits
from aqworker.errors import InvalidArgument, JournalError, WouldDeadlock, read
from aqworker.formats.records import Failure
from aqworker.runtime.soft_limits import current_limit
from aqworker.runtime.timing import spawn

R = TypeVar("R")

_STRAGGLERS_TIME = 30.0
"""How long a failed attempt waits for its other steps, which `gather` leaves running."""
_LAST_WRITE_TIME = 2.0
_MAX_REFUSALS = 100
"""A halted task that makes more calls than this is taken to be in a loop that catches them all."""
_UNSTOPPABLE_PAUSE = 0.1


class Execution:
    def __init__(self, job: CurrentJob, client: Client, host: RunHost, is_coroutine: bool) -> None:
        client.require_store("a durable task")
        root = host.asyncio_task if is_coroutine else None
        self.halt = halt = Halt(root)
        self._job, self._client, self._host = job, client, host
        self._loop = root.get_loop() if root else None
        self._journal = journal = Journal(job._message, client, host, halt)
        self._setbacks = Setbacks(journal, halt)
        self._emitter = Emitter(journal)
        self._replay = Replay(job, journal, self._emitter, halt)
        order = FinishOrder(self._replay)
        spare_until = (host.half_time or math.inf) if client.retries_background_work else -math.inf
        patience = Patience(job, journal, spare_until)
        self._waits = Waits(job, journal, order, halt, patience, self._before_suspending)
        self._steps = Steps(job, journal, order, self._waits, self._setbacks, self._emitter, halt)
        self._calling: dict[str, asyncio.Task[Any] | None] = {}
        self._unwound: list[asyncio.Task[Any] | None] = []
        """The asyncio tasks in which a call has raised the suspension's CancelledError."""
        self._none_calling = asyncio.Event()
        self._is_over = False
        self._refusals = 0

    @property
    def is_suspending(self) -> bool:
        return type(self.halt.reason) is Suspending

    async def step(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        _require_function(name, function)
        async with self._call(name, "step") as checked:
            return await self._steps.call(checked, function, args, kwargs)

    async def run(self, name: str, work: Runnable[R]) -> R:
        if not hasattr(work, "_send_for"):
            raise InvalidArgument(
                f"run({name!r}, ...) takes a call such as task.call(...), a chain or a group, "
                f"not {type(work).__name__}"
            )
        async with self._call(name, "run") as checked:
            return await self._steps.run(checked, work)

    async def sleep(self, name: str, duration: object) -> None:
        async with self._call(name, "sleep") as checked:
            await self._steps.sleep(checked, duration)

    async def wait_for(self, name: str, hint: object, timeout: object, signal: str) -> Any:
        self._require_record(f"wait_for({name!r})", "signal")
        async with self._call(name, "wait_for") as checked:
            return await self._steps.wait_for(checked, hint, timeout, signal)

    async def emit(self, item: object) -> None:
        if asyncio.get_running_loop() is self._loop:
            await self._emit(item, current_scope.get())
        else:
            await asyncio.to_thread(self.emit_sync, item)

    def emit_sync(self, item: object) -> None:
        scope = current_scope.get()
        if self._loop is None:
            self._client.run_sync(lambda: self._emit(item, scope))
        elif asyncio._get_running_loop() is self._loop:
            raise WouldDeadlock("emit_sync() would block the worker. Write `await job.emit(...)`")
        else:
            asyncio.run_coroutine_threadsafe(self._emit(item, scope), self._loop).result()

    async def conclude(self, error: BaseException | None) -> None:
        """Call this when the coroutine has returned or raised. Raises if the job has to fail."""
        self._is_over = True
        if self.is_suspending and not _is_cancellation(error):
            ending = "returned" if error is None else f"raised {type(error).__name__}"
            self.halt.reason = JournalError(self._swallowed(ending))
        elif self.is_suspending and any(map(_has_returned, self._unwound)):
            self.halt.reason = JournalError(self._swallowed("returned from one of its branches"))
        self.halt.root = None
        self._waits.close()
        try:
            if self.halt.reason is None and error is not None:
                await self._record_failure(error)
        finally:
            for task in filter(None, self._calling.values()):
                task.cancel()
            self._setbacks.clear()
            self._unwound.clear()
            self._journal.close()
        if isinstance(self.halt.reason, JournalError) and self.halt.reason is not error:
            raise self.halt.reason from (None if _is_cancellation(error) else error)

    @contextlib.asynccontextmanager
    async def _call(self, name: str, method: str) -> AsyncIterator[str]:
        name = read(f"the name of a {method}", names.name, name)
        await self._require_running(f"went on to the step {name!r}")
        self._admit(name, method)
        self._calling[name] = asyncio.current_task()
        if limit := current_limit.get():
            limit.on_expiry = self._on_soft_limit
        self._waits.count_work(+1)
        try:
            self._setbacks.on_call(name)
            self._replay.on_call(name)
            try:
                await self._journal.open()
                await self._steps.repeat_interruption(name)
                yield name
            except asyncio.CancelledError as cancellation:
                self._on_cancelled(name, cancellation)
                raise
        finally:
            self._waits.count_work(-1)
            del self._calling[name]
            if not self._calling:
                self._none_calling.set()
            if not current_scope.get().inside:
                current_scope.set(Scope(name, inside=False))

    def _on_cancelled(self, name: str, cancellation: asyncio.CancelledError) -> None:
        if self.is_suspending:
            self._unwound.append(asyncio.current_task())
        elif self.halt.reason is None and not current_scope.get().inside:
            self._setbacks.on_cancelled(name, cancellation)

    def _on_soft_limit(self, error: BaseException) -> None:
        """A replay raises it again at one of the calls under way, and always at the same one."""
        steps = self._journal.history.steps
        if self._calling and self.halt.reason is None:
            name = min(self._calling, key=lambda each: steps[each].limited is None)
            self._setbacks.on_soft_limit(name, error)

    def _admit(self, name: str, method: str) -> None:
        fail, scope = self.halt.fail, current_scope.get()
        if asyncio.get_running_loop() is not self._loop:
            fail(f"{method}({name!r}) must be awaited in an async def task, on the worker's loop")
        if scope.inside and method != "step":
            fail(
                f"{method}({name!r}) was called inside the step {scope.name!r}, which cannot be "
                "suspended. Call it from the task, between steps"
            )
        if name in self._replay.called:
            fail(
                f"the step name {name!r} is used twice in one run. "
                f"In a loop, add the item's key, as in f'{name}-{{item.id}}'"
            )
        if len(self._replay.called) >= (limit := self._client.settings.journal_max_steps):
            fail(
                f"the step {name!r} is one more than the {limit:,} that a job may have (the "
                "journal_max_steps setting). Run a group, or enqueue a new job to go on"
            )

    async def _emit(self, item: object, scope: Scope) -> None:
        self._require_record("emit()", "stream")
        await self._require_running("went on to emit an item")
        self._waits.count_work(+1, is_progress=False)  # it may be a heartbeat
        try:
            await self._emitter.emit(item, scope)
        finally:
            self._waits.count_work(-1, is_progress=False)

    async def _require_running(self, deed: str) -> None:
        if self.halt.reason is None and not self._is_over and not self._host.is_interrupted:
            return
        if self.is_suspending and _has_caught_its_cancellation():
            self.halt.reason = JournalError(self._swallowed(deed))
        self._refusals += 1
        if self._refusals > _MAX_REFUSALS and isinstance(self.halt.reason, JournalError):
            self._host.on_unstoppable(Failure.of(self.halt.reason))
            await asyncio.sleep(_UNSTOPPABLE_PAUSE)
        await asyncio.sleep(0)  # or a loop that catches everything would block the worker
        self.halt.check()
        raise asyncio.CancelledError

    def _require_record(self, call: str, method: str) -> None:
        if not self._job._message.tracked:
            self.halt.fail(
                f"{call} needs a job with a record, for Job.{method}() to find. "
                f"Remove ignore_result from {self._job.task}"
            )

    def _before_suspending(self) -> None:
        self._setbacks.record()
        if checkpoint := self._emitter.checkpoint():
            self._journal.add_entry(checkpoint)

    async def _record_failure(self, error: BaseException) -> None:
        """Leave the journal as the next attempt should find it."""
        if not self._journal.is_open:
            return
        if isinstance(error, asyncio.CancelledError):  # the worker is waiting for this run to end
            patience: float | None = _LAST_WRITE_TIME
        else:
            patience = None
            self._none_calling.clear()
            # After a TaskGroup has failed, asyncio.timeout raises CancelledError before 3.11.3.
            waiting = spawn(self._none_calling.wait())
            try:
                await asyncio.wait([waiting], timeout=_STRAGGLERS_TIME if self._calling else 0)
            finally:
                waiting.cancel()
        self._setbacks.on_attempt_failed(error)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._journal.flush()

    def _swallowed(self, deed: str) -> str:
        assert type(self.halt.reason) is Suspending
        return (
            f"the task was being suspended at the step {next(iter(self.halt.reason.waits))!r}, "
            f"but caught the CancelledError and {deed}. Let it pass: catch Exception rather than "
            "BaseException, or raise it again"
        )


def _require_function(name: object, function: object) -> None:
    if not callable(function):
        if inspect.iscoroutine(function):
            function.close()
        raise InvalidArgument(
            f"step({name!r}, ...) takes a function and then its arguments, "
            f"as in step({name!r}, charge, order), not {type(function).__name__}"
        )


def _is_cancellation(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(asyncio.CancelledError)[1] is None
    return isinstance(error, asyncio.CancelledError)


def _has_returned(task: asyncio.Task[Any] | None) -> bool:
    return bool(task and task.done() and not task.cancelled() and task.exception() is None)


def _has_caught_its_cancellation() -> bool:
    """In a `finally` block, or in `__aexit__`, the cancellation is still on its way out."""
    task, handling = asyncio.current_task(), sys.exception()
    return bool(task and task.cancelling()) and not any(
        map(_is_cancellation, with_causes(handling))
    )
