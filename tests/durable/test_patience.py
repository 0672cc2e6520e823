"""Work that a durable task has started and does not await, beside a wait."""

import asyncio
import contextlib
import contextvars
import itertools
import re

import pytest

from aqworker import JobState, current_job
from aqworker.durable import patience
from tests.support.marks import ANY_STORE
from tests.support.waiting import result_of, until, until_state

pytestmark = [ANY_STORE, pytest.mark.slow]

PATIENCE = 0.05


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr(patience, "PATIENCE", PATIENCE)


@pytest.fixture
def short_rests(monkeypatch):
    """However many tries a slow machine needs, they follow one another soon."""
    monkeypatch.setattr(patience, "rest_after", lambda _: 4 * PATIENCE)


async def heartbeat():
    while True:
        await current_job().emit(".")
        await asyncio.sleep(0.02)


async def beside(work, wait):
    async with asyncio.TaskGroup() as tasks:
        background = tasks.create_task(work())
        result = await wait
        background.cancel()
    return result


async def unattended(work, wait):
    background = asyncio.create_task(work())
    try:
        return await wait
    finally:
        if not current_job().is_suspending:
            background.cancel()


@pytest.mark.usefixtures("short_rests")
@pytest.mark.parametrize("start", [beside, unattended])
async def test_a_wait_ends_if_it_depends_on_work_that_a_suspension_has_cut_short(
    app, caplog, start
):
    async def ask():
        job = current_job()
        await asyncio.sleep(3 * PATIENCE if "ask is still at work" in caplog.text else 3600)
        await job.step("reply", app.job(job.id).signal, "answer", 42)

    @app.task
    async def consult():
        return await start(ask, current_job().wait_for("answer")), current_job().attempt

    assert await result_of(app, consult) == (42, 1)
    assert "ask is still at work outside any step" in caplog.text


@pytest.mark.usefixtures("short_rests")
@pytest.mark.on("sqlite")
async def test_such_work_ends_although_other_waits_keep_waking_the_job(app):
    async def ask():
        await asyncio.sleep(8 * PATIENCE)
        await app.job(current_job().id).signal("answer", 42)

    async def poll():
        job, names = current_job(), map(str, itertools.count())
        while True:
            with contextlib.suppress(TimeoutError):
                return await job.wait_for(next(names), signal="answer", timeout=3 * PATIENCE)

    @app.task
    async def consult():
        return await beside(ask, poll())

    assert await result_of(app, consult) == 42


@pytest.mark.on("sqlite")
async def test_a_job_with_a_heartbeat_is_suspended_again_and_still_takes_its_signal(
    app, monkeypatch, caplog
):
    tries = []

    def rest_after(seconds):
        tries.append(seconds)
        return 4 * PATIENCE if len(tries) == 1 else 3600

    monkeypatch.setattr(patience, "rest_after", rest_after)

    @app.task
    async def beating():
        return await beside(heartbeat, current_job().wait_for("end"))

    async with app.worker():
        job = await beating.enqueue()
        await until(lambda: re.search(r"woken in 3,[56]\d\d s", caplog.text))
        await until_state(job, JobState.WAITING)
        await job.signal("unrelated")
        await until(lambda: caplog.text.count("heartbeat is still at work outside any step") > 1)
        await job.signal("end", 1)
        assert await job.result(10) == 1
    assert tries == [PATIENCE, 4 * PATIENCE]


def test_endless_work_holds_a_slot_for_hours_in_a_year(monkeypatch):
    monkeypatch.undo()
    tries = [patience.PATIENCE * patience.GROWTH**n for n in range(7)]
    assert sum(map(patience.rest_after, tries)) > 2 * 365 * 24 * 3600
    assert sum(tries) < 8 * 3600


@pytest.mark.on("sqlite")
@pytest.mark.parametrize("limit", ["time_limit", "soft_time_limit"])
async def test_a_heartbeat_does_not_use_up_a_time_limit(app, monkeypatch, caplog, limit):
    monkeypatch.setattr(patience, "GROWTH", 1000)

    @app.task(**{limit: 6})
    async def beating():
        return await beside(heartbeat, current_job().wait_for("end"))

    async with app.worker():
        job = await beating.enqueue()
        await until(lambda: "will not be woken for that work" in caplog.text)
        await job.signal("end", 1)
        assert await job.result(10) == 1


@pytest.mark.on("sqlite")
async def test_work_in_a_context_of_its_own_does_not_delay_a_suspension(app, monkeypatch):
    monkeypatch.setattr(patience, "PATIENCE", 3600)

    @app.task
    async def beating():
        beats = asyncio.create_task(asyncio.Event().wait(), context=contextvars.Context())
        try:
            await current_job().wait_for("end")
        finally:
            beats.cancel()

    async with app.worker():
        await until_state(await beating.enqueue(), JobState.WAITING)
