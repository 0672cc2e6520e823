"""Tasks that are hard on their workers: they keep the GIL, fork or kill."""

import asyncio
import ctypes
import logging
import multiprocessing
import os
import signal
import time
from pathlib import Path

from aqworker import App, Limit, current_job
from aqworker.worker import node
from tests.support.sample import note

app = App("rough")


@app.resource
async def opener():
    yield os.getpid()


@app.task(name="hold")
async def hold(log: Path, gate: Path) -> int:
    note(log)
    current_job().progress(1)
    while not gate.exists():
        await asyncio.sleep(0.05)
    assert opener.get() == os.getpid()
    return current_job().attempt


@app.task(name="hold_in_thread", executor="thread")
def hold_in_thread(log: Path, gate: Path) -> int:
    note(log)
    while not gate.exists():
        time.sleep(0.05)
    logging.getLogger("rough").warning("through the gate")
    return current_job().attempt


@app.task(name="keep_gil")
async def keep_gil(log: Path, seconds: int) -> None:
    note(log, "in")
    ctypes.PyDLL(None).sleep(seconds)
    note(log, "out")


@app.task(name="keep_gil_until_opened")
async def keep_gil_until_opened(log: Path, fifo: Path) -> None:
    note(log, "in")
    ctypes.PyDLL(None).open(bytes(fifo), os.O_RDONLY)
    note(log, "out")


@app.task(name="use_a_pool")
async def use_a_pool() -> list[int]:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(abs, [-1, -2])


@app.task(name="use_a_pool_in_thread", executor="thread")
def use_a_pool_in_thread() -> list[int]:
    return asyncio.run(use_a_pool())


@app.task(name="fork_and_hold")
async def fork_and_hold(log: Path, gate: Path) -> None:
    if os.fork() == 0:
        while not gate.exists() and gate.parent.exists():
            time.sleep(0.05)
        os._exit(0)
    await hold(log, gate)


@app.task(name="kill")
async def kill(log: Path, after: Path | None = None, lines: int = 0) -> None:
    while after and len(after.read_text().splitlines() if after.exists() else ()) < lines:
        await asyncio.sleep(0.02)
    note(log)
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(name="kill_from_a_child")
def kill_from_a_child(log: Path) -> None:
    note(log)
    os.kill(os.getppid(), signal.SIGKILL)
    signal.pause()


@app.task(name="swell")
async def swell(alarm: Path) -> None:
    ballast = b"x" * 200 * 2**20
    alarm.touch()
    await asyncio.Event().wait()
    del ballast


if alarm := os.environ.get("MEMORY_ALARM"):  # stands in for a container's limit
    node.memory_in_use = lambda: float(os.path.exists(alarm))  # noqa: PTH110

app.task(hold.function, name="hold_once", acks_late=False)
app.task(hold.function, name="overrun", time_limit=0.2)

if "LIMITS" in os.environ:
    app.task(keep_gil.function, name="keep_gil_alone", limit=Limit(concurrency=1))
    app.task(kill.function, name="kill_limited", limit=Limit(concurrency=1))
    app.task(hold.function, name="hold_alone", limit=Limit(concurrency=1))


@app.resource(queues=["ml"])
async def weights():
    yield "weights"


@app.task(name="predict")
async def predict() -> None:
    assert weights.get() == "weights"
