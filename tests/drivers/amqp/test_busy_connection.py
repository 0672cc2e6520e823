"""Counting on a connection that is busy, as a dashboard's is during a bulk action."""

import asyncio

import pytest
from aiormq.abc import ChannelFrame
from pamqp.heartbeat import Heartbeat

from aqworker.runtime.timing import stop


@pytest.mark.on("amqp")
async def test_asking_about_a_missing_queue_does_not_break_a_busy_connection(broker):
    namespace = broker._dead._namespace
    async with namespace.connection.own_channel() as channel:

        async def keep_busy():
            while True:
                await channel.raw.write_queue.put(ChannelFrame.marshall(0, [Heartbeat()]))

        writers = [asyncio.create_task(keep_busy()) for _ in range(20)]
        try:
            for _ in range(5):
                assert await namespace.count_ready("missing") is None
        finally:
            await stop(*writers)
        assert not channel.raw.is_closed
