"""Deleting a stored result."""

import asyncio

import pytest

from aqworker import InvalidArgument, JobState, ResultUnavailable, current_job, group
from aqworker.client import following
from aqworker.client.status_writer import StatusUpdate
from tests.support.marks import BOTH_STORES, WITH_AND_WITHOUT_STORE
from tests.support.waiting import until, until_state, until_stats

pytestmark = WITH_AND_WITHOUT_STORE


async def test_a_forgotten_job_reads_as_unknown_and_its_dead_letter_stays(app, echo):
    @app.task
    async def fail() -> None:
        raise OSError("private")

    async with app.worker():
        kept, done, failed = await echo.enqueue(1), await echo.enqueue(2), await fail.enqueue()
        await asyncio.gather(*(j.result(20) for j in (kept, done, failed)), return_exceptions=True)
    for job in (done, failed, done):
        await job.forget()
        status = await job.status()
        assert (status.state, status.failure) == (JobState.UNKNOWN, None)
        with pytest.raises(ResultUnavailable, match="forgotten"):
            await job.result()
    assert await kept.result() == 1
    assert [letter.id for letter in await app.dead_letters.list()] == [failed.id]


async def test_a_group_is_forgotten_whole_or_not_at_all(app, echo):
    async with app.worker():
        job = await group([echo.call(1), group([echo.options(countdown=3600).call(2)])]).enqueue()
        await job.members[0].result(20)
    with pytest.raises(InvalidArgument, match="has not ended"):
        await job.forget()
    assert [each.state for each in await job.status()] == ["SUCCESS", "PENDING"]
    await job.revoke()
    await job.forget()
    assert [each.state for each in await job.status()] == ["UNKNOWN", "UNKNOWN"]
    assert (await job.progress()).done == 2


async def test_a_job_that_is_revoked_and_forgotten_neither_runs_nor_comes_back(app, note, ran):
    job = await note.enqueue("revoked")
    await job.revoke()
    await job.forget()
    async with app.worker():
        await (await note.enqueue("later")).result(20)
    await until_stats(app, ready=0, unacked=0)
    assert (ran, (await job.status()).state) == (["later"], "UNKNOWN")


@BOTH_STORES
async def test_a_chosen_id_and_a_unique_key_stay_free_and_a_later_job_keeps_its_result(app, echo):
    store, same = app.backend().store, echo.options(id="report", unique="key")
    async with app.worker():
        first = await same.enqueue("first result")
        pending = await following.read(store, first.id)
        await first.result(20)
        await app.job("report").forget()
        await app._client.session().status_writer.write([StatusUpdate(pending)])  # a late write
        assert (await first.status()).state == "UNKNOWN"
        assert b"first result" not in await store.read("report")
        second = await same.enqueue("second")
        await second.result(20)
    await first.forget()
    assert await second.result() == "second"


@BOTH_STORES
async def test_a_fan_in_still_gets_a_result_that_has_been_forgotten(app, echo):
    gate, ids = asyncio.Event(), asyncio.Queue()

    @app.task
    async def early() -> int:
        ids.put_nowait(current_job().id)
        return 1

    @app.task
    async def late() -> int:
        await gate.wait()
        return 2

    async with app.worker():
        job = await group([early.call(), late.call()]).then(echo).enqueue()
        member = app.job(await ids.get())
        await until_state(member, "SUCCESS")
        await member.forget()
        gate.set()
        assert await job.result(20) == [1, 2]


@pytest.mark.on("amqp+store")
async def test_a_redelivered_job_runs_again_only_if_a_workflow_needs_its_forgotten_result(
    proxy, make_app, rabbit_server
):
    gate, runs = asyncio.Event(), []

    async def hold(name: str) -> str:
        runs.append((name, current_job().id))
        await gate.wait()
        return name

    cut_off, other = make_app(), make_app(broker_url=rabbit_server.url)
    cut_off.task(hold, name="hold")
    task = other.task(hold, name="hold")
    async with cut_off.worker():
        await task.enqueue("alone")
        chain = await task.call("step").then(task).enqueue()
        await until(lambda: len(runs) == 2)
        jobs = [other.job(id) for _, id in runs]
        proxy.go_down()
        gate.set()
        for job in jobs:
            await until_state(job, "SUCCESS")
            await job.forget()
    async with other.worker():
        assert await chain.result(20) == "step"
        await until_stats(other, ready=0, unacked=0)
    assert sorted(name for name, _ in runs) == ["alone", "step", "step", "step"]
    assert [(await job.status()).state for job in jobs] == ["UNKNOWN", "UNKNOWN"]
