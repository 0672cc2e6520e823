"""Whether a fan-in's time and stored bytes grow in step with its members.

    python -m benchmarks.fan_in

The bytes are what the server holds just before the last member ends, less what it began with.
"""

import asyncio
import statistics
import sys
import tempfile
import time

from aqworker import App, group
from benchmarks.reporting import run_benchmark
from benchmarks.servers import DurablePostgres, MeasuredRedis

SIZES = (1_000, 3_000, 10_000)
ROUNDS = 3
TOLERANCE = 1.5


async def measure(server, size):
    app = App(broker=server.url)
    ended = []

    @app.task
    async def member(number: int) -> int:
        ended.append(number)
        if len(ended) == size:
            while (await app.queues.stats("default"))["default"].unacked > 1:
                await asyncio.sleep(0.001)
            stored.append(server.size() - empty)
        return number

    @app.task
    async def check(numbers: list[int]) -> bool:
        return numbers == list(range(size))

    server.clear()
    empty, stored = server.size(), []
    async with app, app.worker():
        started = time.perf_counter()
        job = await group(map(member.call, range(size))).then(check).enqueue()
        if not await job.result(300):
            sys.exit("the results were not in order")
        return time.perf_counter() - started, stored[0]


def grows_in_step(server):
    per_member = []
    asyncio.run(measure(server, SIZES[0]))  # loads the scripts and the code
    for size in SIZES:
        rounds = [asyncio.run(measure(server, size)) for _ in range(ROUNDS)]
        seconds, stored = map(statistics.median, zip(*rounds, strict=True))
        per_member.append((seconds / size, stored / size))
        print(
            f"{size:6,} members: {seconds:5.2f} s, {stored / 1e6:5.2f} MB; "
            f"each {seconds / size * 1e6:4.0f} µs, {stored / size:4.0f} bytes"
        )
    ratios = [large / small for small, large in zip(per_member[0], per_member[-1], strict=True)]
    print("per member, largest against smallest: time x{:.2f}, bytes x{:.2f}".format(*ratios))
    return max(ratios) <= TOLERANCE


def main():
    for label, kind in (("Redis", MeasuredRedis), ("PostgreSQL", DurablePostgres)):
        print(label)
        with tempfile.TemporaryDirectory() as folder, kind(folder) as server:
            yield grows_in_step(server)


if __name__ == "__main__":
    run_benchmark(main)
