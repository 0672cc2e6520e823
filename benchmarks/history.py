"""What history costs, and how fast it is searched. Each cost is a ratio in one run.

python -m benchmarks.history [--stores redis] [--parts drain] [--jobs 5000] [--failures 5000]
"""

import argparse
import asyncio
import contextlib
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from aqworker import App
from benchmarks.driving import running_worker, send
from benchmarks.flow_control import STORES, measure
from benchmarks.reporting import report_each, run_benchmark

MOST_DRAIN_COST = 0.10
MOST_SEARCH_SECONDS = 1.0
LONE_ENQUEUES = 1000

app = App("history")
starts = []


@app.task(name="count")
async def count(number: int, jobs: int, rate_file: str) -> int:
    """The last of these jobs writes down how many have started each second, and their CPU time."""
    if not starts:
        starts.append((time.monotonic(), time.process_time(), itertools.count(2)))
    elif next(starts[0][2]) == jobs:
        seconds, cpu = time.monotonic() - starts[0][0], time.process_time() - starts[0][1]
        write(rate_file, f"{(jobs - 1) / seconds} {cpu / (jobs - 1)}\n")
    return number


def write(path, text):
    Path(path).write_text(text)


@app.task(name="charge")
async def charge(order: dict[str, str]) -> None:
    try:
        call_gateway(order, depth=2)
    except ConnectionError as error:
        raise ValueError(f"the card for {order['id']} was declined") from error


def call_gateway(order, depth):
    if depth:
        return call_gateway(order, depth - 1)
    raise ConnectionError(f"the gateway answered 402 for {order['email']}")


class Round(NamedTuple):
    drained: float
    """Jobs a second, as are the next two."""
    sent_in_batches: float
    sent_alone: float
    worker_cpu: float
    """Seconds a job."""
    size: float
    """Bytes that a waiting job takes on the server, with its message."""


@contextlib.asynccontextmanager
async def emptied(server, history=True):
    server.clear()
    app.conf.broker_url, app.conf.history = server.url, history
    async with app:
        await app.job("none").status()  # so that the schema exists
        yield


def worker(server, folder, history=True):
    return running_worker("benchmarks.history", server, folder, pool=1, history=str(history))


async def until(is_done):
    deadline = time.monotonic() + 600
    while not await is_done():
        assert time.monotonic() < deadline, "the worker did not run every job"
        await asyncio.sleep(0.2)


async def one_round(server, folder, jobs, history):
    (rate_file := folder / "rate").write_text("")
    calls = [count.call(n, jobs + LONE_ENQUEUES, str(rate_file)) for n in range(jobs)]
    async with emptied(server, history):
        empty, began = server.size(), time.monotonic()
        await send(app, calls)
        batched = jobs / (time.monotonic() - began)
        size, began = (server.size() - empty) / jobs, time.monotonic()
        for _ in range(LONE_ENQUEUES):
            await calls[0].enqueue()
        alone = LONE_ENQUEUES / (time.monotonic() - began)
    async with worker(server, folder, history):
        await until(lambda: asyncio.to_thread(lambda: rate_file.read_text().endswith("\n")))
    rate, cpu = map(float, rate_file.read_text().split())
    return Round(rate, batched, alone, cpu, size)


async def drain(server, folder, options):
    rounds = {True: [], False: []}
    for number in range(options.rounds):
        for history in (True, False) if number % 2 else (False, True):
            rounds[history].append(await one_round(server, folder, options.jobs, history))
    on, off = (Round(*map(statistics.median, zip(*each, strict=True))) for each in rounds.values())

    def compared(rate):
        now, without = getattr(on, rate), getattr(off, rate)
        return f"{now:,.0f} jobs/s, {now / without:.0%} of the {without:,.0f} without history"

    yield (
        f"drain with results: {compared('drained')}",
        on.drained >= (1 - MOST_DRAIN_COST) * off.drained,
    )
    yield (
        f"worker's CPU: {on.worker_cpu * 1e6:.1f} µs a job, {off.worker_cpu * 1e6:.1f} without",
        True,
    )
    yield f"enqueue in batches: {compared('sent_in_batches')}", True
    yield f"enqueue one by one: {compared('sent_alone')}", True
    yield f"a waiting job takes {on.size:,.0f} bytes, {off.size:,.0f} without", True


async def search(server, folder, options):
    def order(number):
        return {"id": f"order-{number:07}", "email": f"user{number}@example.com", "plan": "yearly"}

    async def have_all_failed():
        return (await app.queues.stats())["default"].dead == options.failures

    async with emptied(server):
        await send(app, (charge.call(order(number)) for number in range(options.failures)))
        async with worker(server, folder):
            await until(have_all_failed)
        for name, word, expected in (
            ("the oldest's id", "ORDER-0000000", 1),
            ("a word that none has", "nowhere", 0),
            ("a word that all have", "declined", min(100, options.failures)),
        ):
            began = time.monotonic()
            page = await app.jobs.list(search=word)
            seconds = time.monotonic() - began
            text = f"search of {options.failures:,} failed jobs for {name}: {seconds:.2f} s"
            is_whole = len(page) == expected and (expected == 100 or page.next is None)
            yield text, is_whole and seconds < MOST_SEARCH_SECONDS


PARTS = {"drain": drain, "search": search}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=40_000, help="in each drain")
    parser.add_argument("--failures", type=int, default=100_000, help="that are searched")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        for store in options.stores:
            yield from asyncio.run(report_each(measure(PARTS, store, Path(name), options)))


if __name__ == "__main__":
    run_benchmark(main)
