"""Does PostgreSQL hold up where queues on it are known to fail? Each line is a ratio in one run.

python -m benchmarks.postgres
"""

import argparse
import asyncio
import contextlib
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path

import asyncpg

from aqworker import App, Settings
from benchmarks.race.contenders import AQWORKER_ON_POSTGRES
from benchmarks.race.turns import Turn, backlog
from benchmarks.reporting import report, run_benchmark
from benchmarks.servers import DurablePostgres
from tests.support.postgres import PgBouncer
from tests.support.processes import WorkerProcess, environment
from tests.support.servers import RedisServer

WRITERS = 32
PROBES = 50
START_TARGET = 0.25
_WARM_UP = 20

app = App("postgres")


@app.task(name="stamp")
async def stamp() -> float:
    return time.monotonic()


@contextlib.asynccontextmanager
async def deployment(database, **settings):
    """Point the app at these servers, and give a connection to the application's database."""
    database.clear()
    database.call("CREATE TABLE orders (id bigserial PRIMARY KEY, item text)")
    database.call("CREATE TABLE audit (id bigserial PRIMARY KEY, note text)")
    app.conf.update(**vars(Settings(**settings)))
    async with app, connection_to(database) as connection:
        yield connection


@contextlib.asynccontextmanager
async def connection_to(database):
    connection = await asyncpg.connect(database.url)
    try:
        yield connection
    finally:
        await connection.close()


@contextlib.asynccontextmanager
async def worker(folder, settings, *options):
    command = ["-A", "benchmarks.postgres", "run", *options]
    process = WorkerProcess(command, folder / "worker.log", environment(**settings))
    try:
        await process.logs("\nready\n")
        yield
    finally:
        process.kill()


def after_idling(database, tasks):
    """Let a worker's sessions plan for empty tables, and then drain a backlog with them."""
    with Turn(AQWORKER_ON_POSTGRES, database.url, tasks, results=True) as turn:
        turn.send(0, 1)
        turn.start_worker()
        turn.wait(1)
        database.call("VACUUM ANALYZE")
        turn.send(1, _WARM_UP, callers=1, pause=0.1)
        turn.wait(_WARM_UP)
        turn.signal_workers(signal.SIGSTOP)  # so that the drain does not share the cores
        turn.fill(_WARM_UP)
        turn.signal_workers(signal.SIGCONT)
        return turn.drain(workers=0, first=_WARM_UP)


def drains(database, folder, options):
    def rate(drain):
        database.clear()
        return drain()["rate"]

    def through(url):
        return backlog(AQWORKER_ON_POSTGRES._replace(scale=1), url, True, options.tasks)

    def pooled():
        with PgBouncer(folder / "pgbouncer", database) as pooler:
            return through(pooler.url)

    ways = {
        "usual": lambda: through(database.url),
        "after idling on empty tables": lambda: after_idling(database, options.tasks),
        "through PgBouncer": pooled,
    }
    rounds = [{way: rate(drain) for way, drain in ways.items()} for _ in range(options.rounds)]
    rates = {way: statistics.median(each[way] for each in rounds) for way in ways}
    usual = rates.pop("usual")
    for way, each in rates.items():
        text = f"Drain {way}: {each:,.0f} tasks/s, {each / usual:.0%} of the usual {usual:,.0f}"
        yield text, each > usual * 2 / 3


async def commit_rates(database, folder, settings, rounds):
    """Return the commits a second with a task, and with a plain second INSERT in its place."""

    async def with_task(connection):
        await stamp.options(transaction=connection).enqueue()

    async def with_insert(connection):
        await connection.execute("INSERT INTO audit (note) VALUES ($1)", "x" * 100)

    async def write(connection, second, end):
        commits = 0
        while time.monotonic() < end:
            async with connection.transaction():
                await connection.execute("INSERT INTO orders (item) VALUES ($1)", "book")
                await second(connection)
            commits += 1
        return commits

    async def rate(second, seconds=1.5):
        end = time.monotonic() + seconds
        return sum(await asyncio.gather(*(write(each, second, end) for each in writers))) / seconds

    async with (
        deployment(database, **settings),
        worker(folder, settings),
        contextlib.AsyncExitStack() as stack,
    ):
        writers = [await stack.enter_async_context(connection_to(database)) for _ in range(WRITERS)]
        await rate(with_task, 0.3)  # each session compiles the functions
        rates = [(await rate(with_task), await rate(with_insert)) for _ in range(rounds)]
    return map(statistics.median, zip(*rates, strict=True))


async def waits(database, folder, settings, *, with_ids):
    """Return the seconds from each commit until its task started on an idle worker."""
    async with deployment(database, **settings) as connection, worker(folder, settings):
        committed = {}
        for number in range(PROBES):
            await asyncio.sleep(random.uniform(0, 0.2))
            chosen = {"id": f"probe-{random.random()}-{number}"} if with_ids else {}
            async with connection.transaction():
                job = await stamp.options(transaction=connection, **chosen).enqueue()
            committed[job] = time.monotonic()
        return [await job.result(30) - at for job, at in committed.items()]


async def relay_rates(database, folder, settings, tasks, *, with_ids):
    """Return the rates at which one relay, and `enqueue_many` itself, fill a queue."""

    async def send(queue, **joined):
        for first in range(0, tasks, 1000):
            ids = [f"{queue}-{first + number}" if with_ids else None for number in range(1000)]
            calls = [stamp.options(queue=queue, id=id).call() for id in ids]
            await app.enqueue_many(calls, **joined)

    async def waiting():
        return await connection.fetchval("SELECT count(*) FROM aqworker.outbox")

    async with deployment(database, **settings) as connection:
        async with connection.transaction():
            await send("relayed", transaction=connection)
        started = time.monotonic()
        await send("direct")
        direct = tasks / (time.monotonic() - started)
        async with worker(folder, settings, "-Q", "unused"):
            started, before = time.monotonic(), await waiting()
            assert before, "it was over before it could be timed"
            while await waiting():
                assert time.monotonic() < started + 120, "the outbox did not drain"
                await asyncio.sleep(0.05)
            return before / (time.monotonic() - started), direct


def transactions(database, folder, options):
    with RedisServer(folder / "redis") as redis:
        alone = {"broker_url": database.url}
        beside = {"broker_url": redis.url, "outbox_url": database.url}
        for name, settings in (("PostgreSQL", alone), ("Redis", beside)):
            ours, plain = asyncio.run(commit_rates(database, folder, settings, options.rounds))
            text = f"{ours:,.0f}/s with a task, {ours / plain:.0%} of {plain:,.0f}/s with an INSERT"
            yield f"{name}, commits of {WRITERS} writers: {text}", True
            redis.call("FLUSHALL")

        # On a PostgreSQL broker, only jobs with a chosen id or a unique key are relayed.
        paths = [
            ("PostgreSQL", alone, False),
            ("PostgreSQL, with ids", alone, True),
            ("Redis", beside, False),
        ]
        for name, settings, with_ids in paths:
            times = asyncio.run(waits(database, folder, settings, with_ids=with_ids))
            median, longest = 1000 * statistics.median(times), 1000 * max(times)
            text = f"{name}, commit to start: median {median:.0f} ms, longest {longest:.0f} ms"
            yield text, max(times) < START_TARGET
        for name, settings, with_ids in paths[1:]:
            relayed, direct = asyncio.run(
                relay_rates(database, folder, settings, options.tasks, with_ids=with_ids)
            )
            share = f"{relayed / direct:.0%} of enqueue_many's {direct:,.0f}"
            yield f"{name}, one relay: {relayed:,.0f} tasks/s, {share}", True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tasks", type=int, default=50_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, DurablePostgres(folder) as database:
        for measures in (drains, transactions):
            for text, met in measures(database, Path(folder), options):
                yield report(text, met)


if __name__ == "__main__":
    run_benchmark(main)
