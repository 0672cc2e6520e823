"""Does anything grow faster than the work? Each line compares a large case with a small one."""

import asyncio
import contextlib
import re
import tempfile
import time
from pathlib import Path

import psutil

from aqworker import App
from benchmarks.race.contenders import AQWORKER
from benchmarks.race.turns import Turn
from benchmarks.reporting import report, run_benchmark
from benchmarks.servers import DurablePostgres
from tests.support.processes import WorkerProcess, environment
from tests.support.servers import RabbitServer, RedisServer
from tests.support.waiting import until

MILLION = 1_000_000

app = App("growth", task_ignore_result=True)


@app.task(name="take")
async def take(payload: str = "") -> None:
    pass


@app.task(name="linger")
async def linger(payload: str) -> None:
    await asyncio.sleep(0.3)


@app.task(name="mirror", ignore_result=False)
async def mirror(payload: str) -> str:
    await asyncio.sleep(0.1)
    return payload


@app.task(name="mirror_in_pool", ignore_result=False, queue="pool")
def mirror_in_pool(payload: str) -> str:
    return payload


@contextlib.asynccontextmanager
async def worker(url, folder, *options):
    command = ["-A", "benchmarks.growth", "run", *options]
    process = WorkerProcess(command, folder / "worker.log", environment(broker_url=url))
    try:
        await process.logs("\nready\n")
        yield psutil.Process(process.pid)
    finally:
        process.kill()


@contextlib.contextmanager
def servers(folder):
    """Give the URL of each broker, by its name."""
    with (
        RedisServer(folder / "redis") as redis,
        RabbitServer(folder / "rabbitmq") as rabbit,
        DurablePostgres(folder / "postgres") as postgres,
    ):
        urls = {"Redis": redis.url, "RabbitMQ": rabbit.url, "PostgreSQL": postgres.url}
        yield urls | {"SQLite": f"sqlite:///{folder}/queue.db"}


async def fill(calls):
    calls = iter(calls)
    while share := [call for _, call in zip(range(10_000), calls, strict=False)]:
        await app.enqueue_many(share)


async def drain(url, folder, calls, queues=("default",)):
    """Return the rate, and the worker's greatest size in MB."""
    app.conf.broker_url = url
    async with app:
        await fill(calls)
        async with worker(url, folder, "-Q", ",".join(queues)) as process:
            (started, before), sizes = await progress(), []
            now, done = started, before
            assert done < len(calls), "it was over before it could be timed"
            while done < len(calls):
                assert now < started + 300, f"only {done:,} of {len(calls):,} tasks ran"
                await asyncio.sleep(0.05)
                sizes.append(process.memory_info().rss / 1e6)
                now, done = await progress()
            await app.control.shutdown()
            await until(lambda: process.status() == psutil.STATUS_ZOMBIE)
    return (done - before) / (now - started), max(sizes)


async def progress():
    (stats,) = (await app.control.inspect(timeout=30).stats()).values()
    return time.monotonic(), stats["total"].get("take", 0)


async def at_rest(url, folder, delayed=0, queues=1):
    """Return an idle worker's size in MB, and its share of a core in percent."""
    app.conf.broker_url = url
    names = ["default", *(f"q{number}" for number in range(1, queues))]
    async with app:
        await fill([take.options(countdown="1 day").call()] * delayed)
    async with worker(url, folder, "-Q", ",".join(names)) as process:
        await asyncio.sleep(1)
        process.cpu_percent()
        await asyncio.sleep(5)
        return process.memory_info().rss / 1e6, process.cpu_percent()


async def peak(url, folder, calls):
    """Return the most memory that a default worker has had, in MB, after draining a backlog."""

    async def drained():
        (stats,) = (await app.control.inspect(timeout=60).stats()).values()
        return sum(stats["total"].values()) >= len(calls)

    app.conf.update(broker_url=url, result_expires=1)
    async with app:
        for call in calls:
            await call.enqueue()
        async with worker(url, folder) as process:
            await until(drained, timeout=300)
            await asyncio.sleep(1)
            status = Path(f"/proc/{process.pid}/status").read_text()
            await app.control.shutdown()
            await until(lambda: process.status() == psutil.STATUS_ZOMBIE)
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


def in_workers(url, count):
    """Return the rate, and the workers' CPU per task."""
    with Turn(AQWORKER, url, 300_000) as turn:
        turn.send(0, turn.tasks)
        return turn.drain(workers=count).values()


def on_redis(folder):
    def run(measure, *arguments, **options):
        with RedisServer(folder / "redis") as server:
            return asyncio.run(measure(server.url, folder, *arguments, **options))

    few, small = run(drain, [take.call()] * (MILLION // 10))
    many, large = run(drain, [take.call()] * MILLION)
    yield f"Backlog of 100,000, a million: {few:,.0f}, {many:,.0f} tasks/s", many > 0.8 * few
    yield f"  the worker's memory: {small:.0f}, {large:.0f} MB", large < 1.2 * small

    (small, calm), (large, _) = run(at_rest), run(at_rest, delayed=MILLION)
    yield f"No delayed tasks, a million: {small:.0f}, {large:.0f} MB", large < 1.2 * small
    _, wide = run(at_rest, queues=50)
    yield f"Idle on 1 queue, on 50: {calm:.1f}%, {wide:.1f}% of a core", wide < 5

    costs = []
    for size, count in ((100, 100_000), (10_000, 40_000), (100_000, 6000), (MILLION, 1000)):
        rate, megabytes = run(drain, [take.call("x" * size)] * count)
        costs.append(1 / rate / (size + 5000))  # a task costs about as much as 5 kB do
        text = f"Payload of {size:,} B: {rate:,.0f} tasks/s, {rate * size / 1e6:,.0f} MB/s"
        yield f"{text}, in {megabytes:.0f} MB", costs[-1] < 2 * min(costs)

    queues = [f"q{number}" for number in range(50)]
    spread, _ = run(drain, [take.options(queue=queue).call() for queue in queues] * 2000, queues)
    yield f"1 queue, 50: {few:,.0f}, {spread:,.0f} tasks/s", spread > 0.7 * few

    with RedisServer(folder / "redis") as server:
        (alone, cpu), (shared, cpus) = in_workers(server.url, 1), in_workers(server.url, 8)
    yield f"1 worker, 8: {alone:,.0f}, {shared:,.0f} tasks/s", shared > 0.7 * alone
    yield f"  their CPU per task: {cpu:.0f}, {cpus:.0f} µs", cpus < 2 * cpu


def elsewhere(folder):
    calls = [take.call()]
    with DurablePostgres(folder / "postgres") as postgres:
        for name, url in (("SQLite", f"sqlite:///{folder}/full.db"), ("PostgreSQL", postgres.url)):
            few, _ = asyncio.run(drain(url, folder, calls * 50_000))
            many, _ = asyncio.run(drain(url, folder, calls * 500_000))
            rates = f"{few:,.0f}, {many:,.0f} tasks/s"
            yield f"{name}, backlog of 50,000, 500,000: {rates}", many > 0.7 * few
    with servers(folder) as urls:
        del urls["Redis"]
        for name, url in urls.items():
            _, share = asyncio.run(at_rest(url, folder))
            yield f"Idle on {name}: {share:.1f}% of a core", share < 5


def with_large_messages(folder):
    large = "x" * 7 * MILLION
    backlogs = {
        "that wait": [linger.call(large)] * 150,
        "after small ones": [take.call()] * 1000 + [linger.call(large)] * 150,
        "returned, half by the pool": [mirror.call(large), mirror_in_pool.call(large)] * 75,
    }
    with servers(folder) as urls:
        for name, url in urls.items():
            for text, calls in backlogs.items():
                megabytes = asyncio.run(peak(url, folder, calls))
                yield f"{name}, 150 messages of 7 MB {text}: {megabytes:.0f} MB", megabytes < 400


def main():
    with tempfile.TemporaryDirectory() as folder:
        for measures in (on_redis, elsewhere, with_large_messages):
            for text, level in measures(Path(folder)):
                yield report(text, level)


if __name__ == "__main__":
    run_benchmark(main)
