import asyncio
import gc

import pytest

from aqworker.drivers.amqp.consuming.inbox import Inbox
from aqworker.drivers.broker import ACK, Delivery, Lane
from tests.support.drivers import LANE, consuming, publish, take
from tests.support.waiting import until

QUEUE_NAMES = "[binary_to_list(Name) || {_, _, _, Name} <- rabbit_amqqueue:list_names()].\n"


def test_an_inbox_keeps_only_its_limit_in_memory():
    inbox = Inbox(250)
    sent = [Delivery(LANE, bytes([number]) * 100, number) for number in range(10)]
    inbox.add(Delivery(other := Lane("other", "inline"), bytes(300), None))
    inbox.discard(other)
    for delivery in sent:
        inbox.add(delivery)
    assert len(inbox._spools[LANE]) == 7
    assert inbox.take(LANE, 100, 10_000) == (sent, 1000)


@pytest.mark.on("amqp")
async def test_closed_channels_leave_nothing_on_their_connection(make_backend):
    broker = make_backend().broker

    async def futures_after_fifty_channels():
        for _ in range(25):
            await broker.depth("missing", [])  # the server closes this channel
            async with broker._inbound.connection.own_channel():
                pass
        gc.collect()
        return sum(issubclass(type(each), asyncio.Future) for each in gc.get_objects())

    before = await futures_after_fifty_channels()
    assert await futures_after_fifty_channels() < before + 20


@pytest.mark.faults
@pytest.mark.on("amqp")
async def test_a_consumer_takes_its_started_message_back_after_each_lost_connection(
    proxy, make_backend, rabbit_server, conf
):
    broker = make_backend().broker
    await publish(broker, b"once")
    async with consuming(broker) as consumer:
        (delivery,) = await take(consumer, 1)
        assert await consumer.mark_started(delivery)
        (mark,) = consumer._started._marks.values()
        for _ in range(2):
            channel = mark.copy.channel
            proxy.go_down()
            await asyncio.sleep(1.1)  # for which a copy waits in the first queue
            proxy.come_up()
            await until(lambda: mark.copy.channel is not channel and mark.copy.tag == 2)  # noqa: B023
        assert await consumer.settle([(delivery, ACK)]) == [True]
    names = await asyncio.to_thread(rabbit_server.evaluate, QUEUE_NAMES)
    assert f"{conf['namespace']}.jobs" in names
    assert f"{conf['namespace']}.listener" not in names


@pytest.mark.on("amqp")
async def test_a_delivery_costs_no_asyncio_task(make_backend):
    """aiormq would start one for each, if a release of it went round `Deliveries`."""
    broker, loop, started = make_backend().broker, asyncio.get_running_loop(), []

    def note(loop, coroutine, **options):
        started.append(coroutine.__qualname__)
        return asyncio.Task(coroutine, loop=loop, **options)

    await publish(broker, b"one", b"two")
    loop.set_task_factory(note)
    try:
        async with consuming(broker) as consumer:
            await take(consumer, 2)
    finally:
        loop.set_task_factory(None)
    assert started
    assert not [name for name in started if "on_message" in name]
