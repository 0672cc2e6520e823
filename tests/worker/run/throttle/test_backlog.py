"""A backlog under a `rate_limit`, which is far more than the worker can hold, on real brokers."""

import time

import pytest

from aqworker import Limit, Queue
from tests.support.marks import ANY_STORE, WITH_AND_WITHOUT_STORE
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def declare(app, rate_limit, **options):
    started = {}

    @app.task(name="paced", rate_limit=rate_limit, ignore_result=True, **options)
    async def paced(number: int) -> None:
        started[number] = time.monotonic()

    return paced, started


@WITH_AND_WITHOUT_STORE
async def test_a_backlog_starts_by_priority_and_then_in_order(app):
    app.conf.update(task_queues=[Queue("default", priorities=2)])
    paced, started = declare(app, "50/s")
    await app.enqueue_many([paced.call(n) for n in range(20, 260)])
    await app.enqueue_many([paced.options(priority=1).call(n) for n in range(20)])
    async with app.worker(worker_coroutines=2, worker_prefetch_multiplier=1):
        await until(lambda: len(started) == 260)
    assert list(started) == list(range(260))
    assert started[259] - started[0] > 258 / 50


async def test_a_backlog_beyond_the_horizon_keeps_its_order_when_the_limit_is_raised(app):
    paced, started = declare(app, "5/s")
    jobs = await app.enqueue_many([paced.call(n) for n in range(300)])
    async with app.worker(worker_coroutines=2):
        await until(lambda: len(started) >= 10)
        await jobs[100].revoke()
        await app.control.rate_limit("paced", "200/s")
        await until(lambda: len(started) == 299, timeout=40)
    assert list(started) == [n for n in range(300) if n != 100]


async def test_the_batches_of_a_backlog_start_in_order(app):
    seen = []

    @app.batch_task(size=5, wait=0.2, rate_limit="10/s")
    async def paced(numbers: list[int]) -> None:
        seen.extend(numbers)

    await app.enqueue_many([paced.call(n) for n in range(250)])
    async with app.worker(worker_coroutines=2):
        await until(lambda: len(seen) == 250)
    assert seen == list(range(250))


@ANY_STORE
async def test_a_backlog_of_keyed_jobs_starts_in_order(app):
    paced, started = declare(app, "50/s", limit=Limit(concurrency=1000))
    await app.enqueue_many([paced.call(n) for n in range(200)])
    async with app.worker(worker_coroutines=2):
        await until(lambda: len(started) == 200)
    assert list(started) == list(range(200))


@ANY_STORE
async def test_a_tenant_takes_turns_with_a_backlog_that_was_there_first(app):
    paced, started = declare(app, "20/s")
    await app.enqueue_many([paced.options(fair_by="large").call(n) for n in range(700)])
    async with app.worker(worker_coroutines=2):
        await until(lambda: len(started) >= 50)
        await app.enqueue_many([paced.options(fair_by="small").call(-n) for n in range(1, 11)])
        await until(lambda: -10 in started)
    order = list(started)
    assert order[order.index(-1) :: 2][:10] == list(range(-1, -11, -1))
    large = [n for n in order if n >= 0]
    assert large == list(range(len(large)))
