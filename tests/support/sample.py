"""Tasks for tests that need real worker or pool processes. They signal through files."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from aqworker import App, Reject, Retry, RetryLater, SoftTimeLimitExceeded, current_job

app = App("sample")
logger = logging.getLogger("sample")


@dataclass
class Thumb:
    path: str
    made: datetime


def note(log, text=None):
    with Path(log).open("a") as file:
        file.write(f"{text or f'{current_job().id} {os.getpid()}'}\n")


@app.task(name="add")
async def add(x: int, y: int) -> int:
    return x + y


@app.task(name="square")
def square(x: int) -> int:
    return x * x


@app.task(name="echo")
async def echo(value):
    return value


@app.task(name="echo_in_pool")
def echo_in_pool(value):
    return value


@app.task(name="echo_in_thread", executor="thread")
def echo_in_thread(value):
    return value


@app.task(name="rename")
def rename(thumb: Thumb, path: str) -> Thumb:
    return Thumb(path, thumb.made)


@app.task(name="mail", queue="mail")
async def mail() -> str:
    return current_job().queue


@app.task(name="flaky", retry=Retry(attempts=3, on=OSError, backoff=0.05))
async def flaky(succeed_at: int) -> int:
    if current_job().attempt < succeed_at:
        raise OSError("not yet")
    return current_job().attempt


@app.task(name="flaky_in_pool", retry=Retry(attempts=3, on=OSError, backoff=0.05))
def flaky_in_pool(how: str) -> int:
    if current_job().attempt == 1:
        raise {"os": OSError, "value": ValueError, "later": RetryLater, "reject": Reject}[how]()
    return current_job().attempt


@app.task(name="fail")
async def fail(text: str = "boom") -> None:
    raise ValueError(text)


@app.task(name="fail_in_pool")
def fail_in_pool(text: str = "boom") -> None:
    raise ValueError(text)


@app.task(name="now")
async def now() -> float:
    return time.time()


@app.task(name="pid")
def pid() -> int:
    return os.getpid()


@app.task(name="hold")
async def hold(log: Path, gate: Path) -> int:
    note(log)
    while not gate.exists():
        await asyncio.sleep(0.02)
    return current_job().attempt


@app.task(name="hold_in_pool")
def hold_in_pool(log: Path, gate: Path) -> int:
    note(log)
    while not gate.exists():
        time.sleep(0.02)
    return current_job().attempt


app.task(hold_in_pool.function, name="hold_in_thread", executor="thread")


@app.task(name="block_loop")
async def block_loop(log: Path, gate: Path) -> int:
    return hold_in_pool.function(log, gate)


@app.task(name="fail_if_first", retry=Retry(attempts=5, backoff=0))
async def fail_if_first(log: Path, gate: Path, later_gate: Path) -> int:
    is_first = not log.exists()
    attempt = await hold(log, gate if is_first else later_gate)
    if is_first:
        raise OSError("stale")
    return attempt


@app.task(name="hold_if_first")
async def hold_if_first(log: Path, gate: Path) -> str:
    is_first = not log.exists()
    await hold(log, gate if is_first else log)
    return "stale" if is_first else "fresh"


@app.task(name="stubborn")
async def stubborn(log: Path) -> None:
    note(log)
    while True:
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            note(log, "ignored")


@app.task(name="kill_own_process")
def kill_own_process(log: Path, times: int = 99) -> int:
    note(log)
    if len(log.read_text().splitlines()) <= times:
        os.kill(os.getpid(), signal.SIGKILL)
    return current_job().attempt


@app.task(name="fork_and_leave")
def fork_and_leave(how: str) -> int:
    """Return the exit status of a fork that leaves the task in the given way."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if how == "exit":
        sys.exit(7)
    if how == "raise":
        raise ValueError("in the fork")
    return 0


@app.task(name="kill_worker")
async def kill_worker(log: Path) -> None:
    note(log)
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(name="exit_in_pool")
def exit_in_pool() -> None:
    sys.exit(3)


class Unpicklable(Exception):
    def __init__(self, *, lock):
        super().__init__("cannot be rebuilt")
        self.lock = lock


@app.task(name="end_badly")
def end_badly(how: str):
    if how == "return":
        return threading.Lock()
    raise Unpicklable(lock=threading.Lock()) if how == "raise" else asyncio.CancelledError


@app.task(name="spin_with_helper")
def spin_with_helper(log: Path) -> None:
    helper = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
    note(log, f"{os.getpid()} {helper.pid}")
    sum(range(10**15))  # holds the GIL, and handles no signal


app.task(spin_with_helper.function, name="overrun", time_limit=1.5)


@app.task(name="tidy_up", soft_time_limit=0.2)
def tidy_up(catch: bool) -> str:
    try:
        while True:
            logger.debug("still going")
    except SoftTimeLimitExceeded:
        if not catch:
            raise
        return "tidied"


@app.task(name="report")
def report(gate: Path) -> dict:
    job = current_job()
    for step in range(1, 10_001):
        job.progress(step, 20_000, "halfway")
    while not gate.exists():
        time.sleep(0.02)
    job.progress(20_000, 20_000)
    return {"id": job.id, "attempt": job.attempt, "stamps": dict(job.stamps), "queue": job.queue}


@app.task(name="chatter")
async def chatter(text: str) -> None:
    logger.warning("%s", text)


@app.task(name="chatter_in_pool")
def chatter_in_pool(text: str) -> None:
    try:
        raise KeyError("why")
    except KeyError:
        logger.exception("%s", text, extra={"customer": 7})


@app.task(name="delegate")
def delegate(log: Path, gate: Path) -> str:
    return hold.enqueue_sync(log, gate).id


@app.task(name="exit_in_helper")
async def exit_in_helper() -> None:
    async def helper():
        sys.exit(3)

    await asyncio.create_task(helper())


@app.task(name="print_to_nobody")
def print_to_nobody(log: Path) -> None:
    note(log)
    sys.stdout.close()


@app.task(name="limited", rate_limit="1/m")
async def limited() -> tuple:
    return time.monotonic(), current_job().attempt


app.task(hold.function, name="discreet", hide_arguments=True)
app.task(hold.function, name="hold_once", acks_late=False)
app.task(flaky.function, name="flaky_once", acks_late=False, retry=Retry(2, backoff=0))


@app.task(name="catch_signal")
def catch_signal(log: Path, signum: int, obey: bool) -> None:
    caught = []
    signal.signal(signum, lambda *_: caught.append(note(log, "caught")))
    note(log)
    while not (caught and obey):
        time.sleep(0.02)


@app.task(name="swell")
def swell(megabytes: int) -> int:
    BALLAST.append(b"x" * megabytes * 2**20)
    return os.getpid()


BALLAST = []


@app.control_command
def increase_prefetch_count(worker, n: int = 1) -> str:
    """Hold more tasks."""
    worker.change_prefetch_count(n)
    return "prefetch count incremented"


@app.inspect_command
async def current_prefetch_count(worker) -> dict:
    return {"prefetch_count": worker.prefetch_count}


@app.control_command
def misbehave(worker, how: str):
    if how == "raise":
        raise OSError(f"cannot use {app.conf.broker_url} or redis://h?password=hunter2")
    return {"ok": object()}
