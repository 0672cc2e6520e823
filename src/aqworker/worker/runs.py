"""One try at one task, and the reasons for which it can be cut short."""

import asyncio
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from aqworker.context import CurrentJob
from aqworker.message import Message
from aqworker.records import Progress
from aqworker.tasks import Task
from aqworker.worker.intake import Reservation


class Stop(Enum):
    """Why a run was cancelled. It is recorded first, so that no cause is mistaken for another."""

    TIME_LIMIT = auto()
    SHUTDOWN = auto()


class Run:
    __slots__ = (
        "_on_progress",
        "began",
        "message",
        "progress",
        "reservation",
        "runner",
        "stop",
        "task",
        "timer",
    )

    def __init__(
        self,
        reservation: Reservation,
        message: Message,
        task: Task[..., Any],
        on_progress: Callable[["Run"], None],
    ) -> None:
        self.reservation = reservation
        self.message = message
        self.task = task
        self._on_progress = on_progress
        self.runner: asyncio.Task[None] | None = None
        self.began: float | None = None
        """When the task's own code started, by the monotonic clock."""
        self.progress: Progress | None = None
        self.stop: Stop | None = None
        self.timer: asyncio.TimerHandle | None = None

    def as_current_job(self) -> CurrentJob:
        return CurrentJob(self.message, self.reservation.delivery.lane.queue, self.set_progress)

    def set_progress(self, progress: Progress) -> None:
        """May be called from any thread."""
        self.progress = progress
        self._on_progress(self)

    def __str__(self) -> str:
        return f"{self.message.task}[{self.message.id}]"
