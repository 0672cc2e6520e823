"""Reading a queue by taking its messages, and then acking or requeueing them.

A quorum queue counts each requeue, and drops a message at a delivery limit that a policy can lower.
So a message from a quorum queue is always acked, after being published again if it is to stay.

Acks are sent in transactions, which makes them one command to the queue for each `take` that they
cover. A reader that keeps that below `MAX_PENDING_COMMANDS` loses no ack when its channel closes.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Sequence

from aio_pika.abc import AbstractIncomingMessage as Message
from aio_pika.abc import AbstractQueue

from aqworker.drivers.amqp.connection.library import Channel
from aqworker.drivers.amqp.topology import Namespace
from aqworker.drivers.broker import PAGE_BYTES
from aqworker.runtime.timing import wait_for_event

_STEP = 16
"""Sizes are known only on arrival, so this many of the largest messages must fit in memory."""
_LONG_STEP = 250


class QueueReader:
    """Takes messages from one queue, on a channel of its own."""

    def __init__(self, namespace: Namespace, channel: Channel, queue: AbstractQueue) -> None:
        self._guard = functools.partial(namespace.connection.guard, patience=namespace.patience)
        self._channel = channel
        self._queue = queue
        self._step, self._longest_step = 1, _STEP
        self._held = 0

    def expect_small(self) -> None:
        self._step = self._longest_step = _LONG_STEP

    async def count(self) -> int:
        """Count the waiting messages. A queue that is missing has none, and ends this reader."""
        async with self._guard():
            return await self._channel.count_ready(self._queue.name) or 0

    async def take(self, most: int) -> list[Message]:
        """Return the next few messages, fewer if they are large, and none if the queue is empty."""
        taken: list[Message] = []
        if (count := min(most, self._step)) > 1:
            await self.stream(count, taken.append)
        if not taken:
            async with self._guard():
                message = await self._queue.get(fail=False, timeout=None)
            taken += [] if message is None else [message]
            self._held += len(taken)
        largest = max((len(message.body) for message in taken), default=0)
        self._step = max(1, min(2 * self._step, self._longest_step, PAGE_BYTES // (largest + 1)))
        return taken

    async def stream(
        self, count: int, receive: Callable[[Message], None], quiet: float = 1
    ) -> None:
        """Take this many at once. Some may expire first, so stop after `quiet` seconds of none."""
        received, enough = 0, asyncio.Event()

        async def on_message(message: Message) -> None:
            nonlocal received
            receive(message)
            if (received := received + 1) == count:
                enough.set()

        async with self._guard():
            await self._channel.set_qos(count)
            consumer = await self._queue.consume(on_message)
            before = 0
            while not await wait_for_event(enough, quiet):
                if not await self.count() and received == before:
                    break
                before = received
            await self._queue.cancel(consumer)
        for _ in range(2):  # a delivery from before the reply passes through two tasks
            await asyncio.sleep(0)
        self._held += received

    async def ack(self, tags: Sequence[int | None]) -> None:
        async with self._guard():
            for tag in tags:
                await self._channel.raw.basic_ack(tag or 0, wait=False)
            if tags:
                await self._channel.raw.tx_commit()
        self._held -= len(tags)

    async def rewind(self) -> None:
        """Requeue what is unacked, and wait until the next reader would find it."""
        expected, self._held = await self.count() + self._held, 0
        async with self._guard():
            await self._channel.raw.basic_nack(0, multiple=True)
            await self._channel.raw.tx_commit()
        most = stalls = 0
        while (count := await self.count()) < expected and stalls < 20:  # some may have expired
            most, stalls = max(most, count), 0 if count > most else stalls + 1
            await asyncio.sleep(0.01)  # a count overtakes the messages on their way back


@contextlib.asynccontextmanager
async def reading(namespace: Namespace, queue: str) -> AsyncIterator[QueueReader]:
    async with namespace.connection.own_channel() as channel:
        async with namespace.connection.guard():
            await channel.raw.tx_select()
        yield QueueReader(namespace, channel, await channel.get_queue(queue, ensure=False))
