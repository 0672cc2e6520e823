"""aqworker with its default settings. Run this file to fill the queue."""

import asyncio

import tally

from aqworker import App

app = App(broker=tally.URL, namespace=tally.NAME)


@app.task(ignore_result=not tally.KEEP_RESULTS)
async def noop(number: int) -> None:
    tally.tick(number)


async def fill():
    await app.enqueue_many(noop.call(number) for number in range(tally.TOTAL))


if __name__ == "__main__":
    asyncio.run(fill())
