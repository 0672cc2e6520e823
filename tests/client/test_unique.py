"""`unique=`: one unfinished job for each key."""

import asyncio

import pytest

from aqworker import InvalidArgument, Retry, current_job
from aqworker.config.names import digest
from aqworker.drivers.store import Space
from tests.support.marks import EVERY_STORE
from tests.support.waiting import results, until, until_state, until_stats

pytestmark = [EVERY_STORE, pytest.mark.slow]


async def test_racing_enqueues_of_one_key_give_one_job_until_it_ends(make_app):
    gate, runs = asyncio.Event(), []

    async def report(number: int) -> int:
        runs.append(number)
        await gate.wait()
        if current_job().attempt == 1:
            raise OSError
        return number

    apps = [make_app() for _ in range(4)]
    senders = [
        app.task(report, retry=Retry(2, backoff=0.2)).options(unique="daily") for app in apps
    ]
    other_task = apps[0].task(report, name="other")
    jobs = await asyncio.gather(*(sender.enqueue(n) for n, sender in enumerate(senders * 25)))
    first = jobs[0]
    assert {job.id for job in jobs} == {first.id}
    await until_stats(apps[0], ready=1)
    assert (await other_task.options(unique="daily", queue="apart").enqueue(0)).id != first.id

    async with apps[0].worker():
        await until(lambda: runs)
        assert (await senders[1].enqueue(-1)).id == first.id
        gate.set()
        assert set(await results(jobs)) == set(runs)
        second = await senders[2].enqueue(-2)
        assert (second.id != first.id, await second.result(20)) == (True, -2)
    assert await first.result() == runs[0]


@pytest.mark.parametrize("ending", ["failure", "revoke", "purge", "no result"])
async def test_a_key_comes_free_however_its_job_ends(app, ending):
    @app.task(ignore_result=ending == "no result")
    async def job() -> None:
        assert ending != "failure"

    first = await job.options(unique="key").enqueue()
    if ending in ("revoke", "purge"):
        await (first.revoke() if ending == "revoke" else app.queues.purge())
    else:
        async with app.worker():
            await until_state(first, "FAILURE" if ending == "failure" else "SUCCESS")
    assert (await job.options(unique="key").enqueue()).id != first.id


@pytest.mark.parametrize("ending", ["success", "failure", "revoke", "purge", "forget"])
async def test_unique_for_keeps_a_key_however_its_job_ends(make_app, ending):
    app = make_app(result_expires="1 min")

    @app.task
    async def charge(order: int) -> int:
        assert ending != "failure"
        return order

    once = charge.options(id="order-7", unique="order-7", unique_for="7d")
    first = await once.enqueue(7)
    if ending in ("revoke", "purge"):
        await (first.revoke() if ending == "revoke" else app.queues.purge())
    async with app.worker():
        await until_stats(app, ready=0, unacked=0)
    assert await app.backend().store.time_left(first.id) > 6 * 86_400
    if ending == "forget":
        await first.forget()
    for again in (await once.enqueue(8), await charge.options(unique="order-7").enqueue(9)):
        assert (again.id, await again.status()) == (first.id, await first.status())
    await until_stats(app, ready=0)


async def test_unique_for_counts_from_the_end_of_the_job(app, note, ran):
    sender = note.options(unique="key", unique_for=0.05, countdown=0.3)
    first = await sender.enqueue("first")

    async def accepted():
        job = await sender.enqueue("second")
        return job.id != first.id and job

    async with app.worker():
        second = await until(accepted)
        assert ran == ["first"]
        assert await second.result(20) == "second"


async def test_meeting_a_revoked_job_does_not_take_its_key_again(app, note):
    sender = note.options(unique="key", unique_for=0.2)
    first = await sender.enqueue("first")
    await first.revoke()
    store, key = app.backend().store, digest(note.name, "key")

    async def is_free():
        return not await store.read(key, Space.UNIQUE)

    await until(is_free)
    async with app.worker():
        await until_stats(app, ready=0, unacked=0)
        assert await is_free()


async def test_unique_for_needs_a_key(note):
    with pytest.raises(InvalidArgument, match="unique_for needs a key"):
        await note.options(unique_for="1h").enqueue("x")
