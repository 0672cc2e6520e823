"""The ceiling: the least that each trial's work needs, with no queue library around it.

A message is only the task's number. Nothing is retried, leased, validated or recovered.
"""

import asyncio
import importlib
import os

import tally


def burn():
    """Two processes split the tasks between them, with no broker."""
    for number in range(bool(os.fork()), tally.TASKS, 2):
        tally.burn(number)


async def nap():
    """As many coroutines as the worker has slots take the tasks in turn, with no broker."""

    async def slot():
        for number in numbers:
            await tally.nap(number)

    numbers = iter(range(tally.TASKS))
    await asyncio.gather(*(slot() for _ in range(tally.concurrency(1))))


if __name__ == "__main__":
    if tally.WORK == "burn":
        burn()
    elif tally.WORK == "nap":
        tally.main_async(None, nap)
    else:
        server = importlib.import_module(f"bare.{tally.URL.partition(':')[0]}")
        tally.main_async(server.connect, server.work, getattr(server, "fill", None))
