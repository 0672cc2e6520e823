"""Marking a delivery as started, on a server that cannot change a message.

The consumer swaps the message for a copy with a header, and holds the copy unacked in a private
queue. When the channel ends, the copy expires into a second queue. A consumer that has only lost
its connection takes the copy back from there. Otherwise the copy expires again, into its lane.
"""

import asyncio
import contextlib
import functools
import logging
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn, cast

from msgspec.structs import replace

from aqworker.drivers.amqp.connection.connection import AmqpConnection
from aqworker.drivers.amqp.connection.library import MAX_PENDING_COMMANDS, Channel
from aqworker.drivers.amqp.consuming.channel import STARTED_HEADER, ConsumerChannel, Receipt
from aqworker.drivers.amqp.consuming.prefetch import MAX_COUNT, Prefetch
from aqworker.drivers.amqp.publishing.confirms import ConfirmingPublisher
from aqworker.drivers.amqp.topology import Destination, Namespace, Publication, namespace
from aqworker.drivers.broker import Budget, Delivery, Lane
from aqworker.errors import (
    AqworkerError,
    ImproperlyConfigured,
    PermanentRefusal,
    ServerRefused,
    raise_first,
)
from aqworker.runtime.batching import Batcher, BatchQueue
from aqworker.runtime.timing import Backoff, mark_retrieved, spawn, stop

logger = logging.getLogger("aqworker")

_HELD, _DROPPED = Lane("", "started"), Lane("", "dropped")
_UNUSED_QUEUE_MS = 3_600_000


@dataclass(slots=True)
class _Mark:
    original: Delivery
    headers: dict[str, Any]
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    copy: Receipt | None = None
    """None if the server refused the copy."""
    arrived: asyncio.Event = field(default_factory=asyncio.Event)


class StartedMarks:
    """Makes no queue and no connection until the first mark."""

    def __init__(self, inbound: Namespace, wake: Callable[[], None]) -> None:
        self.returned: deque[Delivery] = deque()
        """Copies that came back after their originals had been given up. Deliver them anew."""
        self._inbound = connection = inbound.connection
        self._outbound = AmqpConnection(connection.url, connection.timeout)  # an alarm blocks it
        self._topology = topology = inbound.names
        self._wake = wake
        prefix = topology.private_queue()
        self._names = {place: f"{prefix}.{place.track}" for place in (_HELD, _DROPPED)}
        self._consuming: ConsumerChannel | None = None
        self._publisher = ConfirmingPublisher(Namespace(self._outbound, topology))
        self._opening = asyncio.Lock()
        self._changed = asyncio.Event()
        self._reopening: asyncio.Task[NoReturn] | None = None
        self._background = BatchQueue(_run_quietly)
        self._lane_writes: Batcher[Lane, None] = Batcher(self._await_writes)
        self._swaps: dict[Receipt, asyncio.Task[bool]] = {}
        self._marks: dict[Receipt, _Mark] = {}
        self._by_id: dict[str, _Mark] = {}
        self._given_up: dict[str, tuple[Lane, float]] = {}
        self._warned = False

    def __bool__(self) -> bool:
        return bool(self._marks or self._swaps)

    async def mark(self, delivery: Delivery) -> bool:
        """A swap goes on if this is cancelled, so wait for `swapped` before settling."""
        receipt = cast(Receipt, delivery.receipt)
        if receipt not in self._swaps:
            if receipt in self._marks:
                return self.holds(receipt)
            self._swaps[receipt] = swap = spawn(self._swap(delivery))
            swap.add_done_callback(mark_retrieved)
            swap.add_done_callback(lambda _: self._swaps.pop(receipt))
        return await asyncio.shield(self._swaps[receipt])

    async def swapped(self, receipts: Iterable[Receipt]) -> None:
        if swaps := [self._swaps[each] for each in receipts if each in self._swaps]:
            await asyncio.wait(swaps)

    def current(self, receipt: Receipt) -> Receipt | None:
        """Return the receipt to settle: the original's, the copy's, or None if both are gone."""
        return self._marks[receipt].copy if receipt in self._marks else receipt

    def holds(self, receipt: Receipt) -> bool:
        current = self.current(receipt)
        return current is None or current.is_held

    def finish(self, receipts: list[Receipt]) -> list[Receipt]:
        """Return the receipts to ack for these deliveries. A copy that comes later is dropped."""
        currents = list(filter(None, map(self.current, receipts)))
        for receipt in receipts:
            self._forget(receipt)
        return currents

    def give_up(self, receipt: Receipt) -> None:
        """A delivery could not be settled, so its copy is to be delivered anew."""
        if mark := self._forget(receipt):
            now = time.monotonic()
            self._given_up[mark.id] = mark.original.lane, now + _UNUSED_QUEUE_MS / 1000
            while self._given_up[oldest := next(iter(self._given_up))][1] < now:
                del self._given_up[oldest]
            if mark.copy is not None and mark.copy.is_held:
                self._return(replace(mark.original, receipt=mark.copy))

    async def close(self) -> None:
        await stop(self._reopening, *self._swaps.values())
        await self._lane_writes.close()
        await self._background.close()
        if (consuming := self._consuming) is not None:
            if consuming.is_open and not self._marks and not self._given_up:
                with contextlib.suppress(AqworkerError):  # the queues also expire by themselves
                    async with self._inbound.guard():
                        for name in self._names.values():
                            await consuming.channel.queue_delete(name)
            await self._inbound.close_channel(consuming.channel)
        await self._outbound.close()

    def _forget(self, receipt: Receipt) -> _Mark | None:
        if mark := self._marks.pop(receipt, None):
            del self._by_id[mark.id]
        return mark

    async def _swap(self, delivery: Delivery) -> bool:
        receipt = cast(Receipt, delivery.receipt)
        mark = _Mark(delivery, receipt.foreign_headers())
        self._marks[receipt] = self._by_id[mark.id] = mark
        copied, acked_before = False, receipt.channel.acked
        try:
            if receipt.is_held:
                await self._copy(mark)
                copied = receipt.is_held
        finally:
            if not copied:
                self._forget(receipt)
                self._discard(mark.copy)
        return copied and await self._ack_original(delivery, acked_before)

    async def _ack_original(self, original: Delivery, acked_before: int) -> bool:
        """The server must not be holding the ack back, or it would be lost if this worker died.

        The acks from before the copy was written are on disk too, so only the later ones count.
        """
        channel, tag = receipt = cast(Receipt, original.receipt)
        try:
            async with self._inbound.guard(patience=3):
                await channel.ack([tag])
                if channel.acked - acked_before > MAX_PENDING_COMMANDS // 2:
                    await channel.round_trip()
                    await self._lane_writes.submit(original.lane)
                await channel.round_trip()
        except AqworkerError:  # the ack may have been lost, so the task must not start here
            self.give_up(receipt)
            return False
        return True

    async def _await_writes(self, lanes: list[Lane]) -> list[None]:
        """Wait until these lanes have written what they have been sent.

        Asking a lane for a message would show that, but would exceed the prefetch. A node's quorum
        queues share one log, so ask a private one instead. Its second answer comes from a later
        write than the lanes' own, and a lane gives its count only after hearing of that.
        """
        if self._consuming is not None and self._consuming.is_open:
            async with self._inbound.guard(patience=3):
                for _ in range(2):
                    await self._consuming.receive_one(_DROPPED, self._names[_DROPPED])
                for lane in set(lanes):
                    async with self._inbound.commands(patience=3) as channel:
                        await channel.count_ready(self._topology.lane(lane).queue)
        return [None] * len(lanes)

    async def _copy(self, mark: _Mark) -> None:
        """After a refusal the task runs unmarked, since draining may be what ends an alarm."""
        try:
            await self._open()
            await self._publish(mark)
            async with self._outbound.guard():
                await mark.arrived.wait()
        except (ServerRefused, PermanentRefusal, ImproperlyConfigured) as error:
            if not self._warned:
                logger.warning(
                    "could not record that a task with acks_late off has started. It still runs "
                    "at most once, but leaves no dead letter if this worker is killed: %s",
                    error,
                )
            self._warned = True
        else:
            self._warned = False

    async def _publish(self, mark: _Mark) -> None:
        lane = self._topology.lane(mark.original.lane).queue
        to = Destination(lane, "declared", exchange=self._names[_HELD])
        copy = Publication(to, mark.original.body, mark.headers | {STARTED_HEADER: mark.id})
        raise_first(await self._publisher.send([copy]))

    async def _open(self) -> None:
        async with self._opening:
            if (old := self._consuming) is not None and old.is_open:
                if len(old.consumers) == len(self._names):
                    return
                await self._inbound.close_channel(old.channel)  # the server cancelled a consumer
                await asyncio.sleep(namespace.DELETION_GRACE)
            async with self._inbound.guard(patience=3):
                channel = await self._inbound.open_channel()
                self._consuming = ConsumerChannel(channel, self._on_copy, self._changed.set)
                channel.close_callbacks.add(lambda *_: self._changed.set())
                await self._declare(channel)
                for place, name in self._names.items():
                    await self._consuming.consume(place, name, Prefetch(MAX_COUNT, Budget()))
            self._reopening = self._reopening or spawn(self._keep_open())

    async def _declare(self, channel: Channel) -> None:
        """Each queue has an exchange, so that a copy keeps its lane's name as its routing key."""
        stages = (
            (self._names[_DROPPED], round(2000 * self._inbound.timeout), self._topology.due),
            (self._names[_HELD], 1000, self._names[_DROPPED]),
        )
        for name, ttl, onwards in stages:
            arguments = namespace.dead_lettering(onwards) | namespace.NO_CONSUMER_TIMEOUT
            lifetimes = {"x-expires": _UNUSED_QUEUE_MS + ttl, "x-message-ttl": ttl}
            await channel.ensure_queue(name, arguments | lifetimes | {"x-queue-type": "quorum"})
            await channel.ensure_exchange(name, "fanout", auto_delete=True)
            await channel.bind(name, name)

    async def _keep_open(self) -> NoReturn:
        """Runs outside `fetch`, which a worker does not call while it is full or stopping."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            async for _ in Backoff():
                with contextlib.suppress(AqworkerError):
                    await self._open()
                    break

    def _on_copy(self, copy: Delivery, headers: dict[str, Any]) -> None:
        receipt, mark_id = cast(Receipt, copy.receipt), str(headers.get(STARTED_HEADER))
        if mark := self._by_id.get(mark_id):
            self._discard(mark.copy)
            mark.copy = receipt
            mark.arrived.set()
            if copy.lane == _DROPPED:  # its TTL is spent, so another outage would requeue it
                self._background.add(functools.partial(self._publish, mark))
        elif mark_id in self._given_up:
            self._return(replace(copy, lane=self._given_up[mark_id][0]))
        else:
            self._discard(receipt)

    def _return(self, copy: Delivery) -> None:
        self.returned.append(replace(copy, crashes=1, started=True))
        self._wake()

    def _discard(self, copy: Receipt | None) -> None:
        async def ack(copy: Receipt) -> None:
            async with self._inbound.guard():
                await copy.channel.ack([copy.tag])

        if copy is not None and copy.is_held:
            self._background.add(functools.partial(ack, copy))


async def _run_quietly(steps: list[Callable[[], Awaitable[None]]]) -> None:
    for step in steps:
        with contextlib.suppress(AqworkerError):  # an unacked copy is delivered again
            await step()
