"""A run: one delivery of a known task, from its wait for a slot to its outcome."""

import asyncio
import signal
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from aqworker.errors import TimeLimitExceeded
from aqworker.flow_control.parking import Permit
from aqworker.formats.message import Message, encode
from aqworker.formats.records import Progress
from aqworker.formats.waits import Wait
from aqworker.task_options import TaskSpec
from aqworker.worker import suspects
from aqworker.worker.reservations import Reservation
from aqworker.worker.run.loaded_tasks import LoadedTask
from aqworker.worker.run.outcomes import Outcome, Raised


def time_limit_passed(seconds: float) -> TimeLimitExceeded:
    return TimeLimitExceeded(f"the time limit of {seconds:g} s passed")


class WaitKeeper(Protocol):
    """Keeps track of the runs that wait for other jobs. See waits/waits.py."""

    def on_wait(self, run: "Run", wait: Wait) -> None: ...
    def on_wait_elsewhere(self, run: "Run", wait: Wait) -> None: ...
    def on_wait_over(self, run: "Run", serial: int) -> object: ...
    async def after_wait(self, run: "Run", serial: int, interrupted: bool) -> None: ...


class Run:
    # Class attributes, because most runs never set most of them.
    asyncio_task: asyncio.Task[None] | None = None
    began: float | None = None
    """When the task's own code started, by the monotonic clock."""
    pid: int | None = None
    """The child process that runs it."""
    isolated = False
    """Whether the job is a suspect that is kept out of the worker's own process."""
    permit: Permit | None = None
    progress: Progress | None = None
    stop: Outcome | None = None
    """Why it was cancelled, which then is its outcome. `Raised` stands for its time limit."""
    stop_signal = signal.SIGKILL
    timer: asyncio.TimerHandle | None = None

    def __init__(
        self,
        reservation: Reservation,
        message: Message,
        task: LoadedTask,
        on_progress: Callable[["Run"], None],
        waits: WaitKeeper,
    ) -> None:
        self.reservation = reservation
        self.message = message
        self.task = task
        self.arrived = time.monotonic()
        self.spec: TaskSpec = task.spec
        """The task's options as they were when the run began."""
        self.waits = waits
        self._on_progress = on_progress

    @property
    def queue(self) -> str:
        return self.reservation.delivery.lane.queue

    @property
    def body(self) -> bytes:
        """The message, encoded for a child process."""
        return encode(self.message) if self.message.sent_as else self.reservation.delivery.body

    def waited(self) -> float | None:
        """The seconds since it was due, by the sender's clock and this one. None if unknown."""
        message = self.message
        due = message.sent or 0
        if message.eta or message.due:
            due = max(due, message.eta or 0, message.due or 0)
        return max(0.0, time.time() - due) if due else None

    def most_suspects(self) -> float:
        return suspects.most_suspects(suspects.deaths(self.reservation.delivery, self.message))

    def elapsed(self) -> float | None:
        return None if self.began is None else time.monotonic() - self.began

    def explain(self, cancellation: BaseException) -> BaseException:
        """Return the error that a cancellation stands for, if it stands for one."""
        if isinstance(self.stop, Raised):
            return time_limit_passed(self.spec.time_limit or 0)
        return cancellation

    def set_progress(self, progress: Progress) -> None:
        """May be called from any thread."""
        self.progress = progress
        self._on_progress(self)

    def on_wait(self, wait: Wait) -> None:
        self.waits.on_wait(self, wait)

    async def after_wait(self, serial: int, interrupted: bool) -> None:
        await self.waits.after_wait(self, serial, interrupted)

    def __str__(self) -> str:
        return f"{self.message.task}[{self.message.id}]"


class RunObserver(Protocol):
    """Its methods are on every task's way, so they neither wait nor raise."""

    def on_received(self, run: Run) -> None: ...

    def on_begin(self, run: Run) -> None: ...


class RunQueue(deque[Run]):
    def take(self, which: Callable[[Run], bool]) -> list[Run]:
        taken: list[Run] = []
        for _ in range(len(self)):
            run = self.popleft()
            (taken if which(run) else self).append(run)
        return taken
