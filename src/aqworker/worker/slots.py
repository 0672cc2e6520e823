"""A fixed number of places to run, the line that waits for them, and the time limits."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping

from aqworker.context import running_job
from aqworker.errors import TimeLimitExceeded
from aqworker.settings import Settings
from aqworker.worker import outcomes
from aqworker.worker.executors import Executor
from aqworker.worker.outcomes import Expired, Interrupted, Outcome
from aqworker.worker.runs import Run, Stop

logger = logging.getLogger("aqworker")


class Slots:
    """Every run that starts ends in exactly one call of `on_end`."""

    def __init__(
        self,
        size: int,
        executors: Mapping[str, Executor],
        settings: Settings,
        *,
        on_begin: Callable[[Run], None],
        on_end: Callable[[Run, Outcome], None],
        is_torn_down: Callable[[], bool],
    ) -> None:
        self.size = size
        self.running: set[Run] = set()
        self._waiting: deque[Run] = deque()
        self._executors = executors
        self._settings = settings
        self._on_begin = on_begin
        self._on_end = on_end
        self._is_torn_down = is_torn_down
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._paused = 0
        self._ended = asyncio.Event()

    def offer(self, run: Run) -> None:
        if len(self.running) < self.size and not self._paused:
            self.start(run)
        else:
            self._waiting.append(run)

    def start(self, run: Run) -> asyncio.Task[None]:
        """Start a run now, whether or not there is room."""
        self.running.add(run)
        # A fresh context each time, or a task would see the variables of the one before it.
        run.runner = self._loop.create_task(self._execute(run), context=self._context.copy())
        return run.runner

    def close(self) -> None:
        """Start nothing more from the line."""
        self._paused += 1

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._paused += 1
        try:
            yield
        finally:
            self._paused -= 1
            self._fill()

    def take_waiting(self) -> list[Run]:
        waiting = list(self._waiting)
        self._waiting.clear()
        return waiting

    async def until_running_at_most(self, count: int) -> None:
        while len(self.running) > count:
            self._ended.clear()
            await self._ended.wait()

    def cancel(self, run: Run, reason: Stop) -> None:
        if run.stop is not None or run.runner is None or run not in self.running:
            return
        run.stop = reason
        run.runner.cancel()
        if run.timer is not None:
            run.timer.cancel()
        # A task that is cancelled before its first step never gets to end itself.
        run.runner.add_done_callback(lambda _: self._end(run, None))
        run.timer = self._loop.call_later(self._settings.worker_cancel_timeout, self._abandon, run)

    def _fill(self) -> None:
        while self._waiting and len(self.running) < self.size and not self._paused:
            self.start(self._waiting.popleft())

    async def _execute(self, run: Run) -> None:
        expires = run.message.expires
        if expires is not None and expires < time.time():
            return self._end(run, Expired())
        running_job.set(run.as_current_job())
        outcome = None
        try:
            outcome = await self._executors[run.task.spec.executor].execute(run, self._begin)
        except asyncio.CancelledError:
            pass
        except Exception as error:  # a fault in an executor must not strand its task
            outcome = outcomes.of_error(run.task, error)
        if type(outcome) is not outcomes.Returned and self._is_torn_down():
            outcome = None
        return self._end(run, outcome)

    def _begin(self, run: Run) -> float | None:
        run.began = time.monotonic()
        self._on_begin(run)
        spec = run.task.spec
        if spec.executor == "thread":
            return None
        if limit := spec.time_limit or self._settings.task_time_limit:
            run.timer = self._loop.call_later(limit, self.cancel, run, Stop.TIME_LIMIT)
        return spec.soft_time_limit or self._settings.task_soft_time_limit

    def _abandon(self, run: Run) -> None:
        logger.error("%s ignored its cancellation, and is abandoned while it still runs", run)
        self._end(run, None)

    def _end(self, run: Run, outcome: Outcome | None) -> None:
        if run not in self.running:
            return
        self.running.remove(run)
        if run.timer is not None:
            run.timer.cancel()
        # Whatever a cancelled task returns or raises is only its answer to the cancellation.
        if run.stop is Stop.TIME_LIMIT:
            limit = run.task.spec.time_limit or self._settings.task_time_limit
            error = TimeLimitExceeded(f"the time limit of {limit:g} s passed")
            outcome = outcomes.of_error(run.task, error)
        elif run.stop is Stop.SHUTDOWN or outcome is None:
            outcome = Interrupted()
        self._on_end(run, outcome)
        self._fill()
        self._ended.set()
