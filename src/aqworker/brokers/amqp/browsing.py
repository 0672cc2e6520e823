"""Looking through a queue, for which AMQP has no command: messages are taken, and then put back."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import NamedTuple

from aiormq import Channel
from aiormq.abc import DeliveredMessage
from aiormq.exceptions import ChannelNotFoundEntity
from pamqp.commands import Basic

from aqworker.connections.amqp import AmqpConnection
from aqworker.errors import AqworkerError

# A timeout drops the connection, and with it every task that is running.
_PATIENCE = 3


class Seen(NamedTuple):
    message: DeliveredMessage
    remove: Callable[[], Awaitable[None]]


async def count_ready(connection: AmqpConnection, queue: str) -> int:
    """Count a queue's waiting messages, without creating it."""
    async with connection.scratch_channel() as channel, connection.guard(patience=_PATIENCE):
        return await _count(channel, queue)


async def browse(connection: AmqpConnection, queue: str) -> AsyncGenerator[Seen]:
    """Yield the messages that are waiting now.

    Those that are not removed go back to the head of the queue at the end, in any order.
    """
    count = removed = 0

    async def remove(message: DeliveredMessage) -> None:
        nonlocal removed
        async with connection.guard():
            await message.channel.basic_ack(message.delivery_tag or 0)
        removed += 1

    try:
        async with connection.scratch_channel() as channel:
            async with connection.guard(patience=_PATIENCE):
                count = await _count(channel, queue)
            for _ in range(count):
                async with connection.guard(patience=_PATIENCE):
                    message = await channel.basic_get(queue)
                if not isinstance(message.delivery, Basic.GetOk):
                    count = 0  # another reader has the rest
                    break
                yield Seen(message, functools.partial(remove, message))
    finally:
        if count > removed:
            await _until_back(connection, queue, count - removed)


async def _until_back(connection: AmqpConnection, queue: str, expected: int) -> None:
    """The server requeues a moment after the channel closes, and the next reader must see all."""
    with contextlib.suppress(AqworkerError):
        for _ in range(50):  # not for ever: some may have expired, or gone to another reader
            if await count_ready(connection, queue) >= expected:
                return
            await asyncio.sleep(0.01)


async def _count(channel: Channel, queue: str) -> int:
    try:
        return (await channel.queue_declare(queue, passive=True)).message_count or 0
    except ChannelNotFoundEntity:
        return 0
