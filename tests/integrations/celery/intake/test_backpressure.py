"""A worker takes no more than it can start soon."""

import threading

import pytest

from aqworker import Limit
from aqworker.integrations.celery.intake.backpressure import Backpressure
from tests.support.celery_queues import depth, send_many
from tests.support.waiting import until

BOTH = pytest.mark.on("redis", also=["amqp"])
QUEUES = ["celery", "other"]


async def settled_depth(site):
    """Return the default queue's depth, once the intake has had further turns."""
    for turn in range(3):
        assert await site.get(await site.send("echo", turn, queue="other")) == turn
    return await depth(site)


@pytest.fixture
def released():
    yield (released := threading.Event())
    released.set()


@pytest.fixture
def grind(app, ran, released):
    @app.task(name="grind")
    def grind(value):
        ran.append(value)
        released.wait(60)


@BOTH
async def test_a_full_pool_leaves_its_queue_alone_and_holds_up_no_other(
    app, site, echo, grind, ran, released
):
    await send_many(site, "grind", range(40))

    async with site.worker(app, QUEUES, worker_pool="threads", worker_concurrency=2):
        try:
            await until(lambda: len(ran) == 2)
            assert await settled_depth(site) >= 25
        finally:
            released.set()
        await until(lambda: sorted(ran) == list(range(40)))


@BOTH
async def test_pool_tasks_behind_many_coroutines_do_not_drain_the_queue(
    app, site, echo, grind, ran, released
):
    await send_many(site, "echo", range(80))
    await send_many(site, "grind", range(80))

    async with site.worker(
        app, QUEUES, worker_pool="threads", worker_concurrency=1, worker_coroutines=100
    ):
        try:
            await until(lambda: ran)
            await until_depth_at_most(site, 80)
            assert await settled_depth(site) >= 30
        finally:
            released.set()
        await until(lambda: len(ran) == 80)


async def until_depth_at_most(site, most):
    async def reached():
        return await depth(site) <= most

    await until(reached)


@pytest.mark.on("redis", also=["amqp+store"])
@pytest.mark.parametrize("option", [{"limit": Limit(concurrency=1)}, {"rate_limit": "1/h"}])
async def test_tasks_that_are_held_back_do_not_drain_the_queue(
    app, site, echo, ran, opened, option
):
    @app.task(name="limited", **option)
    async def limited(value):
        ran.append(value)
        await opened.wait()

    await send_many(site, "limited", range(60))

    async with site.worker(app, QUEUES, worker_coroutines=3):
        await until(lambda: ran)
        try:
            assert await settled_depth(site) >= 30
            assert len(ran) == 1
        finally:
            opened.set()
        if "limit" in option:
            await until(lambda: sorted(ran) == list(range(60)))


@BOTH
async def test_a_batch_fills_beyond_the_prefetch_window(app, site):
    @app.batch_task(name="sizes", size=20, wait="10min")
    async def sizes(items: list[int]) -> list[int]:
        return [len(items)] * len(items)

    results = await send_many(site, "sizes", range(20))

    async with site.worker(app, worker_coroutines=2):
        assert {await site.get(each) for each in results} == {20}


@BOTH
async def test_several_workers_share_a_queue_and_run_each_task_once(app, site, hold, ran, opened):
    await send_many(site, "hold", range(60))

    async with (
        site.worker(app, hostname="a@test", worker_coroutines=2),
        site.worker(app, hostname="b@test", worker_coroutines=2),
    ):
        try:
            await until(lambda: len(ran) == 4)
            assert await depth(site) >= 40
        finally:
            opened.set()
        await until(lambda: len(ran) >= 60)

    assert sorted(ran) == list(range(60))


@pytest.mark.on("redis")
async def test_delayed_tasks_are_taken_many_at_a_time_however_small_the_pool(
    app, site, grind, monkeypatch
):
    sizes, count = [], Backpressure.count

    def spy(self, jobs):
        sizes.append(len(jobs := list(jobs)))
        count(self, jobs)

    monkeypatch.setattr(Backpressure, "count", spy)
    await send_many(site, "grind", range(60), countdown=3600)

    async with site.worker(app, worker_pool="threads", worker_concurrency=1, worker_coroutines=9):
        await until(lambda: sum(sizes) == 60)

    assert max(sizes) >= 10
