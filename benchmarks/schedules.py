"""What saved schedules cost. An idle scheduler with many is compared with one that has none.

python -m benchmarks.schedules
"""

import argparse
import asyncio
import contextlib
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import psutil

from aqworker import App
from benchmarks.reporting import report, run_benchmark
from benchmarks.servers import CountedPostgres, MeasuredRedis, SqliteFile
from tests.support.processes import WorkerProcess, environment

MOST_RATIO = 1.5
LONGEST_DELAY = 2.0

app = App("schedules")


@app.task(name="report")
async def daily_report(tenant: int) -> None: ...


STORES = {"redis": MeasuredRedis, "postgres": CountedPostgres, "sqlite": SqliteFile}


class Usage(NamedTuple):
    cpu: float
    """The scheduler's seconds so far."""
    requests: int

    @classmethod
    def of(cls, server, beat):
        # psutil counts in ticks of 10 ms, which is more than an idle scheduler uses in a second.
        threads = Path(f"/proc/{beat.pid}/task").glob("*/schedstat")
        cpu = sum(int(each.read_text().split()[0]) for each in threads) / 1e9
        return cls(cpu, server.requests() if server.requests else 0)


@contextlib.asynccontextmanager
async def scheduler(server, log):
    command = ["-A", "benchmarks.schedules", "beat"]
    process = WorkerProcess(command, log, environment(broker_url=server.url))
    try:
        await process.logs("\nready\n")
        yield psutil.Process(process.pid)
    finally:
        process.kill_with_descendants()


async def save(count, moment):
    """Save schedules that tick every day at the time of that moment."""
    cron = f"{moment.second} {moment.minute} {moment.hour} * * *"
    for first in range(0, count, 100):
        tenants = range(first, min(first + 100, count))
        await asyncio.gather(
            *(app.schedules.save(f"tenant-{n}", daily_report.call(n), cron=cron) for n in tenants)
        )


async def queued():
    return (await app.queues.stats("default"))["default"].ready


async def until_queued(count):
    deadline = time.monotonic() + 120
    while (so_far := await queued()) < count:
        assert time.monotonic() < deadline, f"only {so_far:,} of {count:,} ticks were sent"
        await asyncio.sleep(0.02)


async def idle(servers, beats, options):
    """Both schedulers are watched over the same seconds, so the machine's load is the same."""
    await asyncio.sleep(options.idle / 5)
    before = list(map(Usage.of, servers, beats))
    await asyncio.sleep(options.idle)
    after = list(map(Usage.of, servers, beats))
    for label, unit, (none, many) in (
        ("CPU", "ms/s", [1000 * (b.cpu - a.cpu) for a, b in zip(before, after, strict=True)]),
        (
            "requests",
            "a second",
            [b.requests - a.requests for a, b in zip(before, after, strict=True)],
        ),
        ("memory", "MB", [options.idle * each.memory_info().rss / 1e6 for each in beats]),
    ):
        if none:
            figures = f"{many / options.idle:.2f} against {none / options.idle:.2f} {unit}"
            text = f"idle {label} with {options.schedules:,} is {many / none:.2f} times that with 0"
            yield f"{text} ({figures})", many <= MOST_RATIO * none


async def all_at_once(count, seconds_to_save):
    moment = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=2 * seconds_to_save + 3)
    await save(count, moment)
    await asyncio.sleep(moment.timestamp() - time.time())
    await until_queued(count)
    took = time.time() - moment.timestamp()
    await asyncio.sleep(1)
    sent = await queued()
    return f"{count:,} that fell due together made {sent:,} jobs in {took:.1f} s", sent == count


async def first_ticks(rounds=5):
    delays = []
    for _ in range(rounds):
        before, began = await queued(), time.monotonic()
        await app.schedules.save("new", daily_report.call(0), every=0.1)
        await until_queued(before + 1)
        delays.append(time.monotonic() - began)
        await app.schedules.delete("new")
        await asyncio.sleep(0.2)  # which makes the next save come just after a look at the store
    text = f"a new one had ticked within {max(delays):.2f} s, at worst of {rounds}"
    return text, max(delays) < LONGEST_DELAY


async def measure(empty, full, folder, options):
    app.conf.broker_url = full.url
    async with app:
        began = time.monotonic()
        await save(options.schedules, datetime.now(UTC) + timedelta(hours=12))
        seconds_to_save = time.monotonic() - began
    async with scheduler(empty, folder / "0.log") as one, scheduler(full, folder / "1.log") as two:
        lines = [line async for line in idle((empty, full), (one, two), options)]
        async with app:
            lines.append(await all_at_once(options.schedules, seconds_to_save))
            lines.append(await first_ticks())
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--idle", type=float, default=20, help="seconds to watch the schedulers")
    options = parser.parse_args()
    for store in options.stores:
        with tempfile.TemporaryDirectory() as name:
            folder, kind = Path(name), STORES[store]
            with kind(folder / "empty") as empty, kind(folder / "full") as full:
                for text, met in asyncio.run(measure(empty, full, folder, options)):
                    yield report(f"{store}: {text}", met)


if __name__ == "__main__":
    run_benchmark(main)
