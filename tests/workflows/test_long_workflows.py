"""Workflows that take longer than `result_expires`."""

import asyncio

import pytest

from aqworker import StepFailure, TaskFailed, group
from tests.support.waiting import until, until_letters, until_state

pytestmark = pytest.mark.on("sqlite", "redis", also=["postgres"])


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
        job = await double.enqueue(0)
        await job.result(10)
        await until_state(job, "UNKNOWN")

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
