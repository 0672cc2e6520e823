"""A setting that reads as changed has changed."""

import asyncio

import pytest

from aqworker import App, ImproperlyConfigured, JobState
from tests.support.waiting import until, until_state, until_stats


async def test_later_calls_use_a_new_broker(app, make_app, double, tmp_path):
    url = f"sqlite:///{tmp_path}/other.db"
    async with make_app(broker_url=url) as other, other.worker(hostname="w@other", queues=["idle"]):
        await double.enqueue(1)
        await asyncio.to_thread(double.enqueue_sync, 1)
        assert await app.control.ping() == []

        app.conf.broker_url = url
        await double.enqueue(2)
        await asyncio.to_thread(double.enqueue_sync, 2)
        assert await app.control.ping(timeout=20) == [{"w@other": {"ok": "pong"}}]
        await until_stats(other, ready=2, timeout=0)
    await until_stats(make_app(), ready=2)


async def test_calls_in_flight_finish_where_they_began(app, make_app, double, conf):
    serving = make_app()
    serving.task(double.function)
    job = await double.enqueue(1)
    waiting, sending = asyncio.create_task(job.result(20)), asyncio.create_task(double.enqueue(2))
    await asyncio.sleep(0)
    app.conf.namespace = f"{conf['namespace']}b"
    await until_stats(app, ready=0, timeout=0)
    await sending
    await until_stats(serving, ready=2)
    async with serving.worker():
        assert await waiting == 2


@pytest.mark.on("redis", also=["postgres"])
async def test_a_new_expiry_applies_to_what_a_sender_writes(app, double):
    job = await double.enqueue(1)
    app.conf.result_expires = 0.05
    await app.queues.purge()
    await until_state(job, JobState.UNKNOWN, timeout=5)


@pytest.mark.on("redis")
async def test_connections_for_old_settings_are_bounded_and_close_with_the_app(app, raw_redis):
    def connections():
        return len(raw_redis.client_list()) - before

    before = len(raw_redis.client_list())
    async with app:
        for seconds in range(10, 40):
            app.conf.broker_connection_timeout = seconds
            async with app:
                await app.queues.stats()
        await until(lambda: 0 < connections() <= 9)
    await until(lambda: connections() <= 0)


@pytest.mark.on("sqlite")
@pytest.mark.parametrize("start", [App.worker, App.scheduler, lambda app: app.events.subscribe()])
async def test_a_change_that_something_running_cannot_follow_is_refused(app, conf, start):
    async with start(app):
        with pytest.raises(ImproperlyConfigured, match="namespace cannot be changed while"):
            app.conf.update(task_default_queue="mail", namespace="other")
        assert (app.conf.namespace, app.conf.task_default_queue) == (conf["namespace"], "default")
        app.conf.update(**conf, task_default_queue="mail")
    app.conf.namespace = "other"


@pytest.mark.on("sqlite")
async def test_a_worker_goes_where_its_app_points_when_it_starts(app, double):
    worker = app.worker()
    app.conf.namespace = "other"
    async with worker:
        assert await (await double.enqueue(1)).result(5) == 2
