import asyncio
import contextlib
import time

import pytest
from pamqp.commands import Basic

from aqworker import App, EnqueueFailed, ImproperlyConfigured, InvalidArgument
from aqworker.drivers.broker import ACK, Lane, Outgoing
from tests.support.drivers import bodies, consuming, publish, take
from tests.support.servers import RabbitServer
from tests.support.waiting import until, until_letters, until_resumed, until_stats

pytestmark = pytest.mark.on("amqp")


async def test_a_queue_deleted_under_a_worker_and_a_sender_is_declared_again(
    app, double, conf, channel
):
    async with app.worker():
        for number in range(3):
            assert await (await double.enqueue(number)).result(20) == 2 * number
            await channel.queue_delete(f"{conf['namespace']}.default.inline")


async def test_a_delayed_message_outlives_the_deletion_of_its_queue(make_backend, conf, channel):
    sender, broker = make_backend().broker, make_backend(broker_connection_timeout=2).broker
    await publish(sender, b"tomorrow", delay=86_400)  # it now believes that the queue is there
    await channel.queue_delete(f"{conf['namespace']}.jobs.inline")
    await publish(sender, b"homeless", delay=0.1)

    async def parked():
        return (
            await channel.queue_declare(f"{conf['namespace']}.unrouted", passive=True)
        ).message_count

    await until(parked)
    async with consuming(broker) as consumer:
        assert bodies(await take(consumer, 1)) == [b"homeless"]


async def test_a_delay_is_served_in_full_although_one_of_its_queues_was_deleted(
    make_backend, conf, channel
):
    sender, receiver = make_backend().broker, make_backend().broker
    for broker in (sender, receiver):  # both now believe that the queue is there
        await publish(broker, b"tomorrow", delay=86_400)
    await channel.queue_delete(f"{conf['namespace']}.delay-04")
    async with consuming(receiver) as consumer:
        sent = time.monotonic()
        await publish(sender, b"patient", delay=1.9)
        (delivery,) = await take(consumer, 1)
    assert time.monotonic() - sent >= 1.9
    assert (delivery.body, delivery.crashes) == (b"patient", 0)


async def test_a_message_that_came_early_holds_up_no_other_and_survives_a_stop(
    make_backend, conf, channel, caplog
):
    sender, receiver = make_backend().broker, make_backend().broker
    await publish(sender, b"tomorrow", delay=86_400)
    await channel.queue_delete(rung := f"{conf['namespace']}.delay-15")
    await channel.queue_declare(rung, durable=True)  # in the way of the repair
    await publish(sender, b"early", delay=3276.75)
    await publish(sender, b"ready")
    async with consuming(receiver) as consumer:
        await until(lambda: "other arguments" in caplog.text)
        (ready,) = await take(consumer, 1)
        await consumer.settle([(ready, ACK)])
        await channel.queue_delete(rung)
        await consumer.assign([], 0)
    assert ready.body == b"ready"
    assert (await channel.basic_get(rung)).body == b"early"


async def test_a_deleted_queue_of_dead_letters_is_declared_again(make_backend, conf, channel):
    broker = make_backend().broker
    await broker.bury("jobs", b"first")
    await channel.queue_delete(f"{conf['namespace']}.jobs.dead")
    await broker.bury("jobs", b"second")
    assert (await channel.basic_get(f"{conf['namespace']}.jobs.dead")).body == b"second"


async def test_a_start_that_fails_spends_no_delivery(app, double, conf, channel, make_backend):
    await double.enqueue(1)
    await channel.queue_declare(f"{conf['namespace']}.default.pool", durable=True)
    with pytest.raises(ImproperlyConfigured, match="other arguments"):
        async with app.worker():
            pass
    async with consuming(make_backend().broker, [Lane("default", "inline")]) as consumer:
        assert [each.crashes for each in await take(consumer, 1)] == [0]


@pytest.mark.parametrize("trait", ["durable", "exclusive"])
async def test_a_queue_with_other_arguments_is_named_and_harms_no_other(
    app, double, conf, channel, trait
):
    await channel.queue_declare(f"{conf['namespace']}.taken.inline", **{trait: True})
    clash, fine = await asyncio.gather(
        double.options(queue="taken").enqueue(1), double.enqueue(2), return_exceptions=True
    )
    assert isinstance(clash, ImproperlyConfigured)
    assert "taken.inline' exists on RabbitMQ with other arguments" in str(clash)
    with pytest.raises(ImproperlyConfigured, match="other arguments"):
        async with app.worker(queues=["taken"]):
            pass
    async with app.worker():
        assert await fine.result(20) == 4


async def test_a_foreign_message_keeps_its_headers_in_the_dead_letters(app, conf, channel):
    async with app.worker():
        await channel.basic_publish(
            b"[[], {}]",
            routing_key=f"{conf['namespace']}.default.inline",
            properties=Basic.Properties(headers={"task": "legacy.add"}),
        )
        (letter,) = await until_letters(app)
    await until_stats(app, dead=1)
    buried = await channel.basic_get(f"{conf['namespace']}.default.dead")
    assert (letter.body, buried.header.properties.headers["task"]) == (b"[[], {}]", "legacy.add")


async def test_a_delay_beyond_the_longest_is_refused(double):
    with pytest.raises(InvalidArgument, match="310 days"):
        await double.options(countdown="52 weeks").enqueue(1)


async def test_celerys_spelling_of_the_url_works(rabbit_server, kind):
    async with App(broker=f"pyamqp://guest@127.0.0.1:{rabbit_server.port}//") as app:
        assert (await app.queues.stats())["default"].dead == 0


@pytest.mark.parametrize(
    ("login", "vhost", "cause"),
    [
        ("guest:hunter2", "", "Login was refused"),
        ("guest:guest", "nowhere", "virtual host 'nowhere'"),
    ],
)
async def test_a_wrong_password_or_virtual_host_is_named(rabbit_server, kind, login, vhost, cause):
    with pytest.raises(ImproperlyConfigured, match=cause) as caught:
        async with App(broker=f"amqp://{login}@127.0.0.1:{rabbit_server.port}/{vhost}"):
            pass
    assert "hunter2" not in str(caught.value)


async def test_in_a_memory_alarm_enqueue_fails_in_time_and_workers_drain(make_app, rabbit_server):
    app = make_app(broker_connection_timeout=1, task_ignore_result=True)
    gate, ran = asyncio.Event(), []

    @app.task
    async def job(number: int) -> None:
        await gate.wait()
        ran.append(number)

    await app.enqueue_many(map(job.call, range(50)))
    await job.options(queue="unserved").enqueue(50)
    async with app.worker(worker_coroutines=2), contextlib.AsyncExitStack() as later:
        await app.control.revoke("known", timeout=20)
        await asyncio.to_thread(rabbit_server.ctl, "set_vm_memory_high_watermark", "0.000001")
        try:

            async def refused():
                try:
                    await job.enqueue(-1)
                except EnqueueFailed as error:
                    return error

            held_up = await until(refused)
            assert held_up.outcome_unknown
            assert "blocking publishers" in str(held_up)
            assert not (await refused()).outcome_unknown
            gate.set()
            await until(lambda: set(ran) >= set(range(50)))
            await later.enter_async_context(app.worker(queues=["unserved"], hostname="late@host"))
            await until(lambda: 50 in ran)
        finally:
            gate.set()
            await asyncio.to_thread(rabbit_server.ctl, "set_vm_memory_high_watermark", "0.4")

        async def accepted():
            return not await refused()

        async def caught_up():
            return await app.control.inspect("late@host").revoked() == {"late@host": ["known"]}

        await until(accepted)
        await until(caught_up)


@pytest.mark.faults
async def test_a_restart_and_the_consumer_timeout_rerun_nothing(
    tmp_path, channel, redis_server, kind, caplog
):
    version = channel.connection.server_properties["version"].split(".")
    limit_is_lifted = tuple(map(int, version[:2])) >= (3, 12)
    with RabbitServer(tmp_path, consumer_timeout=1000, channel_tick_interval=200) as server:
        app = App(broker=server.url, store=redis_server.url, namespace="restart")
        gate, runs, clock = asyncio.Event(), [], app.task(asyncio.sleep, name="clock")

        @app.task
        async def slow(name: str) -> str:
            runs.append(name)
            await gate.wait()
            return name

        async with app, app.worker(worker_heartbeat_interval=0.1), app.events.subscribe() as events:
            running = await slow.enqueue("running")
            if limit_is_lifted:
                await (await clock.options(countdown=2.5).enqueue(0)).result(20)
                assert "consumer_timeout" not in caplog.text
            else:
                await until(lambda: "consumer_timeout" in caplog.text)
            delayed = await slow.options(countdown=1).enqueue("delayed")
            for command in ("stop_app", "start_app"):
                await asyncio.to_thread(server.ctl, command)
            gate.set()
            assert [await running.result(60), await delayed.result(60)] == ["running", "delayed"]
            await until_stats(app, ready=0, dead=0)
            await until_resumed(app, events)
        assert runs == ["running", "delayed"]


async def test_a_multiple_ack_does_not_overtake_single_ones(make_backend):
    broker, lane, losses = make_backend().broker, Lane("jobs", "inline"), []
    consumer = broker.consume(lambda: losses.append(1))
    await consumer.assign([lane], 100)

    async def settle_after(turns, deliveries):
        for _ in range(turns):
            await asyncio.sleep(0)
        await consumer.settle([(each, ACK) for each in deliveries])

    for turns in range(8):  # the race is won or lost by a turn of the loop
        await broker.publish_all([Outgoing(lane, b"")] * 100)
        held = []
        while len(held) < 100:
            held += await consumer.fetch(100)
        first, *middle, last = held
        await asyncio.gather(settle_after(0, middle), settle_after(turns, [first, last]))
    assert losses == []
    await consumer.close()
