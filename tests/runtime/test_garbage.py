import asyncio
import contextlib
import gc
import os

import pytest

from aqworker.runtime.garbage import skip_futile_collections
from aqworker.runtime.timing import spawn, stop
from tests.support.waiting import until


@contextlib.asynccontextmanager
async def skipping():
    """Give the usual threshold, which the service must leave behind."""
    thresholds, service = gc.get_threshold(), spawn(skip_futile_collections())
    try:
        yield thresholds[0]
    finally:
        await stop(service)
    assert gc.get_threshold() == thresholds


async def keep_making_batches(usual):
    while True:
        batch = [[] for _ in range(4 * usual)]
        del batch
        await asyncio.sleep(0)


async def test_collections_that_find_nothing_are_skipped_but_only_for_a_while():
    async with skipping() as usual:
        work = spawn(keep_making_batches(usual))
        try:
            await until(lambda: gc.get_threshold()[0] > usual)
        finally:
            await stop(work)
        await until(lambda: gc.get_threshold()[0] == usual)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_fork_gets_the_usual_threshold_back():
    async with skipping() as usual:
        work = spawn(keep_making_batches(usual))
        try:
            while gc.get_threshold()[0] == usual:  # not `until`, so that the rest cannot end first
                await asyncio.sleep(0.005)
            if (pid := os.fork()) == 0:
                os._exit(gc.get_threshold()[0] != usual)
        finally:
            await stop(work)
    assert (await asyncio.to_thread(os.waitpid, pid, 0))[1] == 0


async def test_collections_that_find_garbage_are_not_skipped():
    async with skipping() as usual:
        for _ in range(10):
            for _ in range(2):
                cycle = []
                cycle.append(cycle)
                del cycle
                gc.collect(0)
            await asyncio.sleep(0.03)
            assert gc.get_threshold()[0] == usual
