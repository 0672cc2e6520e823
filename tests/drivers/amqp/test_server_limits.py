"""The limits that hosted RabbitMQ has."""

import asyncio
import contextlib

import pytest
from aiormq.exceptions import ChannelPreconditionFailed, ConnectionNotAllowed
from pamqp.commands import Connection

from aqworker import BrokerUnavailable, EnqueueFailed, Queue, Retry, current_job
from aqworker.config.urls import parse_url
from aqworker.drivers.amqp.connection.errors import ObjectLimit, explain, explain_refused_vhost
from aqworker.drivers.broker import ACK, Lane, Outgoing, Replace
from aqworker.errors import TooManyConnections
from tests.support.drivers import LANE, Ear, consuming, delayed_bodies, publish, take
from tests.support.waiting import until

on_rabbitmq = pytest.mark.on("amqp")
every_limit = pytest.mark.parametrize(
    ("scope", "what"), [("vhost", "connections"), ("user", "connections"), ("user", "channels")]
)
URL = parse_url("amqp://localhost/shop")


@on_rabbitmq
@every_limit
async def test_a_limit_on_connections_or_channels_is_named_and_waited_out(
    tenant, app, note, ran, make_app, every_outage, caplog, scope, what
):
    await tenant.limit(scope, what, 0)
    with pytest.raises(EnqueueFailed, match=f"limit on {what}.*Nothing was enqueued") as caught:
        await note.enqueue("refused")
    assert "hunter2" not in str(caught.value)

    async with contextlib.AsyncExitStack() as stack:
        starting = asyncio.create_task(stack.enter_async_context(app.worker()))
        await until(lambda: f"limit on {what}" in caplog.text)
        await tenant.limit(scope, what, -1)
        await starting

        caplog.clear()
        await tenant.limit(scope, what, 0)
        await tenant.disconnect()
        await until(lambda: f"limit on {what}" in caplog.text)
        await tenant.limit(scope, what, -1)
        await make_app().send(note.name, ["accepted"])
        await until(lambda: ran == ["accepted"])


@on_rabbitmq
async def test_a_starting_scheduler_waits_out_a_limit_on_connections(tenant, app, note, caplog):
    app.schedule("tick", note.call("tick"), every=3600)
    await tenant.limit("vhost", "connections", 0)
    async with contextlib.AsyncExitStack() as stack:
        starting = asyncio.create_task(stack.enter_async_context(app.scheduler()))
        await until(lambda: "limit on connections" in caplog.text)
        await tenant.limit("vhost", "connections", -1)
        await starting


@on_rabbitmq
@pytest.mark.parametrize("priorities", [1, 13])
async def test_starts_that_run_into_a_limit_on_channels_count_no_crash(
    tenant, make_backend, priorities
):
    tracks = [[Lane("jobs", f"{track}-{n}") for n in range(priorities)] for track in "abc"]
    await publish(make_backend().broker, b"waiting", lane=tracks[0][-1])

    async def start():
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback((backend := make_backend()).close)
            consumers = [consuming(backend.broker, lanes) for lanes in tracks]
            first, *_ = [await stack.enter_async_context(each) for each in consumers]
            return await take(first, 1)

    for limit in range(1, 20):
        await tenant.limit("user", "channels", limit)
        with contextlib.suppress(TooManyConnections):
            (delivery,) = await start()
            break
    assert delivery.crashes == 0


@on_rabbitmq
async def test_a_consumer_at_the_limit_on_channels_keeps_its_deliveries(
    tenant, make_backend, monkeypatch
):
    broker, losses, rounds = make_backend(broker_connection_timeout=1).broker, [], []
    rescue = broker._delayed.rescue_unrouted

    async def counted_rescue():
        try:
            await rescue()
        finally:
            rounds.append(1)

    monkeypatch.setattr(broker._delayed, "rescue_unrouted", counted_rescue)
    await publish(broker, b"running")
    async with consuming(broker, on_lost=lambda: losses.append(1)) as consumer:
        (delivery,) = await take(consumer, 1)
        await tenant.limit("user", "channels", 0)
        rounds.clear()
        await until(lambda: len(rounds) > 1)
        assert (await consumer.settle([(delivery, ACK)]), losses) == ([True], [])


@on_rabbitmq
async def test_the_first_start_mark_at_the_limit_on_channels_costs_no_delivery(
    tenant, make_backend
):
    broker, losses = make_backend(broker_connection_timeout=1).broker, []
    await publish(broker, b"running", b"at most once")
    async with consuming(broker, on_lost=lambda: losses.append(1)) as consumer:
        running, to_mark = await take(consumer, 2)
        await tenant.limit("user", "channels", 0)
        with contextlib.suppress(BrokerUnavailable):  # its copy may have to wait for a publisher
            await consumer.mark_started(to_mark)
        assert (await consumer.settle([(running, ACK)]), losses) == ([True], [])


@on_rabbitmq
async def test_a_node_at_its_limit_on_connections_is_named_and_works_again(tenant, make_app):
    """Older nodes leave the connection waiting, and newer ones refuse it."""
    app = make_app(broker_connection_timeout=1)

    def limit(count):
        return tenant.evaluate(
            f"application:set_env(rabbit, connection_max, {count}),"
            f"[ranch:set_max_connections(Ref, {count}) || Ref <- maps:keys(ranch:info())]"
        )

    async def refusal():
        try:
            await make_app(broker_connection_timeout=1).send("task")
        except EnqueueFailed as error:
            return error

    await limit(1)
    try:
        refused = await until(refusal)  # each of the node's acceptors lets one more in
    finally:
        await limit("infinity")
    assert "limit on connections" in str(refused)
    assert not refused.outcome_unknown
    await app.send("task")


@pytest.mark.parametrize(
    ("said", "expected", "named"),
    [
        ("connection refused: node connection limit (5) is reached", TooManyConnections, "conn"),
        ("number of channels opened on node 'n' has reached the max", TooManyConnections, "chan"),
        ("cannot declare queue 'q': queue limit in cluster (9) is reached", ObjectLimit, "queues"),
        ("cannot declare exchange 'x': exchange limit of 9 is reached", ObjectLimit, "exchanges"),
    ],
)
def test_the_limits_of_newer_servers_are_named(said, expected, named):
    raised = ChannelPreconditionFailed if expected is ObjectLimit else ConnectionNotAllowed
    error = explain(raised(said), URL)
    assert type(error) is expected
    assert f"at its limit on {named}" in str(error)


def test_a_virtual_host_that_is_down_is_an_outage():
    error = explain_refused_vhost(Connection.Close(541, "INTERNAL_ERROR - vhost is down"), URL)
    assert type(error) is BrokerUnavailable


@on_rabbitmq
async def test_a_limit_on_queues_is_named_with_the_need_and_refuses_only_new_queues(
    tenant, app, note
):
    await note.enqueue("first")
    await tenant.limit("vhost", "queues", len(await tenant.queues()))
    new, delayed, old = await asyncio.gather(
        note.options(queue="new").enqueue("new"),
        note.options(countdown=60).enqueue("delayed"),
        note.enqueue("old"),
        return_exceptions=True,
    )
    assert not isinstance(old, Exception)
    for error in (new, delayed):
        assert isinstance(error, EnqueueFailed)
        assert not error.outcome_unknown
        assert "at its limit on queues" in str(error)
        assert "7 for each of its queues" in str(error)
    with pytest.raises(BrokerUnavailable, match="at its limit on queues"):
        async with app.worker():
            pass


@on_rabbitmq
async def test_at_a_limit_on_queues_a_retry_and_a_dead_letter_wait_and_other_tasks_run(
    tenant, app, note, ran, every_outage, caplog
):
    @app.task(retry=Retry(2, backoff=0.2))
    async def doomed() -> None:
        await tenant.limit("vhost", "queues", len(await tenant.queues()))
        ran.append(current_job().attempt)
        raise OSError

    async with app.worker():
        await doomed.enqueue()
        for attempt in (1, 2):
            await until(lambda: attempt in ran)  # noqa: B023
            caplog.clear()
            await until(lambda: "limit on queues" in caplog.text)
            await note.enqueue(f"after {attempt}")
            await until(lambda: f"after {attempt}" in ran)  # noqa: B023
            await tenant.limit("vhost", "queues", -1)
        assert len(await until(app.dead_letters.list)) == 1
    assert ran == [1, "after 1", 2, "after 2"]


@on_rabbitmq
async def test_at_a_limit_on_queues_a_listing_fails_rather_than_seem_empty(tenant, make_backend):
    broker = make_backend().broker
    await publish(broker, b"later", delay=3000)
    await tenant.limit("vhost", "queues", len(await tenant.queues()) + 1)
    with pytest.raises(BrokerUnavailable, match="at its limit on queues"):
        await delayed_bodies(broker)
    await tenant.limit("vhost", "queues", -1)
    assert await delayed_bodies(broker) == [b"later"]


@on_rabbitmq
async def test_a_successor_is_sent_once_while_another_waits_for_its_queue(tenant, make_backend):
    broker, new = make_backend().broker, Lane("new", "inline")
    await publish(broker, b"parent")
    async with consuming(broker) as consumer:
        (parent,) = await take(consumer, 1)
        await consumer.assign([], 0)
        await tenant.limit("vhost", "queues", len(await tenant.queues()))
        settling = [(parent, Replace([Outgoing(LANE, b"a"), Outgoing(new, b"b")]))]
        for _ in range(3):
            with pytest.raises(BrokerUnavailable, match="limit on queues"):
                await consumer.settle(settling)
        await tenant.limit("vhost", "queues", -1)
        assert await consumer.settle(settling) == [True]
    assert [(await broker.depth(name, ["inline"])).ready for name in ("jobs", "new")] == [1, 1]


@on_rabbitmq
async def test_no_channel_has_more_than_ten_consumers(tenant, make_app):
    names, ran = ["a", "b", "c"], []
    app = make_app(task_queues=[Queue(name, priorities=4) for name in names])

    @app.task
    async def job(queue: str, priority: int) -> None:
        ran.append((queue, priority))

    async def serve(queues):
        ran.clear()
        sent = [(queue, priority) for queue in queues for priority in range(4)]
        for queue, priority in sent:
            await job.options(queue=queue, priority=priority).enqueue(queue, priority)
        await until(lambda: sorted(ran) == sent)
        counts = await tenant.consumers_by_channel()
        assert max(counts) <= 10
        assert sum(counts) >= 9 * len(queues)

    async with app.worker(queues=names):
        await serve(names)
        await app.control.cancel_consumer("a", reply=True, timeout=20)
        await app.control.add_consumer("a", reply=True, timeout=20)
        await app.control.pool_grow(reply=True, timeout=20)
        await serve(names)


@on_rabbitmq
async def test_priorities_hold_across_channels_and_a_closed_one_costs_only_its_own(make_backend):
    broker, losses = make_backend().broker, []
    lanes = [Lane("jobs", f"inline-{level}") for level in range(13)]
    for number, lane in enumerate(lanes):
        await publish(broker, b"%d" % number, lane=lane)
    async with consuming(broker, lanes, window=5, on_lost=lambda: losses.append(1)) as consumer:
        await until(lambda: len(consumer._lanes.inbox.lanes()) == 13)
        taken = await take(consumer, 13)
        assert [each.lane for each in taken] == lanes
        await taken[-1].receipt.channel.channel.close()
        await until(lambda: losses)
        assert await consumer.holds(taken) == [True] * 3 + [False] * 10
        assert {each.lane for each in await take(consumer, 10)} == set(lanes[3:])


@on_rabbitmq
async def test_a_member_that_subscribes_again_adds_no_consumer(make_backend):
    broker = make_backend().broker
    await broker.join("topic", None)
    for _ in range(3):
        unsubscribe = broker.subscribe("topic", Ear())
        await broker.catch_up()
        unsubscribe()
        await broker.catch_up()
    assert (await broker.roster("topic")).live == 1
