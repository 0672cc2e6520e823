"""Passing what a task has to tell its worker from the child process in which it runs."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from aqworker.formats.records import Failure
from aqworker.formats.waits import Wait
from aqworker.worker.pool.protocol import RunNote
from aqworker.worker.run.runs import Run


@dataclass(slots=True)
class RemoteHost:
    """Stands for the worker's `Run` in a child."""

    send: Callable[[RunNote], None]
    serial: int
    crashes: int
    worker: str
    asyncio_task: asyncio.Task[Any] | None = None
    half_time: float | None = None
    is_interrupted: bool = False
    _waits: set[int] = field(default_factory=set)

    @property
    def is_waiting(self) -> bool:
        return bool(self._waits)

    def on_journal(self, key: str) -> None:
        self.send(RunNote(self.serial, key))

    def on_unstoppable(self, failure: Failure) -> None:
        self.send(RunNote(self.serial, (failure,)))

    def on_wait(self, wait: Wait) -> None:
        if not wait.is_poll:
            self._waits.add(wait.serial)
        self.send(RunNote(self.serial, wait))

    async def after_wait(self, serial: int, interrupted: bool) -> None:
        self._waits.discard(serial)
        self.send(RunNote(self.serial, serial))


def receive(run: Run, note: RunNote) -> None:
    if isinstance(note.news, Wait):
        run.waits.on_wait_elsewhere(run, note.news)
    elif isinstance(note.news, str):
        run.on_journal(note.news)
    elif isinstance(note.news, tuple):
        run.on_unstoppable(*note.news)
    else:
        run.waits.on_wait_over(run, note.news)
