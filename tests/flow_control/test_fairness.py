"""Keys take turns, and keyed jobs share a worker's slots with the broker's tasks."""

import asyncio

import pytest

from aqworker import Limit
from tests.support.marks import ANY_STORE, EVERY_STORE
from tests.support.waiting import results, until

pytestmark = [ANY_STORE, pytest.mark.slow]


@EVERY_STORE
@pytest.mark.parametrize("option", ["fair_by", "limit_key"])
async def test_a_small_tenant_does_not_wait_for_a_large_ones_backlog(app, option):
    runs = []

    @app.task(limit=Limit(concurrency=10) if option == "limit_key" else None)
    async def work(tenant: str) -> None:
        runs.append(tenant)

    await app.enqueue_many([work.call("large").options(**{option: "large"})] * 300)
    small = await app.enqueue_many([work.call("small").options(**{option: "small"})] * 3)
    async with app.worker(worker_coroutines=2):
        await results(small)
    assert runs[:8].count("small") == 3


async def test_a_lone_key_may_use_every_slot(app):
    everyone = asyncio.Barrier(8)

    @app.task
    async def meet() -> None:
        await everyone.wait()

    async with app.worker(worker_coroutines=8):
        await results(await app.enqueue_many([meet.call().options(fair_by="only")] * 16))


@pytest.mark.parametrize("slots", [1, 2, 8])
async def test_two_backlogs_share_the_slots_though_only_one_is_keyed(app, slots):
    runs = []

    @app.task(ignore_result=True)
    async def work(kind: str) -> None:
        runs.append(kind)
        # A backlog slows as it goes, so that it outlasts a stall of the other one's server.
        await asyncio.sleep(max(0.02, runs.count(kind) ** 2 / 20_000))

    await app.enqueue_many([work.call("plain")] * 200)
    await app.enqueue_many([work.call("keyed").options(fair_by="a")] * 200)
    async with app.worker(worker_coroutines=slots):
        await until(lambda: min(runs.count("plain"), runs.count("keyed")) >= 3 * slots)
    assert max(runs.count("plain"), runs.count("keyed")) < 200


@pytest.mark.parametrize("limit", [Limit(concurrency=1), Limit(rate="50/s")], ids=repr)
async def test_limited_jobs_keep_their_slot_while_ordinary_tasks_are_queued(app, limit):
    """Only the first ordinary task ever ends, so no slot comes free after its own."""
    first_may_end, begun, runs = asyncio.Event(), [], []

    @app.task(ignore_result=True)
    async def ordinary(number: int) -> None:
        begun.append(number)
        await (asyncio.Event() if number else first_may_end).wait()

    @app.task(limit=limit)
    async def limited(number: int) -> None:
        runs.append(number)

    await app.enqueue_many(map(ordinary.call, range(50)))
    async with app.worker(worker_coroutines=4, worker_shutdown_timeout=0.01) as worker:
        await until(lambda: len(begun) == 4)
        jobs = await app.enqueue_many(map(limited.call, range(10)))
        await until(lambda: worker.parts.held_runs.slots["inline"].kept)
        first_may_end.set()
        await results(jobs)
        await until(lambda: len(begun) == 5)  # the slot has gone back
    assert runs == [*range(10)]


async def test_a_single_slot_is_shared_by_time_and_not_by_starts(app):
    runs = []

    @app.task(ignore_result=True)
    async def ordinary() -> None:
        runs.append("ordinary")
        await asyncio.sleep(0.5)

    @app.task(limit=Limit(concurrency=1))
    async def limited() -> None:
        runs.append("limited")

    await app.enqueue_many([ordinary.call()] * 20)
    async with app.worker(worker_coroutines=1, worker_shutdown_timeout=0.01):
        await until(lambda: runs)
        await results(await app.enqueue_many([limited.call()] * 10))
    assert runs.count("ordinary") < 8


async def test_a_job_that_is_sent_by_name_comes_under_its_tasks_limit(make_app):
    sender, app, running, seen = make_app(), make_app(), set(), []

    @app.task(name="new", aliases=["old"], limit=Limit(concurrency=1))
    async def single(number: int) -> None:
        running.add(number)
        await asyncio.sleep(0.005)
        seen.append(len(running))
        running.remove(number)

    jobs = [await sender.send(name, [n]) for n, name in enumerate(["new", "old"] * 5)]
    async with app.worker():
        await results(jobs)
    assert seen == [1] * 10
