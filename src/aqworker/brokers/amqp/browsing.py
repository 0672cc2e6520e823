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
from aqworker.timing import wait_for_event

# A timeout drops the connection, and with it every task that is running.
_PATIENCE = 3
_PEEK = 1000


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


async def peek(connection: AmqpConnection, queue: str) -> list[DeliveredMessage] | None:
    """Return the head of a queue, or None if there is no such queue.

    Only the head of a delay queue can expire, so its order must survive. It does if one consumer
    at a time takes the messages, and takes at least all that an earlier one has put back.
    """
    head: list[DeliveredMessage] = []
    enough = asyncio.Event()

    async def on_message(message: DeliveredMessage) -> None:
        head.append(message)
        if len(head) >= min(count, _PEEK):
            enough.set()

    async with connection.scratch_channel() as channel, connection.guard(patience=_PATIENCE):
        try:
            found = await channel.queue_declare(queue, passive=True)
        except ChannelNotFoundEntity:
            return None
        count = found.message_count or 0
        if count and not found.consumer_count:
            await channel.basic_qos(prefetch_count=_PEEK)
            await channel.basic_consume(queue, on_message)
            await wait_for_event(enough, 0.5)  # some may expire before they come
    if head:
        await _until_back(connection, queue, count)
    return head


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
