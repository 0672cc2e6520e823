"""A quorum queue counts a redelivery for whatever is on its way to a consumer that is cancelled."""

import asyncio

import pytest

from aqworker.drivers.amqp.consuming import channel as consumer_channel
from aqworker.drivers.amqp.publishing.publisher import Publisher
from aqworker.drivers.broker import ACK
from tests.support.drivers import LANE, consuming, numbered, publish, take
from tests.support.waiting import until, until_stats

pytestmark = pytest.mark.on("amqp")

_STALL = "sys:suspend(ra_log_wal), timer:apply_after(300, sys, resume, [ra_log_wal]).\n"


@pytest.mark.parametrize("backlog", [2, 10])
@pytest.mark.parametrize(
    ("lanes", "window"), [([], 0), ([], 4), ([LANE], 6)], ids=["shutdown", "pause", "resize"]
)
async def test_a_busy_consumer_that_is_cancelled_counts_no_crash(
    broker, rabbit_server, monkeypatch, lanes, window, backlog
):
    """The disk is slow, so the last acks make room only when the cancellation is due."""
    monkeypatch.setattr(consumer_channel, "_MOST_TIME_TO_FILL", 60)
    await publish(broker, *numbered(4 + backlog))
    async with consuming(broker, window=4) as consumer:
        finished = await take(consumer, 4)
        await asyncio.to_thread(rabbit_server.evaluate, _STALL)
        await consumer.settle([(each, ACK) for each in finished])
        await consumer.assign(lanes, window)
        await consumer.assign([LANE], 100)
        assert [each.crashes for each in await take(consumer, backlog)] == [0] * backlog


@pytest.mark.faults
async def test_a_task_that_returns_before_its_release_is_confirmed_runs(
    proxy, make_app, monkeypatch
):
    """A worker gives back its prefetch when it loses its connection, and gets it again at once."""
    app, started, gate = make_app(worker_coroutines=1), [], asyncio.Event()
    send = Publisher.send

    async def confirm_late(*args, **kwargs):
        errors = await send(*args, **kwargs)
        await asyncio.sleep(0.3)
        return errors

    @app.task(ignore_result=True)
    async def hold(number: int) -> None:
        started.append(number)
        await gate.wait()

    async with app.worker() as worker:
        await app.enqueue_many([hold.call(0), hold.call(1)])
        await until(lambda: started and worker.parts.held_runs.reserved())
        monkeypatch.setattr(Publisher, "send", confirm_late)
        proxy.cut()
        await until(lambda: not worker.parts.held_runs.reserved())
        gate.set()
        await until(lambda: 1 in started)
        await until_stats(app, ready=0, unacked=0)
