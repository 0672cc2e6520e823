import asyncio
import time
from dataclasses import dataclass

import pytest

from aqworker import App, SignalRefused, TaskFailed, WouldDeadlock, current_job, group


@dataclass
class Approval:
    by: str


@pytest.fixture
def aqworker_app():
    return App("durable")


@pytest.fixture
def app(harness):
    return harness.app


@pytest.fixture
def review(app):
    @app.task(queue="reviews")
    async def review() -> str:
        try:
            return (await current_job().wait_for("approval", Approval, timeout="3d")).by
        except TimeoutError:
            return "nobody"

    return review


@pytest.fixture
def invert(app):
    @app.task(name="invert")
    async def invert(number: int) -> float:
        return 1 / number

    return invert


async def test_a_waiting_job_goes_on_at_a_signal_a_timeout_or_a_revocation(harness, review):
    jobs = told, approved, revoked, late = [await review.enqueue() for _ in range(4)]
    await harness.drain()
    assert {(await job.status()).state for job in jobs} == {"WAITING"}

    await told.signal("approval", Approval("Ada"))
    await revoked.revoke()
    await harness.signal(harness.enqueued(review)[1], "approval", Approval("Bo"))
    assert (await told.result(0), await approved.result(0)) == ("Ada", "Bo")
    assert (await revoked.status()).state == "REVOKED"

    await harness.advance("2d")
    assert (await late.status()).state == "WAITING"
    await harness.advance("1d")
    assert await late.result(0) == "nobody"
    assert [each.id for each in harness.enqueued()] == [job.id for job in jobs]
    with pytest.raises(SignalRefused):
        await harness.signal(late, "approval")


def test_a_plain_test_signals_a_job_that_has_not_started(harness, review):
    job = review.enqueue_sync()
    harness.signal_sync(job.id, "approval", {"by": "Ada"})
    assert job.result_sync(0) == "Ada"


async def test_advance_passes_sleeps_and_delays_in_order_to_the_very_end(app, harness):
    began, log = time.time(), []

    @app.task
    async def note(text: str) -> None:
        log.append((text, round((time.time() - began) / 60)))

    @app.task
    async def nap() -> None:
        for number in range(3):
            await current_job().sleep(f"nap {number}", "1h")
            await current_job().step(f"note {number}", note, "nap")

    job = await nap.enqueue()
    await note.options(countdown="90min").enqueue("delay")
    await harness.advance("3h")
    assert log == [("nap", 60), ("delay", 90), ("nap", 120), ("nap", 180)]
    assert (await job.status()).state == "SUCCESS"


async def test_children_are_listed_once_and_only_an_unhandled_failure_raises(app, harness, invert):
    @app.task
    async def parent(careful: bool) -> list[float]:
        job = current_job()
        halves = await job.run("both", group(invert.call(2), invert.call(4)))
        try:
            await job.run("zero", invert.call(0))
        except TaskFailed:
            if not careful:
                raise
        return halves

    job = await parent.enqueue(careful=True)
    await harness.drain()
    assert await job.result(0) == [0.5, 0.25]
    assert [each.args for each in harness.enqueued(invert)] == [(2,), (4,), (0,)]

    job = await parent.enqueue(careful=False)
    with pytest.raises(TaskFailed, match="ZeroDivisionError") as failed:
        await harness.drain()
    assert failed.value.job_id == job.id


async def test_a_failure_that_a_group_returns_does_not_raise(harness, invert):
    members = group([invert.call(0), invert.call(2)], return_exceptions=True)
    job = await invert.call(1).then(members).enqueue()
    await harness.drain()
    failure, half = await job.result(0)
    assert (failure.type, half) == ("ZeroDivisionError", 0.5)
    assert [each.args for each in harness.enqueued()] == [(1,), (0,), (2,)]


async def test_a_wait_for_a_waiting_job_says_what_would_wake_it(harness, review):
    job = await review.enqueue()
    await harness.drain()
    harness.timeout = 0.05
    with pytest.raises(WouldDeadlock, match=r"WAITING for the signal 'approval'.*harness\.signal"):
        await job.result()


async def test_advance_spends_no_real_time_on_a_heartbeat(app, harness, monkeypatch):
    monkeypatch.setattr("aqworker.durable.patience.PATIENCE", 0.01)
    runs = []

    @app.task
    async def beating():
        runs.append(1)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(asyncio.Event().wait())
            await current_job().wait_for("end")

    await beating.enqueue()
    await harness.advance("1 day")
    assert runs == [1]
