"""arq, polling every 10 ms."""

import contextlib
import functools

import arq
import tally

REDIS = arq.connections.RedisSettings.from_dsn(tally.URL)


async def noop(context, number):
    return tally.tick(number)


@contextlib.asynccontextmanager
async def connect():
    async with await arq.create_pool(REDIS) as pool:
        yield functools.partial(pool.enqueue_job, "noop")


async def work():
    kept, jobs = 86_400 if tally.KEEP_RESULTS else 0, tally.concurrency(100)
    worker = arq.Worker(
        [noop], redis_settings=REDIS, max_jobs=jobs, poll_delay=0.01, keep_result=kept
    )
    await worker.async_run()


if __name__ == "__main__":
    tally.main_async(connect, work)
