"""A table on asyncpg. The only worker reads it in the order of ids, and so needs no locks."""

import asyncio
import contextlib

import asyncpg
import tally

_BATCH = 5000
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS bare_jobs (number integer PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS bare_results (number integer PRIMARY KEY, result integer)
"""
_ADD_ONE = "INSERT INTO bare_jobs VALUES ($1)"
_ADD_AND_WAKE = f"WITH job AS ({_ADD_ONE}) SELECT pg_notify('bare', $1::text)"
_ADD = "INSERT INTO bare_jobs SELECT unnest($1::integer[])"
_READ = f"SELECT ARRAY(SELECT number FROM bare_jobs WHERE number > $1 ORDER BY 1 LIMIT {_BATCH})"
_ACK = "DELETE FROM bare_jobs WHERE number BETWEEN $1 AND $2"
_STORE_AND_ACK = f"""
    WITH acked AS ({_ACK}) INSERT INTO bare_results SELECT n, n FROM unnest($3::integer[]) n
"""


@contextlib.asynccontextmanager
async def _connection():
    connection = await asyncpg.connect(tally.URL)
    await connection.execute(_SCHEMA)
    yield connection
    await connection.close()


@contextlib.asynccontextmanager
async def connect():
    """Only a sender that pauses has a worker to wake."""

    def send(number):
        waiting[number] = stored = loop.create_future()
        has_waiting.set()
        return stored

    async def insert():
        while await has_waiting.wait():
            batch = dict(waiting)
            waiting.clear()
            has_waiting.clear()
            await connection.execute(_ADD, list(batch))
            for stored in batch.values():
                stored.set_result(None)

    loop, waiting, has_waiting = asyncio.get_running_loop(), {}, asyncio.Event()
    async with _connection() as connection, asyncio.TaskGroup() as group:
        if tally.callers() == 1:
            yield (await connection.prepare(_ADD_AND_WAKE if tally.pause() else _ADD_ONE)).fetch
        else:
            inserting = group.create_task(insert())
            yield send
            inserting.cancel()


async def fill(batches):
    async with _connection() as connection:
        for numbers in batches:
            await connection.execute(_ADD, list(numbers))


async def work():
    """One connection reads a batch while another settles the last. A notice carries its task."""

    async def settle():
        while numbers := await unsettled.get():
            if tally.KEEP_RESULTS:
                await writer.execute(_STORE_AND_ACK, numbers[0], numbers[-1], numbers)
            else:
                await writer.execute(_ACK, numbers[0], numbers[-1])

    def run(numbers):
        unsettled.put_nowait([tally.tick(number) for number in numbers])

    unsettled, last = asyncio.Queue(), -1
    async with _connection() as reader, _connection() as writer, asyncio.TaskGroup() as group:
        group.create_task(settle())
        await reader.add_listener("bare", lambda *notice: run([int(notice[-1])]))
        while numbers := await reader.fetchval(_READ, last):
            run(numbers)
            last = numbers[-1]
