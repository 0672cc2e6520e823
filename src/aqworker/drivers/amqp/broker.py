"""The Broker interface on RabbitMQ, assembled from the folders beside this file."""

import asyncio
import math
import re
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Collection, Hashable, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any, cast

from aqworker.config.settings import Settings
from aqworker.config.urls import Url
from aqworker.drivers.amqp.broadcasts import Broadcasts
from aqworker.drivers.amqp.connection.connection import AmqpConnection
from aqworker.drivers.amqp.consuming.channel import Receipt
from aqworker.drivers.amqp.consuming.consumer import AmqpConsumer
from aqworker.drivers.amqp.listing.dead_letters import DeadLetterQueues
from aqworker.drivers.amqp.listing.delayed import DelayedMessages
from aqworker.drivers.amqp.listing.queue_names import QueueNames
from aqworker.drivers.amqp.listing.reader import reading
from aqworker.drivers.amqp.publishing import purge_counters
from aqworker.drivers.amqp.publishing.confirms import ConfirmingPublisher
from aqworker.drivers.amqp.publishing.publisher import LANE_HEADER, Publisher
from aqworker.drivers.amqp.publishing.purge_counters import PURGES_HEADER, PurgeCounters, counter_of
from aqworker.drivers.amqp.topology import Namespace, Publication, Topology, names
from aqworker.drivers.broker import (
    PAGE,
    PAGE_BYTES,
    Binding,
    Broker,
    Consumer,
    DeadPage,
    Delivery,
    Depth,
    Lane,
    Member,
    Outgoing,
    Roster,
)
from aqworker.drivers.scans import Read, in_memory
from aqworker.errors import AqworkerError, InvalidArgument, raise_first
from aqworker.runtime.timing import spawn, stop

_EXCHANGE_TYPES = ("direct", "topic", "fanout", "headers")


class AmqpBroker(Broker):
    max_delay = names.MAX_DELAY
    keeps_serials = False
    reads_dead_backwards = False
    probes_freely = False
    delivers_purged = True
    queues_caveat = (
        "RabbitMQ cannot list its queues, so one that the app does not declare and no worker "
        "consumes may be missing."
    )
    due_caveat = "RabbitMQ cannot list the tasks in a queue without delivering them."
    delayed_caveat = (
        "RabbitMQ cannot count delayed tasks, and lists only about the first 1,000 of those with "
        "similar delays. Of a task over 4 KiB, it lists only the start of each argument, and no "
        "stamps."
    )
    _broadcasts: Broadcasts

    def __init__(self, url: Url, settings: Settings, backlog: int | None) -> None:
        timeout = settings.broker_connection_timeout
        self._names = Topology(settings.namespace)
        self._outbound = outbound = Namespace(AmqpConnection(url, timeout), self._names)
        self._inbound = inbound = Namespace(AmqpConnection(url, timeout), self._names, patience=3)
        super().__init__(settings, Broadcasts(inbound, settings.control_queue_durable, backlog))
        self._confirming = ConfirmingPublisher(outbound)
        self._publisher = Publisher(outbound, self._confirming)
        self._dead = DeadLetterQueues(inbound, self._confirming)
        self._delayed = DelayedMessages(inbound, self._confirming)
        self._noted = QueueNames(inbound, self._confirming)
        self._purges = PurgeCounters(inbound)
        self._rescuing: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        await self._confirming.open()

    async def publish(self, batch: Sequence[Outgoing]) -> Sequence[AqworkerError | None]:
        return await self._publisher.send(list(map(self._names.task, batch)))

    async def try_lock(self, name: str) -> bool:
        return await self._inbound.try_lock(self._names.lock(name))

    def consume(self, on_lost: Callable[[], None]) -> Consumer:
        self._inbound.connection.relay(self._settings.worker_lease)
        self._rescuing = self._rescuing or spawn(self._rescue_unrouted())
        expires = self._settings.dead_letter_expires
        return AmqpConsumer(self._inbound, self._publisher, expires, on_lost)

    async def bury(self, queue: str, letter: bytes) -> None:
        to, lifetime = self._names.dead(queue), self._settings.dead_letter_expires
        batch = [Publication(to, letter, lifetime=lifetime)]
        raise_first(await self._publisher.send(batch, patient=True))

    async def bind(self, lane: Lane, binding: Binding) -> None:
        # Checked here, since the server answers an unknown type by closing the whole connection.
        if binding.exchange_type not in _EXCHANGE_TYPES:
            raise InvalidArgument(f"exchange_type must be one of {', '.join(_EXCHANGE_TYPES)}")
        if not re.fullmatch(r"[A-Za-z0-9_.:@#,/+ -]{1,127}", binding.exchange):
            raise InvalidArgument(f"{binding.exchange!r} cannot be the name of an exchange")
        if len(binding.routing_key.encode()) > 255:
            raise InvalidArgument("routing_key must be at most 255 bytes long")
        await self._outbound.declare(to := self._names.lane(lane))
        async with self._outbound.connection.commands() as channel:
            await channel.ensure_exchange(binding.exchange, binding.exchange_type)
            await channel.bind(to.queue, binding.exchange, binding.routing_key)

    async def broadcast(self, messages: Sequence[tuple[str, bytes]]) -> None:
        await self._confirming.broadcast(messages)

    async def join(self, topic: str, member: Member) -> None:
        self._broadcasts.joined.add(topic)

    async def roster(self, topic: str) -> Roster:
        return Roster(await self._broadcasts.count(topic), None)

    async def known_queues(self, tracks: Sequence[str]) -> set[str]:
        return await self._noted.read()

    async def note_queues(self, queues: Collection[str]) -> None:
        await self._noted.add(queues)

    async def depth(self, queue: str, tracks: Sequence[str]) -> Depth:
        places = [self._names.lane(Lane(queue, track)) for track in tracks]
        places.append(self._names.dead(queue))
        *ready, dead = [await self._inbound.count_ready(place.queue) or 0 for place in places]
        return Depth(sum(ready), None, None, dead)

    async def purge(self, lane: Lane) -> AsyncGenerator[list[bytes]]:
        # queue.purge would be quicker, but the caller has to tell each job that it has ended.
        bodies: list[bytes] = []
        size = 0
        async with reading(self._inbound, self._names.lane(lane).queue) as reader:
            left = await reader.count()
            while left > 0 and (taken := await reader.take(min(left, PAGE - len(bodies)))):
                await reader.ack([message.delivery_tag for message in taken])
                left -= len(taken)
                bodies += [message.body for message in taken]
                size += sum(len(message.body) for message in taken)
                if len(bodies) == PAGE or size >= PAGE_BYTES:
                    yield bodies
                    bodies, size = [], 0
        if bodies:
            yield bodies

    async def longest_delay(self) -> float:
        return await self._delayed.longest_delay()

    async def purge_delayed(
        self, queues: Sequence[str]
    ) -> AsyncGenerator[tuple[str, Sequence[bytes]]]:
        counters = {counter_of(self._names.dead(queue).queue): queue for queue in queues}
        # A queue that has no counter has never had a delayed message.
        used = [to for to in counters if await self._inbound.count_ready(to.queue) is not None]
        if not used:
            return
        await purge_counters.record_purge(self._confirming, used)

        async def is_purged(headers: dict[str, Any]) -> bool:
            lane, stamp = str(headers.get(LANE_HEADER)), headers.get(PURGES_HEADER)
            return counter_of(lane) in used and await self._purges.has_grown(lane, stamp)

        async with aclosing(self._delayed.remove_copies(is_purged)) as batches:
            async for copies in batches:
                by_queue: dict[str, list[bytes]] = defaultdict(list)
                for copy in copies:
                    by_queue[counters[counter_of(str(copy.headers[LANE_HEADER]))]].append(copy.body)
                for batch in by_queue.items():
                    yield batch

    async def purged_among(self, deliveries: Sequence[Delivery]) -> list[bool]:
        purged = []
        for delivery in deliveries:
            channel, tag = cast(Receipt, delivery.receipt)
            headers, lane = channel.headers(tag), self._names.lane(delivery.lane)
            purged.append(await self._purges.has_grown(lane.queue, headers.get(PURGES_HEADER)))
            if not purged[-1]:  # if it is given back, it is no longer a delayed message
                headers.pop(PURGES_HEADER, None)
        return purged

    def dead(
        self, queue: str, start: Hashable = None, whole: float = math.inf
    ) -> AsyncGenerator[DeadPage]:
        return self._dead.pages(queue)

    async def clear_dead(self, queue: str) -> int:
        return await self._dead.clear(queue)

    async def close(self) -> None:
        await stop(self._rescuing)
        await super().close()
        await asyncio.gather(self._outbound.connection.close(), self._inbound.connection.close())

    async def _sources(self, lanes: Sequence[Lane], due: bool) -> Mapping[str, Read]:
        return {} if due or not lanes else {"copies": in_memory(await self._delayed.list(lanes))}

    async def _rescue_unrouted(self) -> None:
        """Send on the delayed messages that found their lane gone.

        The regular request also exposes a connection that has gone silent, which heartbeats
        would take minutes to do.
        """
        while True:
            await asyncio.sleep(self._inbound.connection.timeout)
            with suppress(AqworkerError):  # which the consumers meet too, and report
                await self._delayed.rescue_unrouted()
