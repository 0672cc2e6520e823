"""Limits that tasks share by name, and tasks that are told to slow down."""

import asyncio
import time
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from aqworker import App, ImproperlyConfigured, Limit, RateLimited, Retry, TaskFailed, current_job
from tests.support.marks import ANY_STORE, EVERY_STORE
from tests.support.waiting import results, until, until_state, until_stats


@EVERY_STORE
async def test_tasks_with_one_name_share_a_concurrency_across_queues(app):
    running, seen = set(), []

    async def work() -> None:
        running.add(id := current_job().id)
        await asyncio.sleep(0.005)
        seen.append(len(running))
        running.remove(id)

    one = app.task(work, name="one", limit=Limit(concurrency=1, name="api"))
    two = app.task(work, name="two", queue="other", limit=Limit(concurrency=1, name="api"))
    jobs = await app.enqueue_many([one.call(), two.call()] * 5)
    async with app.worker():
        await results(jobs)
    assert seen == [1] * 10


@ANY_STORE
async def test_tasks_with_one_name_share_a_rate_and_take_turns(app):
    async def now() -> float:
        return time.monotonic()

    limit = Limit(rate="40/s", name="api")
    one, two = (app.task(now, name=name, limit=limit) for name in ("one", "two"))
    jobs = await app.enqueue_many([one.call()] * 10 + [two.call()] * 10)
    began = time.monotonic()
    async with app.worker():
        starts = await results(jobs)
    assert max(starts) - began > 19 / 40
    order = "".join("ab"[n // 10] for n in sorted(range(20), key=starts.__getitem__))
    assert 3 <= order[:10].count("a") <= 7, order


@ANY_STORE
async def test_a_rate_holds_for_jobs_that_a_rate_limit_has_kept_waiting(app):
    starts = []

    @app.task(limit=Limit(rate="20/s"), rate_limit="1/h")
    async def call() -> None:
        starts.append(time.monotonic())

    jobs = await app.enqueue_many([call.call()] * 10)
    async with app.worker():
        await until_stats(app, ready=0, unacked=9)
        freed = time.monotonic()
        await app.control.rate_limit(call.name, 0)
        await results(jobs)
    assert starts[-1] - freed > 6 / 20  # the last two may still have had their own starts


@ANY_STORE
async def test_rate_limited_holds_back_the_jobs_that_wait_for_a_rate_limit(app):
    starts = []

    @app.task(limit=Limit(concurrency=5), rate_limit="2/s")
    async def call() -> None:
        starts.append(time.monotonic())
        raise RateLimited(600)

    await app.enqueue_many([call.call()] * 2)
    async with app.worker():
        await until(lambda: starts)
        await until_stats(app, ready=2, unacked=0)
    assert len(starts) == 1


@ANY_STORE
async def test_a_job_that_waits_for_its_rate_limit_leaves_the_permit_to_others(app):
    limit, runs = Limit(concurrency=1, name="api"), []

    async def note(name: str) -> None:
        runs.append(name)

    slow = app.task(note, name="slow", limit=limit, rate_limit="1/h")
    quick = app.task(note, name="quick", limit=limit, rate_limit="50/s")
    await app.enqueue_many(map(slow.call, ["slow", "never"]))
    jobs = await app.enqueue_many(quick.call(str(n)) for n in range(10))
    async with app.worker():
        await results(jobs)
    assert [name for name in runs if name != "slow"] == [*map(str, range(10))]


def test_an_ambiguous_limit_is_refused_where_it_is_declared():
    app, unnamed = App(), Limit(rate="10/s")
    app.task(asyncio.sleep, name="first", limit=unnamed)
    with pytest.raises(ImproperlyConfigured, match=r"first and second have the same Limit.*name="):
        app.task(asyncio.sleep, name="second", limit=unnamed)
    app.task(asyncio.sleep, name="equal", limit=Limit(rate="10/s"))

    app.task(asyncio.sleep, name="chat", limit=Limit(rate="10/s", name="llm"))
    app.task(asyncio.sleep, name="respelt", limit=Limit(rate="600/m", name="llm"))
    with pytest.raises(ImproperlyConfigured, match=r"'llm' has different terms.* chat.* embed"):
        app.task(asyncio.sleep, name="embed", limit=Limit(rate="20/s", name="llm"))
    assert set(app.tasks) == {"first", "equal", "chat", "respelt"}


@EVERY_STORE
async def test_rate_limited_holds_back_its_limit_and_key_and_nothing_else(app):
    limit = Limit(concurrency=5, name="api")

    @app.task(limit=limit)
    async def refused() -> None:
        raise RateLimited("1h")

    @app.task(limit=limit)
    async def other() -> None: ...

    async with app.worker():
        await until_state(await refused.options(limit_key="a").enqueue(), "RETRY")
        await until_stats(app, ready=1, unacked=0)
        held = await other.options(limit_key="a").enqueue()
        await results([await other.options(limit_key="b").enqueue(), await other.enqueue()])
        await until_stats(app, ready=2, unacked=0)
        assert (await held.status()).state == "PENDING"


@ANY_STORE
@pytest.mark.parametrize("limit", [Limit(concurrency=1), None], ids=repr)
async def test_rate_limited_spends_no_attempt(app, limit):
    runs = []

    @app.task(limit=limit, retry=Retry(attempts=1))
    async def call(name: str) -> int:
        runs.append((name, time.monotonic()))
        if name == "first" and len(runs) < 4:
            raise RateLimited(0.05)
        return current_job().attempt

    jobs = await app.enqueue_many([call.call("first"), call.call("second")])
    async with app.worker():
        assert await results(jobs) == [1, 1]
    firsts = [at for name, at in runs if name == "first"]
    assert firsts[-1] - firsts[0] > 0.05 * (len(firsts) - 1) - 0.01
    assert limit is None or [name for name, _ in runs] == ["first"] * 4 + ["second"]


@ANY_STORE
async def test_a_step_that_is_rate_limited_runs_again_and_earlier_steps_do_not(app):
    runs = []

    async def step(name: str) -> None:
        runs.append(name)
        if runs == ["one", "two"]:
            raise RateLimited(0.01)

    @app.task(limit=Limit(concurrency=1))
    async def job() -> int:
        await current_job().step("one", step, "one")
        await current_job().step("two", step, "two")
        return current_job().attempt

    async with app.worker():
        assert await (await job.enqueue()).result(10) == 1
    assert runs == ["one", "two", "two"]


@pytest.mark.on("sqlite")
async def test_retry_after_is_read_as_a_server_sends_it(app):
    @app.task
    async def refused(header: str | None) -> None:
        raise RateLimited(header)

    in_an_hour = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    async with app.worker():
        for header in " 3600 ", in_an_hour:
            await until_state(await refused.enqueue(header), "RETRY")
        await until_stats(app, delayed=2)
        (listed,) = (await app.control.inspect(timeout=20).scheduled()).values()
        with pytest.raises(TaskFailed, match=r"RateLimited: the delay must be .* not None"):
            await (await refused.enqueue(None)).result(10)
    waits = [datetime.fromisoformat(each["eta"]).timestamp() - time.time() for each in listed]
    assert waits == pytest.approx([3600, 3600], abs=60)


@ANY_STORE
async def test_a_batch_that_is_rate_limited_runs_again_whole(app):
    batches = []

    @app.batch_task(size=3, wait="1m")
    async def record(items: list[int]) -> None:
        batches.append((sorted(items), {job.attempt for job in current_job().batch}))
        if len(batches) == 1:
            raise RateLimited(0.01)

    async with app.worker():
        await results(await app.enqueue_many(map(record.call, range(3))))
    assert batches == [([0, 1, 2], {1})] * 2


@pytest.mark.on("sqlite")
async def test_a_retry_after_of_zero_still_slows_the_job_down(app):
    @app.task
    async def refused() -> None:
        raise RateLimited("0")

    async with app.worker():
        await refused.enqueue()
        await until_stats(app, delayed=1)
