"""What durable jobs cost. Each line is a ratio in one run.

python -m benchmarks.durable [--base REV]
"""

import argparse
import asyncio
import compileall
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from aqworker import App, current_job
from benchmarks.race.contenders import AQWORKER, AQWORKER_ON_POSTGRES, DBOS
from benchmarks.race.turns import Turn, backlog
from benchmarks.reporting import report, run_benchmark
from benchmarks.servers import CountedPostgres, DurablePostgres, MeasuredRedis
from tests.support.processes import ROOT, WorkerProcess, environment

STEPS = (100, 1000)
DBOS_TARGET = 5
DBOS_SETTINGS = (
    *(f"queue {style} {size}" for style in ("sync", "async") for size in (8, 32, 128)),
    *(f"direct {style} {size}" for style in ("sync", "async") for size in (1, 2, 4, 16)),
)
"""As contenders/on_dbos.py reads them."""

app = App("durable")


@app.task(name="sleeper")
async def sleeper() -> None:
    await current_job().sleep("night", "1 day")


@app.task(name="listener")
async def listener() -> None:
    await current_job().wait_for("approval", bool)


async def same(number: int) -> int:
    return number


@app.task(name="walker")
async def walker(steps: int) -> float:
    """Return the seconds that a step took."""
    job, started = current_job(), time.perf_counter()
    for number in range(steps):
        await job.step(f"step {number}", same, number)
    return (time.perf_counter() - started) / steps


class Idle(NamedTuple):
    megabytes: float
    requests: float
    """A second."""
    cpu: float
    """In percent of a core."""


@contextlib.asynccontextmanager
async def worker(url, folder):
    command = ["-A", "benchmarks.durable", "run"]
    process = WorkerProcess(command, folder / "worker.log", environment(broker_url=url))
    try:
        await process.logs("\nready\n")
        yield psutil.Process(process.pid)
    finally:
        process.kill_with_descendants()


async def suspend(count):
    """Send jobs, half to sleep and half to wait for a signal, and return once they all wait."""

    async def suspended():
        return (await app.queues.stats("default"))["default"].waiting

    async with app:
        goal, deadline = await suspended() + count, time.monotonic() + 600
        for first in range(0, count, 1000):
            numbers = range(first, min(first + 1000, count))
            await app.enqueue_many((sleeper, listener)[number % 2].call() for number in numbers)
        while (so_far := await suspended()) < goal:
            assert time.monotonic() < deadline, f"only {so_far:,} of {goal:,} jobs wait"
            await asyncio.sleep(0.5)


async def idle(server, process, seconds):
    await asyncio.sleep(seconds / 5)
    before, _ = server.requests(), process.cpu_percent()
    await asyncio.sleep(seconds)
    requests = (server.requests() - before) / seconds
    return Idle(process.memory_info().rss / 1e6, requests, process.cpu_percent())


async def while_waiting(server, folder, many, seconds):
    """Watch a worker with no waiting jobs, with a tenth, and with all. Then watch a new worker."""
    app.conf.broker_url = server.url
    async with worker(server.url, folder) as process:
        async with app:  # since a queue that has been used gets more upkeep
            await (await walker.enqueue(1)).result(60)
        seen = [await idle(server, process, seconds)]
        for count in (many // 10, many - many // 10):
            await suspend(count)
            seen.append(await idle(server, process, seconds))
    async with worker(server.url, folder) as process:
        return *seen, await idle(server, process, seconds)


def waiting(folder, options):
    for name, kind in (("Redis", MeasuredRedis), ("PostgreSQL", CountedPostgres)):
        with kind(folder / name) as server:
            seen = asyncio.run(while_waiting(server, folder, options.waiting, options.idle))
        none, few, many, new = seen
        yield (
            f"{name}, a worker with 0, {options.waiting // 10:,}, {options.waiting:,} waiting",
            True,
        )
        sizes = ", ".join(f"{each.megabytes:.1f}" for each in (none, few, many))
        yield f"  memory: {sizes} MB", many.megabytes < 1.05 * few.megabytes
        text = f"  memory of a worker that starts then: {new.megabytes:.1f} MB"
        yield text, new.megabytes < 1.05 * none.megabytes
        rates = ", ".join(f"{each.requests:.1f}" for each in (none, few, many))
        yield f"  requests an idle second: {rates}", many.requests < 1.2 * none.requests + 2
        shares = ", ".join(f"{each.cpu:.1f}%" for each in (none, few, many))
        yield f"  idle CPU: {shares} of a core", many.cpu < none.cpu + 1


async def step_costs(url, folder, rounds):
    async def cost(steps):
        return await (await walker.enqueue(steps)).result(300)

    app.conf.broker_url = url
    async with app, worker(url, folder):
        await cost(STEPS[0])  # loads the scripts and the code
        costs = [[await cost(steps) for steps in STEPS] for _ in range(3 * rounds)]
    return map(statistics.median, zip(*costs, strict=True))


def steps(folder, options):
    with MeasuredRedis(folder / "redis") as redis, DurablePostgres(folder / "postgres") as postgres:
        urls = {"Redis": redis.url, "PostgreSQL": postgres.url, "SQLite": f"sqlite:///{folder}/db"}
        for name, url in urls.items():
            short, long = asyncio.run(step_costs(url, folder, options.rounds))
            costs = f"{short * 1e6:.0f}, {long * 1e6:.0f} µs, x{long / short:.2f}"
            yield (
                f"{name}, a step of {STEPS[0]:,} and of {STEPS[1]:,}: {costs}",
                long < 1.25 * short,
            )


def against_dbos(folder, options):
    """Each has one process. Only aqworker is charged for filling its queue."""

    def ours():
        database.clear()
        jobs = options.jobs * AQWORKER_ON_POSTGRES.scale
        with Turn(AQWORKER_ON_POSTGRES, database.url, jobs, results=True, work="stepped") as turn:
            started = time.monotonic()
            turn.fill()
            return jobs / (time.monotonic() - started + jobs / turn.drain()["rate"])

    def theirs(settings):
        database.clear()
        with Turn(DBOS.with_options(settings), database.url, options.jobs) as turn:
            turn.fill(settings)
            return turn.drain()["rate"]

    version, tried = DBOS.install(), {}
    with DurablePostgres(folder / "postgres") as database:
        for settings in DBOS_SETTINGS:
            tried[settings] = theirs(settings)
            yield f"  {version}, {settings}: {tried[settings]:,.0f} jobs/s", True
        finalists = sorted(tried, key=tried.get)[-3:]
        rates = [(ours(), *map(theirs, finalists)) for _ in range(options.rounds)]
    rate, *rivals = map(statistics.median, zip(*rates, strict=True))
    rival, best = max(zip(rivals, finalists, strict=True))
    text = f"{rate:,.0f}/s, {rate / rival:.1f} times the {rival:,.0f}/s of {version} ({best})"
    yield f"PostgreSQL, jobs of three steps: {text}", rate >= DBOS_TARGET * rival


def plain_drain(folder, options):
    if options.base is None:
        yield "The plain drain is compared only with a commit that --base names", True
        return
    for command in (
        ["git", "-C", ROOT, "archive", "--output", folder / "base.tar", options.base, "src"],
        ["tar", "-C", folder, "-xf", folder / "base.tar"],
    ):
        if subprocess.run(command).returncode:
            sys.exit(f"cannot check out {options.base}")
    compileall.compile_dir(folder / "src", quiet=1)

    def rate(server, contender):
        server.clear()
        return backlog(contender, server.url, True, options.tasks)["rate"]

    for name, kind, ours in (
        ("Redis", MeasuredRedis, AQWORKER),
        ("PostgreSQL", DurablePostgres, AQWORKER_ON_POSTGRES),
    ):
        versions = [ours._replace(scale=1, source=f"{root}/src") for root in (ROOT, folder)]
        # A server for each, since their schemas may differ.
        with kind(folder / name) as one, kind(folder / f"{name}-before") as other:
            rates = [[*map(rate, (one, other), versions)] for _ in range(3 * options.rounds)]
        now, then = map(statistics.median, zip(*rates, strict=True))
        text = f"{now:,.0f} tasks/s, {now / then:.0%} of the {then:,.0f} at {options.base}"
        yield f"{name}, plain drain: {text}", now > 0.95 * then


PARTS = {"waiting": waiting, "steps": steps, "dbos": against_dbos, "drain": plain_drain}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--waiting", type=int, default=100_000, help="how many jobs wait")
    parser.add_argument("--idle", type=float, default=16, help="seconds to watch an idle worker")
    parser.add_argument("--jobs", type=int, default=2000, help="for DBOS; aqworker gets ten times")
    parser.add_argument("--tasks", type=int, default=100_000, help="in the plain drain")
    parser.add_argument("--base", metavar="REV", help="the commit to compare the plain drain with")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            for text, met in PARTS[part](Path(folder), options):
                yield report(text, met)


if __name__ == "__main__":
    run_benchmark(main)
