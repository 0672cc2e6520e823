"""What task events cost a worker, and whether a monitor's memory is flat over a million of them."""

import asyncio
import contextlib
import json
import logging
import statistics
import tempfile
import urllib.request
from pathlib import Path

import psutil

from aqworker import App
from benchmarks.race.contenders import AQWORKER
from benchmarks.race.turns import Turn
from benchmarks.reporting import run_benchmark
from benchmarks.servers import DurablePostgres
from tests.support.processes import WorkerProcess, environment
from tests.support.servers import RabbitServer, RedisServer, free_port
from tests.support.waiting import until

TASKS = 50_000
ROUNDS = 3
STRIDE = 10_000


@contextlib.contextmanager
def dashboard(url, namespace, folder):
    port, env = free_port(), environment(broker_url=url, namespace=namespace)
    process = WorkerProcess(["dashboard", "--port", port], folder / "dashboard.log", env)
    try:
        asyncio.run(process.logs("Watching"))
        yield process, f"http://127.0.0.1:{port}"
    finally:
        process.kill()


def drain_rates(url, folder):
    def drain(options="", watched=False):
        with Turn(AQWORKER.with_options(options), url, TASKS) as turn:
            turn.send(0, TASKS)
            if watched:
                turn.enter_context(dashboard(url, turn.name, folder))
            return turn.drain()["rate"]

    ways = {"off": ("", False), "on": ("-E", False), "watched by a dashboard": ("", True)}
    rounds = [{way: drain(*how) for way, how in ways.items()} for _ in range(ROUNDS)]
    return {way: statistics.median(each[way] for each in rounds) for way in ways}


async def memory_by_events(url, process, address):
    """Run tasks, of which one in fifty fails, and note the dashboard's size as it hears of them."""
    app = App(broker=url, namespace="memory", dead_letter_expires=1)

    @app.task(ignore_result=True)
    async def divide(number: int) -> float:
        return 1 / (number % 50)

    def counted():
        with urllib.request.urlopen(f"{address}/api/history") as response:
            return sum(task["succeeded"] + task["failed"] for task in json.load(response)["tasks"])

    sizes = {}
    async with app, app.worker():
        for done in range(STRIDE, 350_001, STRIDE):
            await app.enqueue_many(map(divide.call, range(STRIDE)))
            await until(lambda: asyncio.to_thread(lambda: counted() == done))  # noqa: B023
            sizes[3 * done] = psutil.Process(process.pid).memory_info().rss / 1e6
    return sizes


def main():
    logging.getLogger("aqworker").setLevel(logging.CRITICAL)
    servers = {"Redis": RedisServer, "RabbitMQ": RabbitServer, "PostgreSQL": DurablePostgres}
    for label, server_class in servers.items():
        with tempfile.TemporaryDirectory() as folder, server_class(folder) as server:
            rates = drain_rates(server.url, Path(folder))
        for way, rate in rates.items():
            print(f"{label}, events {way}: {rate:,.0f} tasks/s, {rate / rates['off']:.0%}")
        yield min(rates.values()) >= rates["off"] / 2

    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(folder) as server,
        dashboard(server.url, "memory", Path(folder)) as (process, address),
    ):
        sizes = asyncio.run(memory_by_events(server.url, process, address))
    early, late = sizes[300_000], sizes[max(sizes)]
    print(f"Dashboard: {early:.0f} MB after 300,000 events, {late:.0f} MB after {max(sizes):,}")
    yield late <= 1.1 * early


if __name__ == "__main__":
    run_benchmark(main)
