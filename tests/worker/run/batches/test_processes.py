"""Batches in threads, in pool processes, and in workers that die."""

import asyncio
import json
import signal

import pytest

from aqworker import JobState
from tests.conftest import _deployed
from tests.support.marks import ANY_STORE, EVERY_BROKER
from tests.support.waiting import lines, results, until, until_letters, until_state, until_stats

pytestmark = [ANY_STORE, pytest.mark.slow]
APP = "tests.support.batched"


@pytest.fixture
async def batched(conf, log, monkeypatch):
    monkeypatch.setenv("DIARY", str(log))
    async with _deployed("batched", conf) as module:
        yield module


async def send(batched, task, words):
    return await batched.app.enqueue_many(map(batched.app.tasks[task].call, words.split()))


async def ends_of(jobs):
    ends = await asyncio.gather(*(job.result(90) for job in jobs), return_exceptions=True)
    return " ".join(each.type if isinstance(each, Exception) else each for each in ends)


@pytest.mark.parametrize("task", ["in_pool", "in_thread"])
async def test_a_plain_function_fails_only_its_bad_items(batched, app, task, caplog):
    async with batched.app.worker(worker_concurrency=1):
        jobs = await send(batched, task, "a raise b return c")
        jobs.append(await app.send(task, [7]))
        assert await ends_of(jobs) == "A ValueError B KeyError C InvalidArgument"
    errors = [each.task_id for each in caplog.records if each.levelname == "ERROR"]
    assert sorted(errors) == sorted(job.id for job in jobs[1::2])


@EVERY_BROKER
async def test_a_pool_of_one_process_fills_a_large_batch(batched):
    async with batched.app.worker(worker_concurrency=1):
        jobs = await batched.app.enqueue_many(map(batched.count.call, range(400)))
        assert await results(jobs) == [200] * 400


@pytest.mark.faults
async def test_an_item_that_kills_its_pool_process_fails_alone(batched):
    async with batched.app.worker(worker_concurrency=2, task_max_crashes=2):
        jobs = await send(batched, "in_pool", "a b exit c d e")
        assert await ends_of(jobs) == "A B WorkerLost C D E"
        assert [letter.id for letter in await until_letters(batched.app)] == [jobs[2].id]


@pytest.mark.faults
async def test_an_item_that_hangs_its_pool_process_fails_alone(batched):
    async with batched.app.worker(worker_concurrency=2):
        assert await ends_of(await send(batched, "timed", "a hang b")) == "A TimeLimitExceeded B"


@pytest.mark.faults
async def test_terminating_one_call_in_the_pool_spares_the_others(batched):
    async with batched.app.worker(worker_concurrency=1):
        hung, *others = await send(batched, "in_pool", "hang a b c d e")
        await until_state(hung, JobState.STARTED)
        await hung.revoke(terminate=True)
        assert await ends_of(others) == "A B C D E"
        await until_state(hung, JobState.REVOKED)


@pytest.mark.faults
async def test_a_killed_worker_loses_neither_running_nor_gathered_calls(batched, start_worker, log):
    first = await start_worker("-c", 1, app=APP, worker_lease=2)
    jobs = await send(batched, "on_loop", "hold a b c d e f g")
    await until(lambda: lines(log))
    await until_stats(batched.app, ready=0, unacked=8)
    first.signal(signal.SIGKILL)
    log.with_name(f"{log.name}.go").touch()
    jobs += await send(batched, "on_loop", "h i j k")
    await start_worker("-c", 1, app=APP, worker_lease=2)
    assert await ends_of(jobs) == "HOLD A B C D E F G H I J K"
    assert [len(json.loads(line)) for line in lines(log)] == [6, 6, 6]


@pytest.mark.faults
async def test_an_item_that_kills_its_worker_fails_alone(batched, start_worker):
    jobs = await send(batched, "on_loop", "a b exit c d e")
    terms = {"app": APP, "worker_lease": 2, "task_max_crashes": 1, "wait": False}
    for _ in range(2):
        assert await (await start_worker("-c", 1, **terms)).exit_status(60) == 3
    await start_worker("-c", 1, **terms)
    assert await ends_of(jobs) == "A B WorkerLost C D E"
