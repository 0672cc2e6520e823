"""When a batch runs, and what becomes of the calls that wait for it."""

import asyncio
from dataclasses import dataclass

import pytest

from aqworker import JobState, TaskRevoked, current_job, group
from aqworker.drivers.broker import MAX_LOOKAHEAD
from tests.support.census import true_stats
from tests.support.marks import ANY_STORE, EVERY_BROKER
from tests.support.waiting import results, until, until_state, until_stats

pytestmark = [ANY_STORE, pytest.mark.slow]


@dataclass
class Event:
    number: int


@pytest.fixture
def declare(app, ran):
    """Declare a batch task that doubles numbers, and adds each batch to `ran`."""

    async def double(numbers: list[int]) -> list[int]:
        ran.append(numbers)
        return [2 * each for each in numbers]

    return lambda size, wait="1m", **options: app.batch_task(
        double, name="double", size=size, wait=wait, **options
    )


async def until_gathered(worker, count):
    await until(lambda: len(worker.parts.held_runs.reserved()) == count)


@EVERY_BROKER
async def test_a_batch_fills_beyond_the_prefetch_window_and_each_call_has_its_result(app, ran):
    @app.batch_task(size=30, wait="1m")
    async def record(events: list[Event]) -> list[str]:
        ran.append(events)
        return [job.id for job in current_job().batch]

    async with app.worker(worker_coroutines=1):
        jobs = await app.enqueue_many(record.call(Event(n)) for n in range(60))
        assert await results(jobs) == [job.id for job in jobs]
    assert ran == [[Event(n) for n in range(start, start + 30)] for start in (0, 30)]
    await until_stats(app, ready=0, unacked=0)


async def test_a_batch_that_is_not_full_runs_after_its_wait(app, declare, ran):
    double = declare(100, wait=0.2)
    jobs = await app.enqueue_many(map(double.call, [1, 2, 3]))
    async with app.worker():
        assert await results(jobs) == [2, 4, 6]
    assert ran == [[1, 2, 3]]


async def test_a_job_does_not_expire_for_want_of_company(app, declare):
    double = declare(100)
    async with app.worker():
        assert await (await double.options(expires=1.5).enqueue(1)).result(10) == 2


@EVERY_BROKER
async def test_gathered_calls_hold_up_no_other_task_and_go_back_at_shutdown(
    app, declare, echo, ran
):
    double = declare(21)
    async with app.worker(worker_coroutines=1, worker_prefetch_multiplier=1) as worker:
        jobs = await app.enqueue_many(map(double.call, range(20)))
        assert await (await echo.enqueue("through")).result(10) == "through"
        await until_gathered(worker, 20)
    await until_stats(app, ready=20, unacked=0)
    async with app.worker():
        jobs.append(await double.enqueue(20))
        assert await results(jobs) == list(range(0, 42, 2))
    assert len(ran) == 1


async def test_calls_are_acknowledged_only_after_their_batch(app):
    go = asyncio.Event()

    @app.batch_task(size=3, wait="1m")
    async def hold(numbers: list[int]) -> None:
        current_job().progress(1, 2)
        await go.wait()

    async def all_show_progress():
        return all([(await job.status()).progress for job in jobs])

    async with app.worker(task_acks_late=False) as worker:
        jobs = await app.enqueue_many(map(hold.call, range(3)))
        await until(all_show_progress)
        await until_stats(app, ready=0, unacked=3)
        active = (await app.control.inspect().active())[worker.hostname]
        assert [each["id"] for each in active] == [job.id for job in jobs]
        worker.stop(cold=True)
    go.set()
    async with app.worker():
        assert await results(jobs) == [None] * 3


@pytest.mark.parametrize("how", ["pause", "cancel_consumer"])
async def test_a_worker_that_leaves_a_queue_gives_gathered_calls_back(app, declare, ran, how):
    double = declare(4)
    async with app.worker() as worker:
        jobs = await app.enqueue_many(map(double.call, range(3)))
        await until_gathered(worker, 3)
        await (app.queues.pause if how == "pause" else app.control.cancel_consumer)("default")
        await until_stats(app, ready=3, unacked=0)
        await (app.queues.resume if how == "pause" else app.control.add_consumer)("default")
        assert await results([*jobs, await double.enqueue(3)]) == [0, 2, 4, 6]
    assert len(ran) == 1


async def test_a_revoked_call_leaves_the_batch_that_is_gathering(app, declare, ran):
    double = declare(3)
    async with app.worker() as worker:
        kept, revoked = await app.enqueue_many(map(double.call, [1, 2]))
        await until_gathered(worker, 2)
        await revoked.revoke()
        assert await results([kept, await double.enqueue(3), await double.enqueue(4)]) == [2, 6, 8]
    assert ran == [[1, 3, 4]]
    assert (await revoked.status()).state is JobState.REVOKED


async def test_terminating_one_call_runs_the_others_again_without_it(app, ran):
    @app.batch_task(size=3, wait="1m")
    async def hold(numbers: list[int]) -> list[int]:
        ran.append(numbers)
        if 1 in numbers:
            await asyncio.Event().wait()
        return [job.attempt for job in current_job().batch]

    async with app.worker():
        first, second, third = await app.enqueue_many(map(hold.call, range(3)))
        await until_state(second, JobState.STARTED)
        await second.revoke(terminate=True)
        assert await results([first, third]) == [1, 1]
        with pytest.raises(TaskRevoked):
            await second.result(10)
    assert ran == [[0, 1, 2], [0, 2]]


async def test_large_items_run_in_smaller_batches_within_the_byte_budget(app, ran):
    @app.batch_task(size=1000, wait="1m")
    async def store(texts: list[str]) -> None:
        ran.append(len(texts))

    jobs = await app.enqueue_many(store.call("x" * 100_000) for _ in range(24))
    async with app.worker(worker_prefetch_bytes=1_100_000):
        await results(jobs)
    assert ran == [6] * 4


async def test_calls_are_steps_of_workflows_and_of_durable_jobs(app, declare, echo, ran):
    double = declare(3)

    @app.task
    async def parent() -> int:
        return await current_job().run("child", double.call(5))

    async with app.worker():
        fanned = await group([double.call(1), echo.call(2).then(double)]).then(echo).enqueue()
        assert await results([fanned, await parent.enqueue()]) == [[2, 4], 10]
    assert sorted(*ran) == [1, 2, 5]


async def test_each_call_has_its_own_events(app, declare):
    double, seen = declare(2), {}
    async with app.events.subscribe() as events, app.worker(worker_send_task_events=True):
        jobs = await app.enqueue_many(map(double.call, [1, 2]))
        async with asyncio.timeout(10):
            while sum(map(len, seen.values())) < 6:
                if (event := await anext(events))["type"] != "task-sent" and "uuid" in event:
                    seen.setdefault(event["uuid"], []).append(event["type"])
    assert seen == {job.id: ["task-received", "task-started", "task-succeeded"] for job in jobs}


@EVERY_BROKER
async def test_the_prefetch_narrows_again_after_a_batch(app, declare, ran):
    double, permits = declare(100), asyncio.Semaphore(0)

    @app.task
    async def hold() -> None:
        ran.append("began")
        await permits.acquire()

    jobs = await app.enqueue_many(map(double.call, range(100)))
    await app.enqueue_many(hold.call() for _ in range(60))
    async with app.worker(worker_coroutines=1, worker_shutdown_timeout=0):
        await results(jobs)
        await until(lambda: "began" in ran)
        assert (await true_stats(app, "default")).ready >= 60 - 2 - MAX_LOOKAHEAD
        for _ in range(50):
            permits.release()
        await until(lambda: ran.count("began") == 51)
        await until_stats(app, ready=8, unacked=2)
