"""What keyed jobs cost, and whether they get their turn. Each line is a ratio in one run.

python -m benchmarks.flow_control [--base REV]
"""

import argparse
import asyncio
import contextlib
import itertools
import statistics
import tempfile
import time
from pathlib import Path

from aqworker import App, Limit
from benchmarks.driving import running_worker, send
from benchmarks.durable import plain_drain
from benchmarks.reporting import report, report_each, run_benchmark
from benchmarks.servers import DurablePostgres, MeasuredRedis, SqliteFile

STORES = {"redis": MeasuredRedis, "postgres": DurablePostgres, "sqlite": SqliteFile}
OPTIONS = ("ordered_by", "fair_by", "limit_key")
FEW_KEYS = 1000
LEAST_SHARE_OF_PLAIN = 0.2
MOST_GROWTH = 1.25

app = App("flow", task_ignore_result=True)
starts = []


async def count(jobs: int, report: Path) -> None:
    """The last of these jobs writes down how many have started each second."""
    starts.append(time.monotonic())
    if len(starts) == jobs:
        report.write_text(f"{(jobs - 1) / (starts[-1] - starts[0])}\n")


async def nap(seconds: float) -> float:
    began = time.monotonic()
    await asyncio.sleep(seconds)
    return began


def doze(seconds: float) -> float:
    began = time.monotonic()
    time.sleep(seconds)
    return began


def declare(function, name, limit=None, **options):
    return app.task(function, name=name, limit=limit, **options)


COUNT = dict.fromkeys([None, *OPTIONS], declare(count, "count"))
COUNT["limit_key"] = declare(count, "count_limited", Limit(concurrency=2))
NAP = {
    "fair_by": declare(nap, "nap", ignore_result=False),
    "limit_key": declare(nap, "nap_limited", Limit(concurrency=100), ignore_result=False),
}
DOZE = declare(doze, "doze")
LIMITED = {
    "coroutines, concurrency=2": declare(nap, "two", Limit(concurrency=2), ignore_result=False),
    "coroutines, rate=50/s": declare(nap, "paced", Limit(rate="50/s"), ignore_result=False),
    "pool, concurrency=1": declare(doze, "one", Limit(concurrency=1), ignore_result=False),
    "pool, rate=20/s": declare(doze, "slow", Limit(rate="20/s"), ignore_result=False),
}


@contextlib.asynccontextmanager
async def emptied(server):
    server.clear()
    app.conf.broker_url = server.url
    async with app:
        yield


def worker(server, folder):
    return running_worker("benchmarks.flow_control", server, folder, pool=2)


async def drain_rate(server, folder, jobs, option=None, keys=1):
    (report := folder / "rate").write_text("")
    call = COUNT[option].call(jobs, report)
    async with emptied(server):
        calls = (call.options(**{option: n % keys}) if option else call for n in range(jobs))
        await send(app, calls)
    async with worker(server, folder):
        deadline = time.monotonic() + 600
        while not (text := report.read_text()).endswith("\n"):
            assert time.monotonic() < deadline, "the worker did not run every job"
            await asyncio.sleep(0.1)
    return float(text)


async def drain(server, folder, options):
    trials = [(), *itertools.product(OPTIONS, (FEW_KEYS, options.jobs))]
    rounds = [
        [await drain_rate(server, folder, options.jobs, *trial) for trial in trials]
        for _ in range(options.rounds)
    ]
    plain, *keyed = map(statistics.median, zip(*rounds, strict=True))
    yield f"plain drain: {plain:,.0f} jobs/s", True
    for option, few, many in zip(OPTIONS, keyed[::2], keyed[1::2], strict=True):
        rates = f"{few:,.0f} jobs/s with {FEW_KEYS:,} keys, {many:,.0f} with {options.jobs:,}"
        share, growth = min(few, many) / plain, few / many
        is_fast = share >= LEAST_SHARE_OF_PLAIN or not isinstance(server, MeasuredRedis)
        text = f"{option}: {rates} (cost x{growth:.2f}), at least {share:.0%} of plain"
        yield text, is_fast and growth < MOST_GROWTH


async def tenants(server, folder, options):
    for option, task in NAP.items():
        async with emptied(server):
            await send(app, [task.call(0.1).options(**{option: "large"})] * options.jobs)
            async with worker(server, folder):
                waits = []
                for number in range(10):
                    sent = time.monotonic()
                    job = await task.options(**{option: f"small-{number}"}).enqueue(0)
                    waits.append(await job.result(600) - sent)
        text = f"{option}: behind {options.jobs:,} jobs, another tenant's started within"
        yield f"{text} {max(waits):.2f} s, at worst of {len(waits)}", max(waits) < 1


async def backlog(server, folder, options):
    async def rate(task):
        jobs = await app.enqueue_many([task.call(0.01)] * 200)
        begun = sorted([await job.result(600) for job in jobs])
        return (len(begun) - 1) / (begun[-1] - begun[0])

    async with emptied(server), worker(server, folder):
        alone = [await rate(task) for task in LIMITED.values()]
        await send(app, [NAP["fair_by"].call(1)] * 20_000 + [DOZE.call(1)] * 500)
        for (name, task), before in zip(LIMITED.items(), alone, strict=True):
            now = await rate(task)
            text = (
                f"{name}: {now:.1f} jobs/s in a backlog, {now / before:.0%} of {before:.1f} alone"
            )
            yield text, now >= before / 2


PARTS = {"drain": drain, "tenants": tenants, "backlog": backlog}


async def measure(parts, store, folder, options):
    with STORES[store](folder / store) as server:
        for part in options.parts:
            async for text, met in parts[part](server, folder, options):
                yield f"{store}: {text}", met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="*", choices=STORES, default=STORES)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=100_000, help="in a backlog, and the most keys")
    parser.add_argument("--base", metavar="REV", help="the commit to compare the plain drain with")
    options = parser.parse_args()
    options.tasks = options.jobs
    with tempfile.TemporaryDirectory() as name:
        for store in options.stores:
            yield from asyncio.run(report_each(measure(PARTS, store, Path(name), options)))
    with tempfile.TemporaryDirectory() as name:
        yield from (report(*line) for line in plain_drain(Path(name), options))


if __name__ == "__main__":
    run_benchmark(main)
