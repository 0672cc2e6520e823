"""Workflows that take longer than `result_expires`."""

import asyncio

import pytest

from aqworker import StepFailure, TaskFailed, current_job, group
from aqworker.config.units import DAY
from tests.support.waiting import until, until_letters, until_state, until_stats

pytestmark = [pytest.mark.slow, pytest.mark.on("sqlite", "redis", also=["postgres"])]


@pytest.fixture
def app(make_app):
    return make_app(result_expires=0.7)


@pytest.fixture
def gate():
    return asyncio.Event()


@pytest.fixture
def late(app, gate):
    @app.task
    async def late(number: int) -> int:
        await gate.wait()
        return 1 // number

    return late


@pytest.fixture
def total(app):
    @app.task
    async def total(numbers: list[int]) -> int:
        return sum(numbers)

    return total


@pytest.fixture
def outlive_results(double):
    """Wait until a result that is stored now has expired."""

    async def outlive():
        await until_state(await double.enqueue(0), "UNKNOWN")

    return outlive


async def test_a_group_keeps_its_results_until_it_ends_and_then_lets_them_expire(
    app, double, late, total, gate, outlive_results
):
    async with app.worker():
        job = await group(
            double.call(1),
            group(double.call(2), double.call(3).then(double), group([]).then(total)),
            group(double.call(4), double.call(5)).then(total),
            group(double.options(unique="same").call(6) for _ in range(2)),
            double.options(id="chosen").call(7),
            late.call(1),
        ).enqueue()
        await asyncio.gather(*(member.result(10) for member in job.members[:-1]))
        await outlive_results()
        progress = await job.progress()
        gate.set()
        assert (progress.done, progress.total) == (8, 9)
        assert await job.result(10) == [2, [4, 12, 0], 18, [12, 12], 14, 1]
        for member in (job.members[0], job.members[2], job.members[4], job.members[5]):
            await until_state(member, "UNKNOWN")
        assert (await job.progress()).done == 9


async def test_members_that_fail_are_revoked_or_are_purged_count_as_ended(
    app, double, late, gate, outlive_results
):
    unserved = double.options(queue="unserved")
    async with app.worker(queues=["default"]):
        job = await group(
            double.call(1).then(double.options(expires=0.001)).then(double),
            double.options(countdown=60).call(1),
            unserved.call(1).then(double),
            late.call(1),
        ).enqueue()
        await job.members[1].revoke()
        await app.queues.purge("unserved")
        await until_state(job.members[0], "FAILURE")
        await outlive_results()
        states = [(await member.status()).state for member in job.members[:-1]]
        gate.set()
        assert states == ["FAILURE", "REVOKED", "FAILURE"]
        await until_state(job.members[0], "UNKNOWN")


async def test_a_fan_in_and_a_chain_outlast_their_early_results(
    app, double, late, total, gate, outlive_results
):
    async with app.worker():
        inner = group(double.call(1), double.call(2)).then(total)
        job = await group(inner, double.call(1).then(late), late.call(1)).then(total).enqueue()
        await outlive_results()
        progress = (await job.status()).progress
        gate.set()
        assert (progress.done, await job.result(10)) == (1, 7)


async def test_late_members_neither_revive_a_failed_fan_in_nor_repeat_its_error_task(
    app, late, total, gate, outlive_results
):
    told = []

    @app.task
    async def fail() -> int:
        raise ValueError

    @app.task
    async def alert(failure: StepFailure) -> None:
        told.append(failure.type)

    async with app.worker():
        revived = await group(fail.call(), late.call(1)).then(total).enqueue()
        await group(fail.call(), late.call(0)).on_error(alert).enqueue()
        with pytest.raises(TaskFailed):
            await revived.result(10)
        await until(lambda: told)
        await outlive_results()
        gate.set()
        await until_letters(app, 3)
        await outlive_results()
    assert (told, (await revived.status()).state) == (["ValueError"], "UNKNOWN")


@pytest.mark.on("redis")
async def test_all_that_a_workflow_needs_outlasts_a_member_that_sleeps_for_months(
    app, double, total, late, gate, raw_redis
):
    @app.task
    async def hibernate() -> int:
        await current_job().sleep("winter", "100d")
        return 0

    @app.task
    async def alert(failure: StepFailure) -> None: ...

    inner = group(double.call(1), hibernate.call(), late.call(1)).then(total).on_error(alert)
    after = group(double.call(2), double.call(3).then(double))
    chain = group(inner, late.call(1)).then(total).then(after)
    app.conf.result_expires = "1h"
    async with app.worker():
        job = await group(double.call(4), chain, late.call(1)).enqueue()
        await until_stats(app, waiting=1, ready=0, unacked=3)
        gate.set()  # these members end after everything has been prolonged
        await until_stats(app, ready=0, unacked=0)
    store = app.backend().store
    assert min([await store.time_left(member.id) for member in job.members]) > 129 * DAY
    shared = [*raw_redis.scan_iter("*:join:*"), *raw_redis.scan_iter("*gathering:*")]
    days = [raw_redis.ttl(key) / DAY for key in shared if b":kept:" not in key]
    assert (len(days), min(days) > 129) == (9, True)


@pytest.mark.on("redis")
async def test_the_members_of_a_group_prolong_what_they_share_only_once(app, double, monkeypatch):
    @app.task
    async def hibernate() -> None:
        await current_job().sleep("winter", "100d")

    prolonged, store = [], type(app.backend().store)
    prolong = store.prolong

    async def counted(self, ttl, entries, joins=()):
        prolonged.extend(entries)
        await prolong(self, ttl, entries, joins)

    monkeypatch.setattr(store, "prolong", counted)
    async with app.worker():
        await group([double.call(1)] * 30 + [hibernate.call()] * 30).enqueue()
        await until_stats(app, waiting=30, ready=0, unacked=0)
    assert 30 <= len(prolonged) <= 60
