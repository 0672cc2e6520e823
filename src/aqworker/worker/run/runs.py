"""A run: one delivery of a known task, from its wait for a slot to its outcome."""

import asyncio
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Raw

from aqworker.errors import TimeLimitExceeded
from aqworker.formats.message import Message, encode
from aqworker.formats.records import Failure, Progress
from aqworker.formats.waits import Wait
from aqworker.task_options import TaskSpec
from aqworker.worker import suspects
from aqworker.worker.reservations import Permit, Reservation
from aqworker.worker.run.loaded_tasks import LoadedTask
from aqworker.worker.run.outcomes import Interrupted, Outcome, Raised
from aqworker.worker.run.throttle.ranks import Rank


def time_limit_passed(seconds: float) -> TimeLimitExceeded:
    return TimeLimitExceeded(f"the time limit of {seconds:g} s passed")


class WaitKeeper(Protocol):
    """Keeps track of the runs that wait for other jobs. See waits/waits.py."""

    def is_waiting(self, run: "Run") -> bool: ...
    def on_wait(self, run: "Run", wait: Wait) -> None: ...
    def on_wait_elsewhere(self, run: "Run", wait: Wait) -> None: ...
    def on_wait_over(self, run: "Run", serial: int) -> object: ...
    async def after_wait(self, run: "Run", serial: int, interrupted: bool) -> None: ...


class RunKeeper(Protocol):
    """Takes a run from its slot to its outcome. See runner.py."""

    def start(self, run: "Run", free_slot: Callable[["Run"], None]) -> None: ...
    def may_be_sent_ahead(self, run: "Run") -> bool: ...
    def adopt(self, run: "Run", free_slot: Callable[["Run"], None], began: float) -> None: ...
    def cancel(self, run: "Run", reason: Outcome) -> None: ...
    def end(self, run: "Run", outcome: Outcome | None) -> None: ...
    def end_unstarted(self, run: "Run", outcome: Outcome) -> None: ...


class PoolChild(Protocol):
    """The pool process that has a run. See pool/child_queue.py."""

    def recall(self) -> None:
        """Take back the runs that it has not started, and end those that it has finished."""

    def stop(self) -> None:
        """Signal the process, and end its run once it has gone."""


class Run:
    def __init__(
        self,
        reservation: Reservation,
        message: Message,
        task: LoadedTask,
        on_progress: Callable[["Run"], None],
        waits: WaitKeeper,
        runner: RunKeeper,
    ) -> None:
        self.reservation = reservation
        self.queue = reservation.delivery.lane.queue
        receipt = reservation.delivery.receipt
        self.permit = receipt if type(receipt) is Permit else None
        """Set for a keyed job."""
        self.message = message
        self.task = task
        self.arrived = time.monotonic()
        self.spec: TaskSpec = task.spec
        """The task's options as they were when the run began."""
        self.waits = waits
        self.runner = runner
        self._on_progress = on_progress
        # An attribute that was added later would cost each run a dict, and slow every access.
        self.asyncio_task: asyncio.Task[None] | None = None
        self.began: float | None = None
        """When the task's own code started, by the monotonic clock."""
        self.started: float | None = None
        """The same moment in Unix seconds, if the job has a record to show it."""
        self.took: float | None = None
        """How many seconds it ran, if a pool process has measured that."""
        self.worker = ""
        """The name of the worker, once the task's own code has started."""
        self.pid: int | None = None
        """The child process that runs it."""
        self.child: PoolChild | None = None
        self.isolated = False
        """Whether the job is a suspect that is kept out of the worker's own process."""
        self.rank: Rank | None = None
        """Where it stands in line under its task's `rate_limit`."""
        self.progress: Progress | None = None
        self.stop: Outcome | None = None
        """Why it was cancelled, which then is its outcome. `Raised` stands for its time limit."""
        self.stop_signal = signal.SIGKILL
        self.timer: asyncio.TimerHandle | None = None

    @property
    def body(self) -> bytes:
        """The message, encoded for a child process."""
        is_changed = self.message.sent_as or self.message.journal or self.crashes
        return encode(self.message) if is_changed else self.reservation.delivery.body

    @property
    def item_bodies(self) -> Sequence[Raw]:
        """For a batch, the message of each item, encoded for a child process."""
        return ()

    @property
    def jobs(self) -> Sequence["Run"]:
        """The runs of jobs that it stands for: itself, or the items of a batch."""
        return (self,)

    def waited(self) -> float | None:
        """The seconds since it was due, by the sender's clock and this one. None if unknown."""
        message = self.message
        due = message.sent or 0
        if message.eta or message.due:
            due = max(due, message.eta or 0, message.due or 0)
        return max(0.0, time.time() - due) if due else None

    def yields_to(self, priority: float) -> bool:
        return self.message.priority < priority and self.permit is None

    def most_suspects(self) -> float:
        return suspects.most_suspects(suspects.deaths(self.reservation.delivery, self.message))

    def elapsed(self) -> float | None:
        return None if self.began is None else self.took or time.monotonic() - self.began

    def explain(self, cancellation: BaseException) -> BaseException:
        """Return the error that a cancellation stands for, if it stands for one."""
        if isinstance(self.stop, Raised) and self.spec.time_limit:
            return time_limit_passed(self.spec.time_limit)
        return cancellation

    def set_progress(self, progress: Progress) -> None:
        """May be called from any thread."""
        self.progress = progress
        self._on_progress(self)

    @property
    def crashes(self) -> int:
        return self.reservation.delivery.crashes

    @property
    def is_interrupted(self) -> bool:
        return type(self.stop) is Interrupted

    @property
    def half_time(self) -> float | None:
        limit = min(filter(None, (self.spec.soft_time_limit, self.spec.time_limit)), default=None)
        if limit is None or self.began is None:
            return None
        return self.began - self.message.ran + limit / 2

    @property
    def is_waiting(self) -> bool:
        return self.waits.is_waiting(self)

    def on_journal(self, key: str) -> None:
        self.message.journal = key

    def on_unstoppable(self, failure: Failure) -> None:
        self.runner.cancel(self, Raised(failure))

    def on_wait(self, wait: Wait) -> None:
        self.waits.on_wait(self, wait)

    async def after_wait(self, serial: int, interrupted: bool) -> None:
        await self.waits.after_wait(self, serial, interrupted)

    def __str__(self) -> str:
        return f"{self.message.task}[{self.message.id}]"


Which = Callable[[Run], bool]


class RunObserver(Protocol):
    """Its methods are on every task's way, so they neither wait nor raise."""

    def on_received(self, run: Run) -> None: ...

    def on_begin(self, run: Run) -> None: ...


class RunQueue(deque[Run]):
    def take(self, which: Which) -> list[Run]:
        taken: list[Run] = []
        for _ in range(len(self)):
            run = self.popleft()
            (taken if which(run) else self).append(run)
        return taken
