import asyncio
import gc

import psutil
import pytest

from aqworker import (
    ImproperlyConfigured,
    InvalidArgument,
    JobState,
    Progress,
    ResultUnavailable,
    Retry,
    RetryLater,
    current_job,
)
from aqworker.client.result_channel import Mailbox
from tests.support.marks import BOTH_STORES, EVERY_BROKER, EVERY_STORE, EVERYWHERE
from tests.support.waiting import results, until, until_state

pytestmark = EVERY_BROKER


@EVERYWHERE
async def test_watch_shows_each_state_and_the_progress_until_the_last(app):
    seen = []

    @app.task(retry=Retry(2, backoff=0))
    async def climb() -> str:
        job = current_job()
        await until(lambda: (seen[-1].state, seen[-1].attempt) == ("STARTED", job.attempt))
        if job.attempt == 1:
            raise OSError("slipped")
        job.progress(1, 2, "halfway")
        await until(lambda: seen[-1].progress)
        job.progress(2, 2)
        return "top"

    async def watch():
        async for status in job.watch():
            seen.append(status)

    job = await climb.enqueue()
    watching = asyncio.create_task(watch())
    await until(lambda: seen)
    async with app.worker():
        await asyncio.wait_for(watching, 30)

    lasting = [(each.state, each.attempt, each.progress) for each in seen if each.state != "RETRY"]
    assert lasting == [
        ("PENDING", 1, None),
        ("STARTED", 1, None),
        ("STARTED", 2, None),
        ("STARTED", 2, Progress(1, 2, "halfway")),
        ("SUCCESS", 2, Progress(2, 2)),
    ]
    assert [status.state async for status in job.watch()] == [JobState.SUCCESS]


async def test_a_job_between_attempts_shows_why(app):
    @app.task(retry=Retry(2, backoff="1 hour"))
    async def slip() -> None:
        raise OSError("slipped")

    async with app.worker():
        job = await slip.enqueue()
        await until_state(job, "RETRY")
    status = await job.status()
    assert (status.attempt, str(status.failure)) == (2, "OSError: slipped")


async def test_a_wait_that_times_out_leaves_the_job_alone(app, double):
    job = await double.enqueue(2)
    for timeout in (0, "200ms"):
        with pytest.raises(TimeoutError, match="did not end within"):
            await job.result(timeout)
    with pytest.raises(InvalidArgument, match="timeout"):
        await job.result(-1)
    async with app.worker():
        assert await job.result(20) == 4
    assert await job.result(0) == 4


@BOTH_STORES
async def test_a_job_can_be_followed_by_id_from_another_app(app, double, make_app):
    job = await double.enqueue(2)
    waiting = asyncio.create_task(make_app().job(job.id).result(20))
    async with app.worker():
        assert await waiting == await double.job(job.id).result(20) == 4


@BOTH_STORES
async def test_an_id_never_issued_or_expired_is_unknown_and_cannot_be_awaited(make_app):
    app = make_app(result_expires=0.3)
    job = await app.task(asyncio.sleep, name="sleep").enqueue(0)
    assert (await job.status()).state is JobState.PENDING
    async with app.worker():
        await until_state(job, "UNKNOWN")
    for unknown in (job, app.job("never issued")):
        assert (await unknown.status()).state is JobState.UNKNOWN
        with pytest.raises(ResultUnavailable, match="UNKNOWN"):
            await unknown.result()


async def test_a_task_that_keeps_no_result_runs_and_cannot_be_awaited(app, make_app):
    ran = []

    @app.task(name="quiet", ignore_result=True)
    async def quiet():
        ran.append(True)
        return object()

    job = await quiet.enqueue()
    with pytest.raises(ResultUnavailable, match="ignore_result"):
        await job.result()
    async with app.worker():
        by_name = await make_app().send("quiet")
        with pytest.raises(ResultUnavailable, match="ignore_result"):
            await by_name.result(20)
    assert ran == [True, True]
    assert [(await each.status()).state for each in (job, by_name)] == ["UNKNOWN", "SUCCESS"]


@pytest.mark.slow
@pytest.mark.on("redis")
async def test_thousands_of_waits_share_one_listener_and_cancelled_ones_leave_nothing(
    proxy, app, double, make_app, redis_server, raw_redis
):
    jobs = await app.enqueue_many(map(double.call, range(5000)))
    waits = [asyncio.create_task(job.result()) for job in jobs]
    await until(lambda: len(raw_redis.pubsub_channels("*:job:*")) == 5000)
    assert proxy.connections == 2
    for wait in waits[::2]:
        wait.cancel()
    await until(lambda: len(raw_redis.pubsub_channels("*:job:*")) == 2500)
    async with app.worker():
        assert await asyncio.gather(*waits[1::2]) == [2 * n for n in range(1, 5000, 2)]
    await until(lambda: not raw_redis.pubsub_channels("*:job:*"))


@pytest.mark.slow
@pytest.mark.on("sqlite", "amqp", also=["postgres"])
async def test_thousands_of_waits_open_nothing_and_cancelled_ones_harm_no_other(app, double):
    jobs = await app.enqueue_many(map(double.call, range(5000)))
    tasks, sockets = len(asyncio.all_tasks()), psutil.Process().num_fds()
    waits = [asyncio.create_task(job.result()) for job in jobs]
    await asyncio.gather(*(job.status() for job in jobs))  # by when they have all begun
    assert psutil.Process().num_fds() <= sockets + 4
    for wait in waits[::2]:
        wait.cancel()
    async with app.worker():
        assert await asyncio.gather(*waits[1::2]) == [2 * n for n in range(1, 5000, 2)]
    await until(lambda: len(asyncio.all_tasks()) <= tasks + 4)


@pytest.mark.on("redis")
async def test_a_waiter_gets_a_result_that_came_while_it_was_cut_off(
    proxy, app, double, make_app, redis_server, raw_redis
):
    waiting = asyncio.create_task((await double.enqueue(2)).result(30))
    await until(lambda: raw_redis.pubsub_channels("*:job:*"))
    proxy.go_down()
    direct = make_app(broker_url=redis_server.url)
    direct.task(double.function)
    async with direct.worker():
        await results([await direct.tasks[double.name].enqueue(0)])
    proxy.come_up()
    assert await waiting == 4


@pytest.mark.on("amqp")
async def test_without_a_store_a_lookup_by_id_says_how_to_get_one(app, double):
    job = await double.enqueue(2)
    with pytest.raises(ImproperlyConfigured, match="AQWORKER_STORE_URL"):
        await double.job(job.id).result()


@pytest.mark.on("amqp")
async def test_without_a_store_a_dropped_reply_channel_ends_the_wait(proxy, app, double):
    waiting = asyncio.create_task((await double.enqueue(2)).result(30))
    proxy.cut()
    with pytest.raises(ResultUnavailable, match=r"outcome .* is unknown"):
        await waiting
    async with app.worker():
        assert await (await double.enqueue(3)).result(20) == 6


@pytest.mark.on("amqp")
async def test_without_a_store_a_result_is_kept_only_while_its_job_is(app, double):
    kept = await double.enqueue(1)
    await app.enqueue_many(map(double.call, range(100)))
    gc.collect()
    assert sum(type(each) is Mailbox for each in gc.get_objects()) < 50
    async with app.worker():
        assert await kept.result(20) == 2


@EVERY_STORE
async def test_a_wait_outlives_the_closing_of_the_app(app, double):
    async def handler(number):
        async with app:
            return await (await double.options(countdown=number / 5).enqueue(number)).result(8)

    async with app.worker():
        assert await asyncio.gather(handler(1), handler(2)) == [2, 4]
        job = await double.options(countdown=0.3).enqueue(3)
        waiting = asyncio.create_task(job.result(8))
        await job.status()
        await app.close()
        assert await waiting == 6


async def test_a_timeout_says_what_the_job_is_waiting_for(app):
    @app.task(name="flaky", queue="slow")
    async def flaky() -> None:
        raise RetryLater("1h") from OSError("no route")

    job = await flaky.enqueue()
    with pytest.raises(TimeoutError, match=r"PENDING\. .* 'flaky' .* 'slow'"):
        await job.result(0)
    async with app.worker(queues=["slow"]):
        await until_state(job, "RETRY")
    with pytest.raises(TimeoutError, match="RETRY, after OSError: no route"):
        await job.result(0)
