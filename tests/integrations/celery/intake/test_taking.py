"""Which messages a worker takes from Celery's queues, and in which order."""

import json
import ssl
import time

import pytest
from celery.exceptions import NotRegistered, TaskRevokedError
from kombu import Exchange, Queue
from kombu.common import Broadcast

from aqworker import ImproperlyConfigured, JobState
from aqworker.drivers.broker import Outgoing
from aqworker.integrations.celery import CeleryBridge
from tests.support.celery_queues import depth, send_many, send_raw, until_depth
from tests.support.waiting import until, until_letters, until_state, until_stats

on = pytest.mark.on
BOTH = on("redis", also=["amqp"])
ONE_AT_A_TIME = {"worker_coroutines": 1, "worker_prefetch_multiplier": 1}


async def test_an_embedded_worker_serves_a_celery_producer(app, site, echo):
    async with app.worker(bridges=[CeleryBridge(site.make_app())]):
        assert await site.get(await site.send("echo", "hello")) == "hello"
        assert await (await echo.enqueue("native")).result(timeout=30) == "native"


@on("redis", also=["amqp+store"])
async def test_a_delayed_task_is_taken_at_once_and_has_a_record(app, site, echo):
    async with site.worker(app):
        result = await site.send("echo", 1, countdown=3600)
        await until_state(job := app.job(result.id), JobState.PENDING)
        assert await depth(site) == 0
        assert (await job.status()).task == "echo"

        began = time.time()
        assert await site.get(await site.send("echo", 2, countdown=0.3)) == 2
        assert time.time() >= began + 0.3


@BOTH
async def test_an_expired_task_is_revoked_and_an_unknown_one_fails_at_once(app, site, echo):
    expires = "2020-01-01T00:00:00+00:00"
    async with site.worker(app, task_unknown_grace="1h"):
        with pytest.raises(TaskRevokedError):
            await site.get(await send_raw(site, [[1], {}, {}], expires=expires))
        with pytest.raises(NotRegistered, match="nobody"):
            await site.get(await site.send("nobody", 1))
        letters = await until_letters(app, 2)

    assert {(each.queue, each.reason) for each in letters} == {
        ("celery.celery", "expired"),
        ("celery.celery", "unknown-task"),
    }
    assert "celery.celery" in await app.queues.stats()


@BOTH
async def test_only_the_named_queues_are_taken(app, site, echo):
    left = await site.send("echo", 0, queue="reports")
    async with site.worker(app, ["emails"]):
        assert await site.get(await site.send("echo", 1, queue="emails")) == 1

    await until_depth(site, 1, "reports")
    async with site.worker(app, ["reports"]):
        assert await site.get(left) == 0


@BOTH
async def test_the_most_urgent_go_first_in_each_transports_own_direction(
    app, site, kind, hold, ran, opened
):
    site.settings["task_queue_max_priority"] = 9
    for priority in 3, 0, 9, 6:
        await site.send("hold", priority, priority=priority)
    await until_depth(site, 4)  # Celery's producer does not wait for RabbitMQ
    opened.set()

    async with site.worker(app, **ONE_AT_A_TIME):
        await until(lambda: len(ran) == 4)

    assert ran == ([0, 3, 6, 9] if kind == "redis" else [9, 6, 3, 0])


@on("redis")
async def test_the_redis_transports_options_are_mirrored(app, site, hold, ran, opened):
    site.settings["broker_transport_options"] = {
        "global_keyprefix": "shop:",
        "sep": ":",
        "priority_steps": list(range(10)),
        "queue_order_strategy": "priority",
    }
    for queue, priority in ("low", 0), ("high", 2), ("high", 1), ("high", 0), ("low", 0):
        await site.send("hold", f"{queue} {priority}", queue=queue, priority=priority)
    opened.set()

    async with site.worker(app, ["high", "low"], **ONE_AT_A_TIME):
        await until(lambda: len(ran) == 5)
        await site.send("hold", "late", queue="low", priority=7)
        await until(lambda: len(ran) == 6)

    assert ran == ["high 0", "low 0", "low 0", "high 1", "high 2", "late"]


@BOTH
async def test_celerys_broker_is_reached_over_tls(app, site, kind, request, tls, echo):
    server = request.getfixturevalue("redis_server" if kind == "redis" else "rabbit_server")
    url = site.settings["broker_url"].replace(f":{server.port}/", f":{server.tls_port}/")
    prefix = "ssl_" if kind == "redis" else ""
    trust = {f"{prefix}ca_certs": str(tls.authority), f"{prefix}cert_reqs": ssl.CERT_REQUIRED}

    async with site.worker(app, celery_app=site.make_app(broker_url=url, broker_use_ssl=trust)):
        results = await send_many(site, "echo", values := ["x" * 100_000, 1, 2])
        assert [await site.get(each) for each in results] == values


@BOTH
async def test_a_queue_is_bound_to_its_exchange(app, site, echo):
    media = Exchange("media", "topic")
    celery_app = site.make_app(task_queues=[Queue("images", media, routing_key="image.resize")])

    async with site.worker(app, celery_app=celery_app):
        route = {"exchange": media, "routing_key": "image.resize", "declare": []}
        assert await site.get(await site.send("echo", 1, **route)) == 1


@on("redis", also=["amqp+store"])
async def test_every_worker_runs_a_broadcast(app, site, hold, ran, opened):
    def worker(name):
        celery_app = site.make_app(task_queues=[Broadcast("all")])
        return site.worker(app, hostname=name, celery_app=celery_app)

    opened.set()
    async with worker("a@test"), worker("b@test"):
        producer = site.make_app(task_queues=[Broadcast("all")])
        await site.call(producer.send_task, "hold", [1], queue="all")
        await until(lambda: ran == [1, 1])


@on("amqp")
async def test_a_rabbitmq_queue_is_used_with_the_arguments_that_it_has(app, site, echo):
    producer = site.make_app(task_default_queue_type="quorum")
    result = await site.call(producer.send_task, "echo", [1])

    async with site.worker(app):
        assert await site.get(result) == 1


@on("amqp")
async def test_a_producer_with_quorum_queues_can_delay_a_task_in_rabbitmq(app, site, echo):
    site.settings |= {
        "task_default_queue_type": "quorum",
        "task_default_exchange_type": "topic",
        "broker_native_delayed_delivery_queue_type": "classic",  # which is far quicker to declare
    }
    async with site.worker(app):
        assert await site.get(await site.send("echo", 1, countdown=1)) == 1


@on("redis", also=["amqp+store"])
async def test_a_paused_or_cancelled_queue_keeps_its_messages(app, site, echo):
    async with site.worker(app, ["paused", "cancelled", "open"]) as worker:
        await app.queues.pause("celery.paused")
        await until(lambda: "celery.paused" not in worker.parts.held_runs.accepted_queues)
        await site.call(
            site.app.control.cancel_consumer, "cancelled", reply=True, limit=1, timeout=30
        )
        assert await site.get(await site.send("echo", 0, queue="open")) == 0
        kept = [await site.send("echo", 1, queue=queue) for queue in ("paused", "cancelled")]
        assert await site.get(await site.send("echo", 2, queue="open")) == 2
        await until_depth(site, 1, "paused")
        await until_depth(site, 1, "cancelled")

        await app.queues.resume("celery.paused")
        await site.call(site.app.control.add_consumer, "cancelled")
        assert [await site.get(each) for each in kept] == [1, 1]


@on("redis")
async def test_what_a_dead_celery_worker_has_left_is_restored_after_the_visibility_timeout(
    app, site, echo
):
    def take_and_die(seconds_ago):
        with site.app.connection_for_write() as connection:
            client = connection.default_channel.client
            envelope = json.loads(client.rpop("celery"))
            tag = envelope["properties"]["delivery_tag"]
            client.hset("unacked", tag, json.dumps([envelope, "", "celery"]))
            client.zadd("unacked_index", {tag: time.time() - seconds_ago})
            return client.hlen("unacked")

    running = await site.send("echo", "still running")
    await site.call(take_and_die, 60)
    lost = await site.send("echo", "lost")
    await site.call(take_and_die, 3601)

    async with site.worker(app):
        assert await site.get(lost) == "lost"

    assert await site.call(lambda: running.state) == "PENDING"


@on("redis", also=["amqp", "amqp+store"])
async def test_a_reused_id_runs_again(app, site, hold, ran, opened):
    async with site.worker(app):
        await send_many(site, "hold", ["same", "same"], task_id="report")
        await until(lambda: len(ran) == 2)
        opened.set()
        await site.send("hold", "same", task_id="report")
        await site.send("hold", "retry", task_id="report", retries=1)
        await until(lambda: sorted(ran) == ["retry", "same", "same", "same"])


@on("redis")
async def test_a_worker_with_no_bridge_leaves_celerys_jobs_for_one_that_can_answer(
    app, site, hold, ran, opened, caplog
):
    opened.set()
    async with site.worker(app):
        result = await site.send("hold", 1, countdown=3600)
        await until_stats(app, "celery.celery", delayed=1)
    broker = app.backend().broker
    for lane in app.queues.lanes("celery.celery"):
        async for bodies in broker.purge(lane):
            await broker.publish_all([Outgoing(lane, body) for body in bodies])

    async with app.worker(queues=["celery.celery"]):
        await until(lambda: "waits for a worker that can answer its sender" in caplog.text)
    assert not ran

    async with app.worker(queues=["celery.celery"], bridges=[CeleryBridge(site.make_app(), [])]):
        await site.get(result)
    assert ran == [1]


def test_a_queue_that_the_celery_app_forbids_is_refused(site):
    celery_app = site.make_app(task_create_missing_queues=False)

    with pytest.raises(ImproperlyConfigured, match=r"no queue 'celry'.*Did you mean 'celery'"):
        CeleryBridge(celery_app, ["celry"])
