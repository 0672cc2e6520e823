"""The application under test. It changes no setting, and each run of a task writes to the trace."""

import asyncio
import contextlib
import ctypes
import hashlib
import os
import random
import secrets
import time
from pathlib import Path

from aqworker import App, Limit, Retry, current_job, group
from benchmarks.chaos.trace import Act, traced

app = App("chaos")

PERMITS = 3
STARTS_A_SECOND = 25
BATCH_SIZE = 50
LAST_VOTE = 0

_RETRY = Retry(attempts=5, backoff=0.1)


def cue(name, trace=None):
    """The file by which the run tells a task to do something."""
    return Path(trace or os.environ["CHAOS_TRACE"]).with_name(f"cue-{name}")


def digest(number):
    return hashlib.pbkdf2_hmac("sha256", b"%d" % number, b"", 100).hex()


def _fail_until(attempt):
    if current_job().attempt < attempt:
        raise OSError("not yet")


# Plain tasks and workflows


@app.task
async def triple(number: int) -> int:
    with traced():
        await asyncio.sleep(number % 50 / 1000)
        return 3 * number


@app.task(queue="cpu")
def crunch(number: int) -> str:
    with traced():
        return digest(number)


@app.task(retry=_RETRY)
async def third_time_lucky(number: int) -> int:
    with traced():
        _fail_until(3)
        return -number


@app.task(queue="reports")
async def total(numbers: list[int]) -> int:
    with traced():
        return sum(place * number for place, number in enumerate(numbers, start=1))


@app.task
async def echo(number: int, seconds: float) -> int:
    """The task is the same whether it is short or long, so a worker cannot tell in advance."""
    with traced():
        if seconds:
            await asyncio.sleep(seconds)
        return number


@app.task(queue="cpu")
def echo_in_pool(number: int, seconds: float) -> int:
    with traced():
        if seconds:
            time.sleep(seconds)
        return number


# Transactions, order and limits


@app.task(queue="orders")
async def ship(order: int, key: str = "", place: int = 0) -> int:
    """When a dead relay's rows are published again, some of these still run, and some do not."""
    with traced(order=order, key=key, place=place):
        await asyncio.sleep(0 if key or order % 4 else 4)
        return order


@app.task(retry=_RETRY)
async def post(key: str, place: int) -> int:
    """One in fifty is retried, and the jobs behind it must wait."""
    with traced(key=key, place=place):
        await asyncio.sleep(place % 10 / 1000)
        _fail_until(1 if place % 50 else 2)
        return place


async def _keep_watch(pen, until):
    """Outlast a partition, so that a key or a permit is in use when others may take the job."""
    while time.time() < until and not cue("closing").exists():
        await asyncio.sleep(0.2)
        pen.sign()


@app.task
async def vigil(key: str, place: int, until: float) -> int:
    with traced(key=key, place=place) as pen:
        await _keep_watch(pen, until)
        return place


@app.task(limit=Limit(concurrency=PERMITS))
async def capped(key: str, number: int, until: float = 0) -> int:
    with traced(key=key) as pen:
        await asyncio.sleep(0.02 + number % 100 / 1000)
        await _keep_watch(pen, until)
        return number


@app.task(limit=Limit(rate=f"{STARTS_A_SECOND}/s"))
async def paced(number: int) -> int:
    with traced():
        return number


# Batches


@contextlib.contextmanager
def _traced_batch():
    batch = secrets.token_hex(8)
    with contextlib.ExitStack() as stack:
        for job in current_job().batch:
            stack.enter_context(traced(job, batch=batch))
        yield


def _negated(numbers):
    """At its first attempt, a rare item fails alone, and a rarer one fails its whole batch."""
    fresh = {n for n, job in zip(numbers, current_job().batch, strict=True) if job.attempt == 1}
    if any(number % 1000 == 0 for number in fresh):
        raise OSError("a bad item")
    return [OSError("not yet") if n in fresh and n % 100 == 0 else -n for n in numbers]


@app.batch_task(size=BATCH_SIZE, wait=0.2, retry=_RETRY)
async def negate(numbers: list[int]) -> list[int | Exception]:
    with _traced_batch():
        await asyncio.sleep(0.05)
        return _negated(numbers)


@app.batch_task(size=BATCH_SIZE, wait=0.2, retry=_RETRY, queue="cpu")
def negate_in_pool(numbers: list[int]) -> list[int | Exception]:
    with _traced_batch():
        return _negated(numbers)


# Durable tasks


async def _step(pen, name):
    """A step whose result differs each time that it runs. It is the time at which it ended."""

    async def work() -> float:
        pen.note(Act.RAN_STEP, name, 0)
        await asyncio.sleep(random.uniform(0, 0.2))
        return time.time()

    value = await current_job().step(name, work)
    pen.note(Act.GOT_STEP, name, value)
    return value


@app.task(queue="durable", retry=_RETRY)
async def saga(number: int, nap: float) -> list[int]:
    with traced() as pen:
        job = current_job()
        await _step(pen, "first")
        parts = await job.run(
            "parts", group(part.call(f"{job.id}/{n}", number + n) for n in (0, 1))
        )
        bedtime = await _step(pen, "second")
        await job.sleep("nap", nap)
        pen.note(Act.WOKE, "nap", bedtime + nap)
        _fail_until(1 if number % 10 else 2)
        await _step(pen, "third")
        return parts


@app.task(queue="durable")
async def part(name: str, number: int) -> int:
    with traced(key=name):
        return 2 * number


@app.task(queue="durable")
async def ballot() -> list[int]:
    with traced():
        job, votes = current_job(), []
        while (vote := await job.wait_for(f"vote-{len(votes)}", int, signal="vote")) != LAST_VOTE:
            votes.append(vote)
        return votes


@app.task(queue="durable")
async def recite(count: int) -> int:
    """Emits 0 to count - 1: half of them from a step, and the rest after a suspension."""

    async def emit(numbers: range) -> None:
        for number in numbers:
            await job.emit(number)
            await asyncio.sleep(0.05)

    with traced():
        job = current_job()
        await job.step("opening", emit, range(count // 2))
        await job.sleep("interval", 0.3)
        await emit(range(count // 2, count))
        return count


# The faults' own tasks


@app.task(queue="beacons")
async def beacon() -> None:
    """Shows that a new task can start."""
    with traced():
        pass


@app.task(queue="beacons")
async def quarry() -> None:
    """Runs until it is told to stop, however often its worker is killed."""
    with traced():
        while not cue(current_job().id).exists():
            await asyncio.sleep(0.1)


@app.task(queue="beacons")
async def hog(worker: str, seconds: int) -> None:
    """In that worker's own process, and only once, it calls C code that keeps the GIL."""
    with traced(), contextlib.suppress(FileNotFoundError):
        if worker == f"{os.environ['CHAOS_WORKER']}-{os.getpid()}":
            cue(worker).unlink()
            ctypes.PyDLL(None).sleep(seconds)
