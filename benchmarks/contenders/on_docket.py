"""docket."""

import contextlib
from datetime import timedelta

import docket
import tally

KEPT = timedelta(days=1 if tally.KEEP_RESULTS else 0)
queue = docket.Docket(tally.NAME, f"{tally.URL}?max_connections=1000", execution_ttl=KEPT)


async def noop(number: int) -> int | None:
    tally.tick(number)
    return number if tally.KEEP_RESULTS else None


@contextlib.asynccontextmanager
async def connect():
    async with queue:
        yield lambda number: queue.add(noop)(number)


async def work():
    async with queue:
        queue.register(noop)
        async with docket.Worker(queue, concurrency=tally.concurrency(100)) as worker:
            await worker.run_forever()


if __name__ == "__main__":
    tally.main_async(connect, work)
