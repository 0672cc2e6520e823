"""What all contenders share: the settings of a trial, the tasks' work, and the ways of sending.

Every task writes the time into its own place in a shared file, so the harness sees that each one
ran, whichever process ran it. Run a contender as `python on_x.py send FIRST END CALLERS [PAUSE]`.
Those on PostgreSQL also take `fill FIRST`, which sends the rest of the tasks in batches.
"""

import asyncio
import mmap
import os
import sys
import threading
import time
from pathlib import Path

URL = os.environ["BENCH_URL"]
NAME = os.environ["BENCH_NAME"]
KEEP_RESULTS = os.environ["BENCH_RESULTS"] == "1"
WORK = os.environ["BENCH_WORK"]
_BATCH = 1000


def _shared(name):
    with (Path(os.environ["BENCH_FOLDER"]) / name).open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


_ran, _sent = _shared("ran"), _shared("sent")
TASKS = len(_ran)


def tick(number):
    _ran[number] = time.monotonic()
    return number


def burn(number):
    end = time.thread_time() + 0.05
    while time.thread_time() < end:
        sum(range(1000))
    return tick(number)


async def nap(number):
    await asyncio.sleep(1)
    return tick(number)


def concurrency(usual):
    """A worker that is started with `work` takes another as its option."""
    return int(sys.argv[-1]) if sys.argv[1] == "work" and sys.argv[2:] else usual


def callers():
    return int(sys.argv[4])


def pause():
    return float((sys.argv[5:] or [0])[0])


def _order():
    return iter(range(*map(int, sys.argv[2:4]))), callers(), pause()


def main_async(connect, work=None, fill=None):
    """`connect` is an async context manager that gives the coroutine function which sends."""
    import uvloop

    async def send_all():
        numbers, callers, pause = _order()

        async def caller():
            for number in numbers:
                _sent[number] = time.monotonic()
                await send(number)
                if pause:
                    await asyncio.sleep(pause)

        async with connect() as send:
            await asyncio.gather(*(caller() for _ in range(callers)))

    def fill_all():
        firsts = range(int(sys.argv[2]), TASKS, _BATCH)
        return fill(range(first, min(first + _BATCH, TASKS)) for first in firsts)

    uvloop.run({"send": send_all, "fill": fill_all}.get(sys.argv[1], work)())


def main_sync(send):
    numbers, callers, pause = _order()

    def caller():
        for number in numbers:
            _sent[number] = time.monotonic()
            send(number)
            if pause:
                time.sleep(pause)

    threads = [threading.Thread(target=caller) for _ in range(callers)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
