"""Looking changes nothing, on a RabbitMQ whose policy limits deliveries."""

import asyncio
import contextlib
import json
import time

import pytest
from pamqp.commands import Basic

from aqworker import BrokerUnavailable
from aqworker.drivers.amqp.connection.connection import AmqpConnection
from aqworker.drivers.amqp.publishing.confirms import ConfirmingPublisher
from aqworker.drivers.amqp.topology import Namespace, Publication, Topology
from aqworker.drivers.broker import Lane, Outgoing
from tests.support.drivers import LANE, bodies, consuming, delayed_bodies, publish, take
from tests.support.letters import bury, letter
from tests.support.waiting import until

pytestmark = [pytest.mark.on("amqp"), pytest.mark.faults]

LOOKS = range(4)
IDS = [f"job-{number}" for number in range(20)]


@pytest.fixture(scope="module")
def policy(rabbit_server):
    rabbit_server.ctl("set_policy", "hosted", "^hosted-", '{"delivery-limit": 2}')


@pytest.fixture
def conf(conf, policy):
    return conf | {"namespace": f"hosted-{conf['namespace']}"}


@pytest.fixture
async def broker(app):
    return app.backend().broker


@pytest.fixture
def topology(conf):
    return Topology(conf["namespace"])


@pytest.fixture
async def store_uncopied(app, topology):
    """Publish with no listing copy, as the first release did."""
    connection = AmqpConnection(app.conf.broker, timeout=20)
    publisher = ConfirmingPublisher(Namespace(connection, topology))

    async def store(message):
        assert await publisher.send([message]) == [None]

    yield store
    await connection.close()


async def listed(app, **options):
    return [each.id for each in await app.dead_letters.list(**options)]


async def count(channel, queue):
    return (await channel.queue_declare(queue, passive=True)).message_count


def delayed_task(id, delay):
    return json.dumps({"v": 1, "id": id, "task": "t", "eta": time.time() + delay}).encode()


async def test_listing_letters_deletes_none_and_keeps_their_order(app, broker):
    await bury(broker, *map(letter, IDS))
    for _ in LOOKS:
        assert await listed(app, limit=3) == IDS[:3]
        assert (await app.dead_letters.get(IDS[9])).id == IDS[9]
    assert await listed(app) == IDS


async def test_removing_letters_wears_out_no_others(app, broker, channel, topology):
    await bury(broker, *map(letter, IDS))
    for id in reversed(IDS[-5:]):
        assert await app.dead_letters.discard(id) == 1
        assert await listed(app, limit=3) == IDS[:3]
    assert await count(channel, topology.dead("default").queue) == 15
    assert len(await app.dead_letters.replay_all()) == 15
    assert await count(channel, topology.dead("default").queue) == 0


async def test_readers_at_once_each_see_everything(app, make_app, broker):
    await bury(broker, *map(letter, IDS))
    await publish(broker, b"a", b"b", delay=3600)
    apps = [app, app, make_app(), make_app()]
    assert await asyncio.gather(*map(listed, apps)) == [IDS] * 4
    brokers = [each._client.session().backend.broker for each in apps]
    seen = await asyncio.gather(*map(delayed_bodies, brokers))
    assert seen == [[b"a", b"b"]] * 4


async def test_readers_that_are_cut_off_midway_harm_nothing(app, broker, make_backend):
    await bury(broker, *map(letter, IDS))
    for _ in LOOKS:
        doomed = make_backend().broker
        async with contextlib.aclosing(doomed.dead("default")) as pages:
            await anext(pages)
            await doomed._inbound.connection.drop()
    assert await listed(app) == IDS


async def test_letters_of_the_first_release_are_listed_and_keep_their_time_of_expiry(
    app, broker, topology, store_uncopied, channel
):
    await store_uncopied(Publication(topology.dead("default"), letter("brief"), lifetime=0.001))
    for id in IDS[:5]:
        await store_uncopied(Publication(topology.dead("default"), letter(id), lifetime=3600))
    await bury(broker, letter("new"))
    for _ in LOOKS:
        assert await listed(app, limit=5) == IDS[:5]
    assert await listed(app) == [*IDS[:5], "new"]
    first = await channel.basic_get(topology.dead("default").queue)
    assert 3_500_000 < int(first.header.properties.expiration) < 3_599_900


async def test_a_listing_is_put_right_whatever_has_befallen_it_or_the_letters(
    app, broker, topology, channel
):
    dead = topology.dead("default")
    await bury(broker, *map(letter, IDS[:3]))
    assert await listed(app) == IDS[:3]
    await channel.queue_delete(dead.copy_to)
    assert await listed(app) == IDS[:3]

    twice = await channel.basic_get(dead.queue)  # as a reader that is killed can leave one
    await channel.basic_publish(
        twice.body, routing_key=dead.queue, properties=twice.header.properties
    )
    await channel.basic_nack(twice.delivery_tag)

    async def is_back():
        return await count(channel, dead.queue) == 4

    await until(is_back)
    assert (await listed(app), await count(channel, dead.queue)) == (IDS[:3], 3)

    await channel.queue_purge(dead.queue)
    assert await listed(app) == []


async def test_a_listing_catches_up_with_what_happened_while_its_node_was_down(
    app, broker, topology, store_uncopied, monkeypatch
):
    declare = broker._inbound.declare_listing

    async def declare_only_temporary(name, is_temporary=False):
        return is_temporary and await declare(name, is_temporary)

    await bury(broker, *map(letter, IDS[:2]))
    assert await listed(app) == IDS[:2]
    with monkeypatch.context() as outage:
        outage.setattr(broker._inbound, "declare_listing", declare_only_temporary)
        await store_uncopied(Publication(topology.dead("default"), letter("new"), lifetime=3600))
        assert await app.dead_letters.discard(IDS[0]) == 1
    assert await listed(app) == [IDS[1], "new"]


async def test_listing_delayed_messages_brings_none_forward(broker, topology, store_uncopied):
    old, new = delayed_task("old", 3000), delayed_task("new", 3276.8)
    await store_uncopied(topology.task(Outgoing(LANE, old, 3276.8)))
    await publish(broker, new, delay=3276.8)
    for _ in LOOKS:
        assert await delayed_bodies(broker) == [old, new]
    assert (await broker.depth("jobs", ["inline"])).ready == 0


async def test_a_delayed_message_that_the_limit_has_pushed_on_is_delayed_again(
    broker, topology, channel
):
    await publish(broker, early := delayed_task("early", 3276.8), delay=3276.8)

    async def push():
        if tag := (await channel.basic_get(topology.delay_level(15))).delivery_tag:
            await channel.basic_nack(tag)
        return await count(channel, topology.lane(LANE).queue)

    await until(push)
    await publish(broker, b"ready")
    async with consuming(broker) as consumer:
        assert bodies(await take(consumer, 1)) == [b"ready"]
        await consumer.assign([], 0)
    assert await delayed_bodies(broker) == [early]


async def test_a_delayed_message_with_no_usable_queue_outlasts_the_tries_to_send_it_on(
    make_backend, topology, channel
):
    broker, lane = make_backend().broker, topology.lane(LANE).queue
    await publish(broker, b"elsewhere", lane=Lane("other", "inline"))
    await channel.queue_declare(lane, durable=True)  # in the way
    started = Basic.Properties(headers={"aq-started": "mark"})
    await channel.basic_publish(
        b"homeless", exchange=topology.unrouted, routing_key=lane, properties=started
    )
    for _ in LOOKS:
        await broker._delayed.rescue_unrouted()
    await channel.queue_delete(lane)
    await broker._delayed.rescue_unrouted()
    rescued = await channel.basic_get(lane)
    assert (rescued.body, rescued.header.properties.headers["aq-started"]) == (b"homeless", "mark")


async def test_in_an_alarm_letters_can_be_listed_and_cleared_and_none_is_worn_out(
    make_app, rabbit_server, channel, topology
):
    app = make_app(broker_connection_timeout=1)
    await bury(app.backend().broker, *map(letter, IDS[:3]))
    assert await listed(app) == IDS[:3]
    await asyncio.to_thread(rabbit_server.ctl, "set_vm_memory_high_watermark", "0.000001")
    try:
        for _ in LOOKS:
            with pytest.raises(BrokerUnavailable, match="blocking publishers"):
                await app.dead_letters.discard(IDS[2])
            assert await listed(app) == IDS[:3]
        assert await app.dead_letters.discard_all() == 3
    finally:
        await asyncio.to_thread(rabbit_server.ctl, "set_vm_memory_high_watermark", "0.4")
