"""A purge ends what is delayed, and frees what a vanished job has claimed."""

import asyncio
import signal
import time
from contextlib import aclosing
from types import SimpleNamespace

import aiormq
import pytest

from aqworker import Limit, Retry, StepFailure, TaskFailed, TaskRevoked
from tests.support.marks import EVERY_STORE
from tests.support.waiting import results, until, until_state, until_stats


async def assert_purged(*jobs):
    for job in jobs:
        with pytest.raises(TaskRevoked, match="purged"):
            await job.result(20)


async def vanish(app, queue="default"):
    """Remove the waiting messages and tell nobody, as the server's own purge does."""
    for lane in app.queues.lanes(queue):
        async with aclosing(app.backend().broker.purge(lane)) as batches:
            async for _ in batches:
                pass


@pytest.mark.on("redis", "amqp", "amqp+store", also=["postgres"])
async def test_purge_ends_delayed_tasks_and_no_later_one_whatever_the_senders_clocks(
    app, note, ran, monkeypatch
):
    async def enqueue(name, clock_error, **options):
        clock = SimpleNamespace(time=lambda: time.time() + clock_error)
        with monkeypatch.context() as patch:
            patch.setattr("aqworker.calls.time", clock)
            return await note.options(**options).enqueue(name)

    soon = await enqueue("soon", +3600, countdown=1.5)
    far = await enqueue("far", 0, countdown=3600)
    elsewhere = await enqueue("elsewhere", 0, countdown=1.5, queue="other")
    assert await app.queues.purge("default") == 2
    later = await enqueue("later", -3600, countdown=1.5)
    await assert_purged(soon, far)

    async with app.worker(queues=["default", "other"]):
        await results([elsewhere, later])
        assert list((await app.control.inspect(timeout=20).scheduled()).values()) == [[]]
    assert sorted(ran) == ["elsewhere", "later"]
    assert await app.queues.purge("default") == 0


@pytest.mark.on("amqp+store")
async def test_a_task_that_falls_due_during_a_purge_is_counted_once(app, note, broker, monkeypatch):
    async def slowly(queues, usual=broker.purge_delayed):
        async for queue, bodies in usual(queues):
            yield queue, bodies
            await until_stats(app, ready=len(bodies))

    monkeypatch.setattr(broker, "purge_delayed", slowly)
    await note.options(countdown=1).enqueue("soon")
    assert await app.queues.purge("default") == 1


@pytest.mark.on("amqp")
async def test_a_purged_task_that_no_listing_shows_ends_when_it_is_due(
    app, note, ran, conf, rabbit_server
):
    job = await note.options(countdown=1.5).enqueue("unlisted")
    async with aiormq.connect(rabbit_server.url) as connection:
        channel = await connection.channel()
        await channel.queue_delete(f"{conf['namespace']}.delay-03-view")
    await app.queues.purge()
    async with app.worker():
        await assert_purged(job)
    assert ran == []


@pytest.mark.on("amqp+store")
async def test_purge_ends_retries_and_tasks_that_wait_for_a_rate(app):
    @app.task(retry=Retry(2, backoff=600))
    async def shaky() -> None:
        raise OSError

    @app.task(limit=Limit(rate="1/h"))
    async def paced() -> None: ...

    async def retry_is_delayed():
        (listed,) = (await app.control.inspect(timeout=20).scheduled()).values()
        return len(listed) == 1

    async with app.worker():
        await (await paced.enqueue()).result(20)
        waiting = [await shaky.options(unique="key").enqueue(), await paced.enqueue()]
        await until(retry_is_delayed)
        await until_stats(app, ready=1, delayed=1)
        assert await app.queues.purge() == 2
        await assert_purged(*waiting)
        assert (await shaky.options(unique="key").enqueue()).id != waiting[0].id


@pytest.mark.on("amqp", "amqp+store")
async def test_purging_a_delayed_step_fails_its_workflow_at_once_and_only_once(app, note, ran):
    @app.task
    async def alert(failure: StepFailure) -> None:
        ran.append(failure.type)

    job = await note.options(countdown=1.5).call("step").then(note).on_error(alert).enqueue()
    await app.queues.purge()
    with pytest.raises(TaskFailed, match="Purged"):
        await job.result(0)
    async with app.worker():
        await until_stats(app, delayed=0, ready=0, unacked=0)
        await (await note.enqueue("last")).result(20)
    assert ran == ["Purged", "last"]


@EVERY_STORE
@pytest.mark.parametrize("claim", [{"unique": "key"}, {"id": "chosen"}], ids=["unique", "id"])
async def test_revoking_or_purging_frees_what_a_vanished_job_has_claimed(app, note, claim):
    first = await note.options(**claim).enqueue("first")
    await vanish(app)
    await first.revoke()
    second = await note.options(**claim).enqueue("second")
    await vanish(app)

    await app.queues.purge("other")
    assert (await second.status()).state == "PENDING"
    await app.queues.purge("default")
    assert (await second.status()).state == "REVOKED"
    third = await note.options(**claim).enqueue("third")
    async with app.worker():
        assert await third.result(20) == "third"


@EVERY_STORE
async def test_purge_leaves_the_claims_of_jobs_that_a_worker_holds(app, admin):
    gate = asyncio.Event()

    @app.task
    async def hold() -> bool:
        return await gate.wait()

    async with app.worker(worker_coroutines=1):
        jobs = [await hold.options(unique=key).enqueue() for key in ("running", "reserved")]
        await until_state(jobs[0], "STARTED")
        await admin.until_reserved(1)
        assert await app.queues.purge() == 0
        gate.set()
        assert await results(jobs) == [True, True]


@pytest.mark.on("amqp")
async def test_a_large_delayed_step_fails_its_workflow_as_it_is_purged(make_app, redis_server):
    app = make_app(store_url=redis_server.url)
    note = app.task(asyncio.sleep, name="sleep")
    job = await note.options(countdown=600).call(0, "x" * 5000).then(note).enqueue()
    await app.queues.purge()
    assert (await job.status()).state == "FAILURE"


@pytest.mark.faults
@pytest.mark.on("amqp+store")
@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGQUIT], ids=["kill", "quit"])
async def test_a_once_delayed_task_that_was_running_in_a_purge_runs_again(
    sample, start_worker, log, gate, signum
):
    worker = await start_worker("-c", 1)
    job = await sample.hold.options(countdown=0.1).enqueue(log, gate)
    await until_state(job, "STARTED")
    assert await sample.app.queues.purge() == 0
    worker.signal(signum)
    await worker.exit_status()
    gate.touch()
    async with sample.app.worker(worker_concurrency=1):
        assert await job.result(20) == 1
