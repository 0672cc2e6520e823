"""What an executor is, and the one that runs coroutines on the worker's loop."""

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from typing import Any, Protocol

from aqworker.config.settings import Settings
from aqworker.errors import SoftTimeLimitExceeded
from aqworker.formats.message import Message
from aqworker.middleware import Stack
from aqworker.runtime import nesting
from aqworker.tasks import Task
from aqworker.worker.run import attempts
from aqworker.worker.run.outcomes import Outcome, OwnOutcome
from aqworker.worker.run.runs import Run

Begin = Callable[[Run], float | None]
"""Starts the run's clock, and returns its soft time limit for the executor to enforce."""


class Executor(Protocol):
    """A place where tasks run: the event loop, a thread or a child process."""

    async def execute(self, run: Run, begin: Begin) -> Outcome:
        """Run a task. If cancelled, stop it as far as that can be done."""


@dataclass
class LoopExecutor:
    """Runs coroutines on the worker's own event loop."""

    settings: Settings
    middleware: Stack

    def execute(self, run: Run, begin: Begin) -> Coroutine[Any, Any, Outcome]:
        return run_coroutine(
            run.task.declared, run.message, self.settings, self.middleware, begin(run), run.explain
        )


async def run_coroutine(
    task: Task[..., Any],
    message: Message,
    settings: Settings,
    middleware: Stack,
    soft_limit: float | None,
    explain: Callable[[BaseException], BaseException],
) -> OwnOutcome:
    """`explain` gives the error that a cancellation stands for."""
    try:
        with attempts.within(middleware) as returns:
            args, kwargs = attempts.arguments()
            work = task.function(*args, **kwargs)
            try:
                value = await (_soft_limited(work, soft_limit) if soft_limit else work)
            except asyncio.CancelledError as cancellation:
                raise explain(cancellation)  # noqa: B904 (it is most often the same one)
            except Exception as error:
                nesting.suggest_asyncio(error)
                raise
            returns(value)
            return attempts.of_value(task, message, value, settings)
    except BaseException as error:  # SystemExit and CancelledError are failures like any other
        return attempts.of_error(task, error)


class _SoftCancellation(SoftTimeLimitExceeded, asyncio.CancelledError):
    """Also a cancellation, so that the locks, queues and task groups it passes clean up."""


_SoftCancellation.__name__ = _SoftCancellation.__qualname__ = SoftTimeLimitExceeded.__name__
_SoftCancellation.__module__ = SoftTimeLimitExceeded.__module__


@types.coroutine
def _soft_limited(coroutine: Coroutine[Any, Any, Any], seconds: float) -> Generator[Any, Any, Any]:
    """Await a coroutine, and after `seconds` raise SoftTimeLimitExceeded where it is waiting.

    Only a cancellation can interrupt a wait, so this cancels, and throws in the error instead.
    """
    runner = asyncio.current_task()
    assert runner is not None
    due = False

    def expire() -> None:
        nonlocal due
        due = runner.cancel()

    timer = asyncio.get_running_loop().call_later(seconds, expire)
    thrown: BaseException | None = None
    try:
        while True:
            try:
                awaited = coroutine.send(None) if thrown is None else coroutine.throw(thrown)
            except StopIteration as end:
                return end.value
            try:
                thrown = None
                yield awaited
            except BaseException as error:
                thrown = error
                if due and isinstance(error, asyncio.CancelledError):
                    due = False
                    if runner.uncancel() == 0:  # a real cancellation at the same time comes first
                        thrown = _SoftCancellation(f"the soft time limit of {seconds:g} s passed")
    finally:
        timer.cancel()
