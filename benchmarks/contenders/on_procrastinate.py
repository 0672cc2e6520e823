"""procrastinate, on psycopg. It keeps no results, but it keeps each job's row and its events."""

import contextlib

import procrastinate
import tally

connector = procrastinate.PsycopgConnector(conninfo=tally.URL, min_size=1, max_size=1)
app = procrastinate.App(connector=connector)


@app.task(name="noop")
async def noop(number):
    return tally.tick(number)


@contextlib.asynccontextmanager
async def connect():
    async with app.open_async():
        if not await app.check_connection_async():
            await app.schema_manager.apply_schema_async()
        yield lambda number: noop.defer_async(number=number)


async def fill(batches):
    async with connect():
        for numbers in batches:
            await noop.batch_defer_async(*({"number": number} for number in numbers))


async def work():
    async with app.open_async():
        await app.run_worker_async(concurrency=10)


if __name__ == "__main__":
    tally.main_async(connect, work, fill)
