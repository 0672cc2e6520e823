"""aqworker, with its default settings."""

import asyncio
import contextlib
from dataclasses import astuple

import tally

from aqworker import App, current_job

app = App(broker=tally.URL, namespace=tally.NAME)


async def noop(number: int) -> int:
    return tally.tick(number)


async def nap(number: int) -> int:
    return await tally.nap(number)


async def same(number: int) -> int:
    return number


async def stepped(number: int) -> int:
    job = current_job()
    number = await job.step("first", noop, number)
    return await job.step("third", same, await job.step("second", same, number))


def pooled(number: int) -> int:
    return tally.tick(number)


def burn(number: int) -> int:
    return tally.burn(number)


task = app.task(globals()[tally.WORK], ignore_result=not tally.KEEP_RESULTS)


@contextlib.asynccontextmanager
async def connect():
    async with app:
        yield task.enqueue


async def fill(batches):
    async with app:
        for numbers in batches:
            await app.enqueue_many(map(task.call, numbers))


async def until_settled():
    """Wait until nothing is left on the broker, and each result is stored."""
    async with app:
        while any(astuple((await app.queues.stats("default"))["default"])):
            await asyncio.sleep(0.05)
    if tally.KEEP_RESULTS and tally.URL.startswith("redis"):
        import redis

        with redis.from_url(tally.URL) as client:
            records = client.mget(client.keys(f"{tally.NAME}:job:*"))
        assert sum(b'"SUCCESS"' in record for record in records) == tally.TASKS
    if tally.KEEP_RESULTS and tally.URL.startswith("postgres"):
        import psycopg

        query = "SELECT count(*) FROM aqworker.entries WHERE ns = %s AND body LIKE %s"
        with psycopg.connect(tally.URL) as client:
            (stored,) = client.execute(query, [tally.NAME, b'%"SUCCESS"%']).fetchone()
        assert stored == tally.TASKS


if __name__ == "__main__":
    tally.main_async(connect, until_settled, fill)
