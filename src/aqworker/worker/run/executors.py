"""What an executor is, and the one that runs coroutines on the worker's loop."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Protocol

from aqworker.config.settings import Settings
from aqworker.context import current_job
from aqworker.formats.message import Message
from aqworker.middleware import Stack
from aqworker.runtime import nesting
from aqworker.runtime.soft_limits import SoftLimit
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
            args, kwargs = (job := current_job())._arguments()
            work, ran = task.function(*args, **kwargs), message.ran
            try:
                try:
                    value = await (SoftLimit(soft_limit).around(work, ran) if soft_limit else work)
                except BaseException as error:
                    if execution := attempts.execution():
                        await execution.conclude(error)
                    raise
                if job._execution is not None and (execution := attempts.execution()):
                    await execution.conclude(None)
                    execution.halt.check()
            except asyncio.CancelledError as cancellation:
                raise explain(cancellation)  # noqa: B904 (it is most often the same one)
            except Exception as error:
                nesting.suggest_asyncio(error)
                raise
            returns(value)
            return attempts.of_value(task, message, value, settings)
    except BaseException as error:  # SystemExit and CancelledError are failures like any other
        return attempts.of_unwinding(task, error)
