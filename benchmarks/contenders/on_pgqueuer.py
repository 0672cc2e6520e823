"""pgqueuer, on asyncpg. It keeps no results, but it logs each job's status in a table."""

import contextlib
import json

import asyncpg
import pgqueuer
import tally


@contextlib.asynccontextmanager
async def open_queries():
    """On one connection: with a pool, a hundred callers are slower than one."""
    connection = await asyncpg.connect(tally.URL)
    queries = pgqueuer.Queries(pgqueuer.AsyncpgDriver(connection))
    if not await queries.schema_is_installed():
        await queries.install()
    yield queries
    await connection.close()


@contextlib.asynccontextmanager
async def connect():
    async with open_queries() as queries:
        yield lambda number: queries.enqueue("noop", b"[%d]" % number)


async def fill(batches):
    async with open_queries() as queries:
        for numbers in batches:
            payloads = [b"[%d]" % number for number in numbers]
            await queries.enqueue(["noop"] * len(numbers), payloads, [0] * len(numbers))


async def work():
    async with asyncpg.create_pool(tally.URL, min_size=3, max_size=3) as pool:
        manager = pgqueuer.QueueManager(pgqueuer.Queries(pgqueuer.AsyncpgPoolDriver(pool)))

        @manager.entrypoint("noop")
        async def noop(job):
            tally.tick(*json.loads(job.payload))

        await manager.run(batch_size=2500)


if __name__ == "__main__":
    tally.main_async(connect, work, fill)
