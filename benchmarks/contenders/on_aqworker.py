"""aqworker, with its default settings."""

import contextlib

import tally

from aqworker import App

app = App(broker=tally.URL, namespace=tally.NAME)


async def noop(number: int) -> int:
    return tally.tick(number)


async def nap(number: int) -> int:
    return await tally.nap(number)


def pooled(number: int) -> int:
    return tally.tick(number)


def burn(number: int) -> int:
    return tally.burn(number)


task = app.task(globals()[tally.WORK], ignore_result=not tally.KEEP_RESULTS)


@contextlib.asynccontextmanager
async def connect():
    async with app:
        yield task.enqueue


if __name__ == "__main__":
    tally.main_async(connect)
