"""Passing a task's waits for other jobs from its child process to the worker."""

from collections.abc import Callable
from dataclasses import dataclass

from aqworker.formats.waits import Wait
from aqworker.worker.pool.protocol import WaitNote
from aqworker.worker.run.runs import Run


@dataclass(slots=True)
class WaitSender:
    send: Callable[[WaitNote], None]
    serial: int
    job: str

    def on_wait(self, wait: Wait) -> None:
        self.send(WaitNote(self.serial, self.job, wait))

    async def after_wait(self, serial: int, interrupted: bool) -> None:
        self.send(WaitNote(self.serial, self.job, serial))


def receive(run: Run, note: WaitNote) -> None:
    if note.job != run.message.id:  # from a thread that an earlier task has left behind
        return
    if isinstance(note.wait, Wait):
        run.waits.on_wait_elsewhere(run, note.wait)
    else:
        run.waits.on_wait_over(run, note.wait)
