"""What is sent to Celery, and what a failed send says."""

import asyncio
import contextvars
import datetime

import amqp
import pytest
from celery import chord, current_app, group, signals
from kombu import Queue

from aqworker import (
    BrokerUnavailable,
    EnqueueFailed,
    InvalidArgument,
)
from aqworker.integrations.celery import CeleryClient
from tests.support.celery_queues import take_all
from tests.support.proxy import Proxy

pytestmark = [pytest.mark.libraries, pytest.mark.on("redis", also=["amqp"])]

ON_REDIS = pytest.mark.on("redis")


async def test_a_message_has_the_calls_options_the_tasks_own_and_the_apps_routes(site):
    app = site.make_app(task_routes={"mail.*": {"queue": "mail"}, "resize": {"queue": "images"}})

    @app.task(name="resize", time_limit=9, shared=False)
    def resize(path): ...

    eta = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
    async with CeleryClient(app) as celery:
        await celery.task("mail.send").options(eta=eta, expires="2h", id=7).enqueue("hi", to="me")
        await celery.task(resize).enqueue("a.png")
        await celery.task(resize).options(queue="urgent").options(priority=3).enqueue("b.png")
        await celery.send(resize.s("c.png").set(headers={"tenant": "t"}), countdown="5m")
        with pytest.raises(InvalidArgument, match="missing 1 required positional argument: 'path'"):
            await celery.task(resize).enqueue()

    [mail] = await take_all(site, "mail")
    assert mail.payload[:2] == [["hi"], {"to": "me"}]
    assert (mail.headers["id"], mail.headers["ignore_result"]) == ("7", False)
    assert datetime.datetime.fromisoformat(mail.headers["eta"]) == eta
    assert datetime.datetime.fromisoformat(mail.headers["expires"]) > eta
    plain, signed = await take_all(site, "images")
    assert (plain.headers["timelimit"], plain.headers["parent_id"]) == ([9, None], None)
    assert (signed.headers["tenant"], bool(signed.headers["eta"])) == ("t", True)
    [urgent] = await take_all(site, "urgent")
    assert urgent.properties["priority"] == 3


@ON_REDIS
async def test_the_publish_signals_see_the_celery_app_and_the_callers_context(site, celery):
    trace = contextvars.ContextVar("trace")

    def add_headers(headers, **_):
        headers.update(trace=trace.get(), app=current_app.main)

    trace.set("t-1")
    signals.before_task_publish.connect(add_headers)
    try:
        await celery.send(group(site.s("echo", 1), site.s("echo", 2)))
    finally:
        signals.before_task_publish.disconnect(add_headers)
    seen = [(each.headers["trace"], each.headers["app"]) for each in await take_all(site)]
    assert seen == [("t-1", "proj")] * 2


@ON_REDIS
async def test_every_first_step_is_a_child_of_the_task_that_sent_it(app, site, celery):
    step = site.s("echo", 1)

    @app.task(executor="thread")
    def parent() -> None:
        for work in (step, step | step, group(step, step | step), chord([step], step)):
            celery.send_sync(work)

    async with app.worker():
        await (job := await parent.enqueue()).result(30)
    seen = [(each.headers["parent_id"], each.headers["root_id"]) for each in await take_all(site)]
    assert seen == [(job.id, job.id)] * 5


@ON_REDIS
async def test_a_bad_call_names_its_fault_and_sends_nothing(site, celery):
    add = celery.task("add")
    for options, text in [
        ({"countdwn": 1}, "Did you mean 'countdown'"),
        ({"task_id": "x"}, "Did you mean 'id'"),
        ({"unique": "x"}, "not an option of a call to Celery"),
        ({"priority": "high"}, "whole number from 0 to 255"),
        ({"eta": datetime.datetime(2030, 1, 1)}, "zone"),
        ({"countdown": 60, "expires": 5}, "could never run"),
    ]:
        with pytest.raises(InvalidArgument, match=text):
            add.options(**options)
    with pytest.raises(InvalidArgument, match="not JSON serializable"):
        await add.enqueue(object(), 1)
    with pytest.raises(InvalidArgument, match="needs a Celery signature"):
        await celery.send("add")
    with pytest.raises(InvalidArgument, match="needs a Celery task or its name"):
        celery.task(print)
    with pytest.raises(InvalidArgument, match="needs a Celery app"):
        CeleryClient("proj.celery:app")
    assert await take_all(site) == []

    with pytest.raises(EnqueueFailed, match="Only a part was sent") as raised:
        await celery.send(group(site.s("echo", 1), site.s("echo", object())))
    assert raised.value.accepted == [each.headers["id"] for each in await take_all(site)]
    assert not raised.value.outcome_unknown


async def test_sending_leaves_no_subscription_and_closing_no_reply_queue(
    backend, site, celery, raw_redis
):
    await celery.send(group(site.s("echo", 1), site.s("echo", 2)))
    assert raw_redis.pubsub_channels("celery-task-meta-*") == []
    queue = (await take_all(site))[0].properties["reply_to"]
    await celery.close()

    def declare():
        with site.app.connection_for_read() as connection:
            connection.default_channel.queue_declare(queue, passive=True)

    with pytest.raises(amqp.ChannelError, match="NOT_FOUND"):
        await site.call(declare)


async def test_a_send_says_truly_whether_the_task_may_have_been_sent(site):
    async with Proxy(site.settings["broker_url"]) as proxy:
        app = site.make_app(broker_url=proxy.url, broker_connection_timeout=20)
        async with CeleryClient(app) as celery:
            echo = celery.task("echo")
            await echo.enqueue("first")
            proxy.cut()
            await echo.enqueue("after a dropped connection")

            proxy.go_down()
            failures = await asyncio.gather(*map(echo.enqueue, range(20)), return_exceptions=True)
            assert {(type(each), each.outcome_unknown) for each in failures} == {
                (EnqueueFailed, False)
            }
            assert "guest:guest" not in str(failures[0])
            with pytest.raises(BrokerUnavailable):
                await celery.job("any").revoke()

            proxy.come_up()
            proxy.observe = lambda data: b"in-doubt" in data and proxy.cut()
            with pytest.raises(EnqueueFailed, match="may or may not") as raised:
                await echo.options(id="in-doubt").enqueue("lost")
            assert raised.value.unconfirmed == ["in-doubt"]
            await echo.enqueue("last")
    sent = [each.payload[0][0] for each in await take_all(site)]
    assert sent == ["first", "after a dropped connection", "last"]


async def test_a_send_to_a_silent_broker_ends(site):
    async with Proxy(site.settings["broker_url"]) as proxy:
        app = site.make_app(broker_url=proxy.url, broker_connection_timeout=0.2)
        async with CeleryClient(app) as celery:
            with proxy.stalled(), pytest.raises(EnqueueFailed, match="Nothing was sent"):
                await celery.task("echo").enqueue(2)


@pytest.mark.on(also=["amqp"])
async def test_rabbitmq_has_the_task_or_the_send_raises(site):
    full = Queue("full", queue_arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    async with CeleryClient(site.make_app(task_queues=[full])) as celery:
        await celery.task("echo").options(queue="full").enqueue(1)
        with pytest.raises(EnqueueFailed, match="refused") as raised:
            await celery.task("echo").options(queue="full").enqueue(2)
        assert not raised.value.outcome_unknown

        def delete():
            with site.app.connection_for_write() as connection:
                connection.default_channel.queue_delete("brief")

        await celery.task("echo").options(queue="brief").enqueue(3)
        await site.call(delete)
        await celery.task("echo").options(queue="brief").enqueue(4)
    assert [each.payload[0] for each in await take_all(site, "brief")] == [[4]]
