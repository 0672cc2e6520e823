"""A million tasks, with failures and dropped connections: does anything keep growing?"""

import argparse
import asyncio
import contextlib
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil

from aqworker import App, Retry, current_job
from benchmarks.reporting import run_benchmark
from benchmarks.servers import DurablePostgres
from tests.support.census import true_stats
from tests.support.processes import WorkerProcess, environment
from tests.support.proxy import Proxy
from tests.support.servers import RabbitServer, RedisServer
from tests.support.waiting import until

ROUNDS = 100

app = App("soak", result_expires=1, dead_letter_expires=1, worker_lease=4)


@app.task(name="chore", retry=Retry(attempts=2, on=OSError, backoff=0.1))
async def chore(number: int) -> int:
    """Of every hundred, one fails for good and one is retried. Both hold a large local."""
    if number % 100 < 2 and current_job().attempt == 1:
        ballast = bytearray(2**20)
        raise (ValueError, OSError)[number % 100](len(ballast))
    return number


class Sample(NamedTuple):
    megabytes: float
    descriptors: int
    broker_megabytes: float


ALLOWED_GROWTH = Sample(1.05, 1.1, 1.25)
"""From the middle of the run to its end. A broker's size rises and falls as it compacts."""


def start_broker(kind, folder, stack):
    """Return the broker's URL, and a function that measures it in bytes."""

    def on_disk():
        sizes = []
        for path in (folder / "data").rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(path.stat().st_size)
        return sum(sizes)

    if kind == "sqlite":
        return f"sqlite:///{folder}/data/queue.db", on_disk
    if kind == "redis":
        server = stack.enter_context(RedisServer(folder))
        return server.url, lambda: server.call("INFO", "memory")["used_memory"]
    if kind == "postgres":
        # By default it vacuums once a minute, which is too seldom for the size to level off here.
        server = stack.enter_context(DurablePostgres(folder, autovacuum_naptime=1))
        return server.url, server.size
    server = RabbitServer(folder)
    server.configure("raft.wal_max_size_bytes = 8000000")  # or it fills 512 MB before it shrinks
    return stack.enter_context(server).url, on_disk


async def soak(kind, tasks, folder):
    async def left():
        stats = await true_stats(app)
        return stats.ready + stats.unacked + stats.delayed

    async def down_to(count):
        while await left() > count:
            assert worker.alive, worker.log[-2000:]
            await asyncio.sleep(0.05)

    async with contextlib.AsyncExitStack() as stack:
        url, measure = start_broker(kind, folder, stack)
        proxy = None if kind == "sqlite" else await stack.enter_async_context(Proxy(url))
        app.conf.update(broker_url=url, task_ignore_result=kind == "amqp")
        await stack.enter_async_context(app)
        env = environment(broker_url=proxy.url if proxy else url)
        command = ["-A", "benchmarks.soak", "run", "-E", "-l", "critical"]
        worker = WorkerProcess(command, folder / "worker.log", env)
        stack.callback(worker.kill)
        await worker.logs("\nready\n")
        process, samples, share = psutil.Process(worker.pid), [], tasks // ROUNDS
        for _ in range(ROUNDS):
            await app.enqueue_many(map(chore.call, range(share)))
            if proxy:
                await until(lambda: proxy.connections)
                proxy.cut()
            await down_to(0)
            samples.append(
                Sample(process.memory_info().rss / 1e6, process.num_fds(), measure() / 1e6)
            )
        stats = await until(app.control.inspect(timeout=10).stats)
        started = sum(each["total"]["chore"] for each in stats.values())
    return samples, started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brokers", nargs="+", default=["redis", "amqp", "postgres", "sqlite"])
    parser.add_argument("--tasks", type=int, default=1_000_000)
    options = parser.parse_args()
    for kind in options.brokers:
        with tempfile.TemporaryDirectory() as folder:
            samples, started = asyncio.run(soak(kind, options.tasks, Path(folder)))
        print(
            f"{kind}: {options.tasks:,} tasks, {started:,} runs. The most in each fifth of the run:"
        )
        yield started >= 0.99 * options.tasks
        for name, column in zip(Sample._fields, zip(*samples, strict=True), strict=True):
            fifths = [max(column[at : at + ROUNDS // 5]) for at in range(0, ROUNDS, ROUNDS // 5)]
            level = fifths[-1] <= getattr(ALLOWED_GROWTH, name) * max(fifths[1:3])
            cells = "".join(f"{each:8.0f}" for each in fifths)
            print(
                f"  {name.replace('_', ' '):18}{cells}  {'level' if level else 'GROWING'}",
                flush=True,
            )
            yield level


if __name__ == "__main__":
    run_benchmark(main)
