"""Workflows whose steps are delayed for longer than the store keeps an unfinished job."""

import time

import pytest

from aqworker import App, NotResumable, Retry, StepFailure, TaskFailed, current_job, group
from aqworker.config.units import DAY
from aqworker.drivers.sqlite.store.store import SqliteStore
from aqworker.formats import revocations
from aqworker.workflows.lifetimes import Lifetimes
from tests.support.workflow_steps import Steps

pytestmark = pytest.mark.slow


@pytest.fixture
def aqworker_app():
    return App("delays")


@pytest.fixture
def app(harness):
    return harness.app


@pytest.fixture
def steps(app):
    return Steps(app)


@pytest.fixture
def advance(app, harness):
    """Move the clock, and sweep the expired fan-ins as a worker would have by then."""

    async def advance(days):
        await harness.advance(days * DAY, check=False)
        with harness._reader._file.writing() as db:
            for table in ("joins", "results"):
                db.execute(f"DELETE FROM {table} WHERE expires < ?", [time.time()])

    return advance


@pytest.fixture
def nap(app):
    @app.task
    async def nap(days: int) -> int:
        await current_job().sleep("nap", days * DAY)
        return days

    return nap


def after(days, task):
    return task.options(countdown=days * DAY)


@pytest.mark.parametrize("delay", ["countdown", "later step", "fork", "retry"])
async def test_a_fan_in_outlasts_the_delay_of_a_member(app, steps, advance, delay):
    @app.task(retry=Retry(2, backoff=100 * DAY, max_backoff=100 * DAY, jitter=False))
    async def flaky() -> int:
        return 2 // (current_job().attempt - 1)

    same, late = steps.same, after(100, steps.same)
    members = {
        "countdown": late.call(2),
        "later step": same.call(2).then(late),
        "fork": same.call(0).then(group(same.call(0), late.call(0))).then(same.call(2)),
        "retry": flaky.call(),
    }
    job = await group(same.call(1), members[delay]).then(same).enqueue()
    await advance(99)
    assert (await job.status()).state == "PENDING"
    await advance(1.5)
    assert await job.result(0) == [1, 2]


async def test_a_chain_outlasts_a_long_sleep_and_then_a_long_countdown(steps, nap, advance):
    job = await nap.call(100).then(after(100, steps.same)).enqueue()
    await advance(199)
    assert (await job.status()).state == "PENDING"
    await advance(1.5)
    assert await job.result(0) == 100


async def test_a_member_that_fails_months_after_another_sends_no_error_task(app, steps, advance):
    told = []

    @app.task
    async def alert(failure: StepFailure) -> None:
        told.append(failure.job_id)

    await group(steps.broken.call(), after(100, steps.broken).call()).on_error(alert).enqueue()
    await advance(99)
    await advance(2)
    assert len(told) == 1


@pytest.mark.parametrize("first", ["fails", "is met"])
async def test_a_workflow_stays_revoked_for_as_long_as_a_member_waits(steps, advance, first):
    member = steps.broken.call() if first == "fails" else after(2, steps.same).call("soon")
    job = await group(member, after(100, steps.same).call("late")).then(steps.same).enqueue()
    await advance(1 / 24)
    await job.revoke()
    await advance(3)
    await advance(100)
    assert steps.ran == []


async def test_a_failed_workflow_that_was_revoked_never_becomes_resumable(app, steps, advance):
    app.conf.dead_letter_expires = 100 * DAY
    job = await group(steps.broken.call(), steps.same.call(1)).then(steps.same).enqueue()
    await advance(2)
    await job.revoke()
    await advance(90)
    with pytest.raises(NotResumable, match="revoked"):
        await job.resume()


@pytest.mark.parametrize("days", [5, 100, 500])
async def test_a_parents_revocation_lasts_about_as_long_as_its_descendants_wait(
    app, steps, advance, days
):
    @app.task
    async def child() -> None:
        await current_job().run("both", group(steps.broken.call(), after(days, steps.same).call(1)))

    @app.task
    async def parent() -> None:
        with pytest.raises(TaskFailed):
            await current_job().run("child", child.call())
        await current_job().wait_for("never")

    job = await parent.enqueue()
    await advance(1)
    await job.revoke()
    kept = await app.backend().store.revocations(100)
    assert days + 28 < kept[revocations.of_work(f":{job.id}")] / DAY < days + 41
    await advance(days)
    assert steps.ran == []


async def test_a_step_that_is_delayed_only_after_the_revocation_does_not_outlast_it(
    app, harness, steps, advance
):
    @app.task
    async def call_off() -> None:
        await job.revoke()

    @app.task
    async def parent() -> None:
        await current_job().run("work", call_off.call().then(after(100, steps.same)))

    job = await parent.enqueue()
    await advance(1)
    await advance(100)
    assert steps.ran == []


async def test_showing_progress_does_not_undo_a_members_prolonging(
    app, steps, advance, monkeypatch
):
    members, time_left = [], SqliteStore.time_left

    async def overtaken(store, id):
        left = await time_left(store, id)
        if members:  # as another worker would for a member that it puts off
            await Lifetimes(store, app.conf).outlast(members.pop(), 100 * DAY)
        return left

    @app.task
    async def member() -> None:
        members.append(current_job()._message)

    job = await group(member.call(), after(5, steps.same).call(1)).then(steps.same).enqueue()
    monkeypatch.setattr(SqliteStore, "time_left", overtaken)
    await advance(0)
    assert await time_left(app._client.session().backend.store, job.id) > 100 * DAY
