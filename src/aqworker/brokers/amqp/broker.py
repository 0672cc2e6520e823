"""Publishing to RabbitMQ, and looking after its queues."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from typing import NoReturn

from aiormq import Channel
from aiormq.abc import DeliveredMessage

from aqworker.brokers.amqp.browsing import browse, count_ready
from aqworker.brokers.amqp.consumer import AmqpConsumer
from aqworker.brokers.amqp.publisher import Publisher
from aqworker.brokers.amqp.topology import MAX_DELAY, Destination, Parcel, Topology
from aqworker.brokers.base import Broker, BrokerOptions, Buried, Consumer, Depth, Lane, Outgoing
from aqworker.connections.amqp import AmqpConnection
from aqworker.connections.subscriptions import Listener, Subscriptions, Unsubscribe
from aqworker.errors import AqworkerError
from aqworker.timing import spawn, stop, wait_for_event
from aqworker.urls import Url

_PAGE = 500


class AmqpBroker(Broker):
    max_delay = MAX_DELAY

    def __init__(self, url: Url, timeout: float, options: BrokerOptions) -> None:
        self._options = options
        self._topology = Topology(options.namespace)
        self._outbound = AmqpConnection(url, timeout)
        self._inbound = AmqpConnection(url, timeout)
        self._publisher = Publisher(self._outbound, self._topology)
        self._broadcasts = _Broadcasts(self._inbound, self._topology)
        self._patrol: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        await self._publisher.open()

    async def publish(self, batch: Sequence[Outgoing]) -> Sequence[AqworkerError | None]:
        parcel = self._topology.parcel
        return await self._publisher.send([parcel(m.lane, m.body, m.delay) for m in batch])

    def consume(self, lanes: Sequence[Lane], window: int, on_lost: Callable[[], None]) -> Consumer:
        self._patrol = self._patrol or spawn(self._rescue_unrouted())
        return AmqpConsumer(
            self._inbound,
            self._publisher,
            self._topology,
            lanes,
            window=window,
            dead_letter_expires=self._options.dead_letter_expires,
            on_lost=on_lost,
        )

    async def broadcast(self, messages: Sequence[tuple[str, bytes]]) -> None:
        await self._publisher.broadcast(messages)

    def subscribe(self, topic: str, listener: Listener) -> Unsubscribe:
        return self._broadcasts.add(topic, listener)

    async def known_queues(self, tracks: Sequence[str]) -> set[str]:
        return set()  # AMQP has no command that lists queues

    async def depth(self, queue: str, tracks: Sequence[str]) -> Depth:
        places = [self._topology.lane(Lane(queue, track)) for track in tracks]
        places.append(self._topology.dead(queue))
        *ready, dead = [await count_ready(self._inbound, place.queue) for place in places]
        return Depth(sum(ready), None, None, dead)

    async def purge(self, lane: Lane) -> AsyncGenerator[list[bytes]]:
        # queue.purge would be quicker, but the caller has to tell each job that it has ended.
        bodies: list[bytes] = []
        async with aclosing(browse(self._inbound, self._topology.lane(lane).queue)) as messages:
            async for message, remove in messages:
                await remove()
                bodies.append(message.body)
                if len(bodies) == _PAGE:
                    yield bodies
                    bodies = []
        if bodies:
            yield bodies

    async def dead(self, queue: str) -> AsyncGenerator[Buried]:
        async with aclosing(browse(self._inbound, self._topology.dead(queue).queue)) as messages:
            async for message, remove in messages:
                yield Buried(message.body, remove)

    async def close(self) -> None:
        await stop(self._patrol)
        await self._broadcasts.close()
        await asyncio.gather(self._outbound.close(), self._inbound.close())

    async def _rescue_unrouted(self) -> None:
        """Send on the delayed messages that found their lane gone.

        The regular question also exposes a connection that has gone silent, which heartbeats
        would take minutes to do.
        """
        while True:
            await asyncio.sleep(self._inbound.timeout)
            with suppress(AqworkerError):  # which the consumers meet too, and report
                async with aclosing(browse(self._inbound, self._topology.unrouted)) as messages:
                    async for message, remove in messages:
                        lane = Destination(message.routing_key or "", is_lane=True)
                        (error,) = await self._publisher.send([Parcel(lane, message.body)])
                        if error is None:
                            await remove()


class _Broadcasts(Subscriptions):
    """One private queue, bound to the broadcast exchange once for each topic."""

    def __init__(self, connection: AmqpConnection, topology: Topology) -> None:
        super().__init__()
        self._connection = connection
        self._topology = topology

    async def _serve(self) -> NoReturn:
        guard, exchange = self._connection.guard, self._topology.broadcast
        async with self._connection.scratch_channel() as channel:
            async with guard():
                queue = await self._open_queue(channel)
            while True:
                added, removed = self._take_changes()
                async with guard(patience=3):
                    for topic in removed:
                        await channel.queue_unbind(queue, exchange, routing_key=topic)
                    for topic in added:
                        await channel.queue_bind(queue, exchange, routing_key=topic)
                        self._confirm(topic)
                    if not added:  # fails if the queue or the connection has gone
                        await channel.queue_declare(queue, passive=True)
                await wait_for_event(self._changed, self._connection.timeout)

    async def _open_queue(self, channel: Channel) -> str:
        channel.closing.add_done_callback(lambda _: self._changed.set())
        await self._topology.declare_broadcast(channel)
        queue = (await channel.queue_declare(exclusive=True, auto_delete=True)).queue or ""
        await channel.basic_consume(queue, self._on_message, no_ack=True)
        return queue

    async def _on_message(self, message: DeliveredMessage) -> None:
        self._deliver(message.routing_key or "", message.body)
