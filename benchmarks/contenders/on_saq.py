"""saq."""

import contextlib

import saq
import tally

queue = saq.Queue.from_url(tally.URL, name=tally.NAME)
KEPT = 86_400 if tally.KEEP_RESULTS else -1


async def noop(context, *, number):
    return tally.tick(number)


@contextlib.asynccontextmanager
async def connect():
    yield lambda number: queue.enqueue("noop", number=number, ttl=KEPT)
    await queue.disconnect()


async def work():
    await saq.Worker(queue, [noop], concurrency=tally.concurrency(20)).start()


if __name__ == "__main__":
    tally.main_async(connect, work)
