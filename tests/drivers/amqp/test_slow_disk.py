"""RabbitMQ holds back acks while a queue's disk is behind, and drops them if the channel closes."""

import asyncio
import time

import aiormq
import pytest

from aqworker.drivers.broker import ACK
from tests.support.drivers import LANE, consuming, numbered, publish, take
from tests.support.letters import bury, letter
from tests.support.waiting import until

pytestmark = pytest.mark.on("amqp")

_STALL = "sys:suspend(ra_log_wal), timer:apply_after(200, sys, resume, [ra_log_wal]).\n"


@pytest.fixture(autouse=True)
def slow_disk(rabbit_server, monkeypatch):
    """Whenever acks begin to arrive, the quorum queues write nothing for a while."""
    ack, stalled_until = aiormq.Channel.basic_ack, 0

    def stall_and_ack(*args, **kwargs):
        nonlocal stalled_until
        if time.monotonic() > stalled_until:
            rabbit_server.evaluate(_STALL)
            stalled_until = time.monotonic() + 0.2  # from now, or a slow call would recur each time
        return ack(*args, **kwargs)

    monkeypatch.setattr(aiormq.Channel, "basic_ack", stall_and_ack)


async def left_in(channel, queue):
    """Count what waits, once the queue has taken back whatever closed channels held."""

    async def settled():
        counts = await channel.queue_declare(queue, passive=True)
        return not counts.consumer_count and counts

    return (await until(settled)).message_count


@pytest.mark.parametrize("kept", [0, 1, 110])
async def test_removed_letters_stay_removed(app, broker, channel, kept):
    await bury(broker, *(letter(f"job-{number}") for number in range(kept + 60)))
    ids = [each.id for each in await app.dead_letters.list(limit=None)]
    assert await app.dead_letters.discard(*ids[kept:]) == 60
    assert await left_in(channel, broker._names.dead("default").queue) == kept


async def test_letters_that_are_passed_over_are_not_doubled(app, broker, channel):
    await bury(broker, *(letter(f"job-{number}") for number in range(100)))
    *_, last = await app.dead_letters.list(limit=None)
    assert await app.dead_letters.discard(last.id) == 1
    assert await left_in(channel, broker._names.dead("default").queue) == 99


async def test_purged_tasks_stay_purged(broker, channel):
    await publish(broker, *numbered(60))
    assert len([body async for batch in broker.purge(LANE) for body in batch]) == 60
    assert await left_in(channel, broker._names.lane(LANE).queue) == 0


@pytest.mark.parametrize("backlog", [0, 5])
async def test_tasks_that_end_during_a_shutdown_are_not_delivered_again(broker, channel, backlog):
    await publish(broker, *numbered(80))
    async with consuming(broker) as consumer:
        running = await take(consumer, 80)
        await consumer.assign([], 0)
        await publish(broker, *[b"waits"] * backlog)
        for delivery in reversed(running):
            await consumer.settle([(delivery, ACK)])
    assert await left_in(channel, broker._names.lane(LANE).queue) == backlog
    async with consuming(broker) as consumer:
        assert not any(each.crashes for each in await take(consumer, backlog))


async def test_no_task_that_was_marked_as_started_comes_back_unmarked(broker, channel):
    await publish(broker, *numbered(80))
    async with consuming(broker) as consumer:
        assert all(await asyncio.gather(*map(consumer.mark_started, await take(consumer, 80))))
        await broker._inbound.connection.drop()  # as if the last one had killed its worker
    assert await left_in(channel, broker._names.lane(LANE).queue) == 0
