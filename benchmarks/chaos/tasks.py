"""The workload. Each run of a task appends a line to the file in $CHAOS_JOURNAL as it starts."""

import asyncio
import functools
import hashlib
import os
import time
from pathlib import Path

from aqworker import App, Retry, current_job

app = App("chaos")

LINGER = 1.0


@functools.cache
def _journal():
    return os.open(os.environ["CHAOS_JOURNAL"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def sign_in(order=0):
    job = current_job()
    os.write(_journal(), f"{job.id} {job.attempt} {os.getpid()} {time.time()} {order}\n".encode())


def offers_beside(journal):
    """The file of the orders whose task was enqueued, whether or not they then committed."""
    return Path(journal).with_name("offers")


def note_offer(order):
    with offers_beside(os.environ["CHAOS_JOURNAL"]).open("a") as offers:
        offers.write(f"{order}\n")


def digest(number):
    return hashlib.pbkdf2_hmac("sha256", b"%d" % number, b"", 100).hex()


@app.task
async def triple(number: int) -> int:
    sign_in()
    await asyncio.sleep(number % 50 / 1000)
    return 3 * number


@app.task(queue="cpu")
def crunch(number: int) -> str:
    sign_in()
    return digest(number)


@app.task(retry=Retry(attempts=3, backoff=0.1))
async def third_time_lucky(number: int) -> int:
    sign_in()
    if current_job().attempt < 3:
        raise OSError("not yet")
    return -number


@app.task(queue="reports")
async def total(numbers: list[int]) -> int:
    sign_in()
    return sum(place * number for place, number in enumerate(numbers, start=1))


@app.task(queue="orders")
async def ship(order: int) -> int:
    """When a dead relay's rows are published again, some of these still run, and some do not."""
    sign_in(order)
    await asyncio.sleep(0 if order % 4 else 4)
    return order


@app.task(queue="beacons")
async def beacon() -> None:
    """Shows which worker is busy, so that a fault always hits running work."""
    sign_in()
    await asyncio.sleep(LINGER)


@app.task(queue="beacons")
def beacon_in_pool() -> None:
    sign_in()
    time.sleep(LINGER)
