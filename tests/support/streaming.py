"""Tasks that emit or take signals, for tests that need real worker or pool processes."""

import os
import signal
from datetime import datetime
from pathlib import Path

from aqworker import App, current_job
from tests.support.sample import Thumb, note
from tests.support.waiting import lines

app = App("streaming")


@app.task(name="thumbs")
def thumbs(count: int) -> None:
    for number in range(count):
        current_job().emit_sync(Thumb(f"{number}.png", datetime(2030, 1, 1)))


@app.task(name="recite")
async def recite(log: Path, takes: list[str]) -> None:
    """Emit the letters of one take in each run, and kill the worker after all but the last."""
    job = current_job()

    async def speak() -> None:
        take = len(lines(log))
        note(log)
        for letter in takes[take]:
            await job.emit(letter)
        if take < len(takes) - 1:
            os.kill(os.getpid(), signal.SIGKILL)

    await job.emit(f"<{os.getpid()}")
    await job.sleep("breathe", 0.1)
    await job.step("speak", speak)
    await job.emit(">")


@app.task(name="recite_in_pool")
def recite_in_pool(log: Path, takes: list[str]) -> None:
    take = len(lines(log))
    note(log)
    for letter in takes[take]:
        current_job().emit_sync(letter)
    if take < len(takes) - 1:
        os.kill(os.getpid(), signal.SIGKILL)


@app.task(name="collect")
async def collect(so_far: list[str], log: Path) -> list[str]:
    """Take a signal. The first worker to claim one from the chain dies before it has a copy."""
    journals = app.backend().store.journals
    post = type(journals).post.__get__(journals)

    async def post_and_die(key, *arguments):
        answer = await post(key, *arguments)
        if key.startswith("chain:") and not lines(log):
            note(log, "killed")
            os.kill(os.getpid(), signal.SIGKILL)
        return answer

    journals.post = post_and_die
    return [*so_far, await current_job().wait_for("word", str)]
