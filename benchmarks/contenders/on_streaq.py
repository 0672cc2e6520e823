"""streaq."""

import contextlib

import streaq
import tally

worker = streaq.Worker(tally.URL, queue_name=tally.NAME, concurrency=tally.concurrency(32))


@worker.task(name="noop", silent=True, ttl=86_400 if tally.KEEP_RESULTS else 0)
async def noop(number: int) -> int:
    return tally.tick(number)


@contextlib.asynccontextmanager
async def connect():
    async with worker:
        yield noop.enqueue


if __name__ == "__main__":
    tally.main_async(connect, worker.run_async)
