"""Listing delayed messages from their copies, and sending on those that found their lane gone."""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from typing import Any

from aio_pika.abc import AbstractIncomingMessage as Message

from aqworker.drivers.amqp.listing.reader import reading
from aqworker.drivers.amqp.publishing.confirms import ConfirmingPublisher
from aqworker.drivers.amqp.publishing.publisher import DUE_HEADER, LANE_HEADER, delayed_copy
from aqworker.drivers.amqp.topology import Destination, Namespace, Publication, names
from aqworker.drivers.broker import Lane
from aqworker.drivers.scans import Listed, MessageState, ScanPosition
from aqworker.errors import BrokerUnavailable, ServerRefused

_HEAD = 1000
_FIRST_SLOW_LEVEL = 4
"""Messages pass through the levels below this one too quickly to be counted."""


class DelayedMessages:
    def __init__(self, namespace: Namespace, publisher: ConfirmingPublisher) -> None:
        self._namespace = namespace
        self._names = namespace.names
        self._publisher = publisher

    async def list(self, lanes: Sequence[Lane]) -> list[Listed]:
        """Read the first copies of each level."""
        wanted = {self._names.lane(lane).queue: lane for lane in lanes}
        first_due: dict[tuple[str, bytes], int] = {}  # a message delayed again has two copies

        def record(copy: Message) -> None:
            lane, due = str(copy.headers.get(LANE_HEADER)), copy.headers.get(DUE_HEADER)
            if lane in wanted and isinstance(due, int):
                first_due[lane, copy.body] = due

        if listings := await self._listings():
            async with self._namespace.read_lock(self._names.delays_copied):
                for listing in listings:
                    if not await self._namespace.declare_listing(listing):
                        raise BrokerUnavailable(
                            f"delayed tasks cannot be listed while the node that has {listing!r} "
                            "is down. They are safe, and will run"
                        )
                with contextlib.suppress(ServerRefused):  # in an alarm, list those that have copies
                    await self._copy_uncopied(len(listings))
                for listing in listings:
                    async with reading(self._namespace, listing) as reader:
                        if count := await reader.count():
                            await reader.stream(min(count, _HEAD), record, quiet=0.1)
                            await reader.rewind()
        serials: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)
        return [
            Listed(
                ScanPosition(due / 1000, next(serials[due])),
                wanted[lane].queue,
                body,
                MessageState.DELAYED,
            )
            for (lane, body), due in first_due.items()
        ]

    async def longest_delay(self) -> float:
        """A message waits less at all lower levels together than at its present one."""
        count_ready = self._namespace.count_ready
        for level in reversed(range(len(await self._listings()))):
            # A copy stays in its listing while its message is on the way between two levels.
            for queue in self._names.delay_level(level), self._names.delay_listing(level):
                if await count_ready(queue):
                    return 2 * names.wait_at(level)
        return 0

    async def remove_copies(
        self, is_purged: Callable[[dict[str, Any]], Awaitable[bool]]
    ) -> AsyncGenerator[Sequence[Message]]:
        """Take out and yield the copies that are purged, going by their headers."""
        listings = await self._listings()
        async with self._namespace.read_lock(self._names.delays_copied):
            up = [each for each in listings if await self._namespace.declare_listing(each)]
            if up == listings:  # or the copies that go now would later seem never to have been made
                await self._copy_uncopied(len(listings))
                await self._namespace.set_flag(self._names.delays_copied)
            for listing in up:
                async with reading(self._namespace, listing) as reader:
                    reader.expect_small()
                    left = await reader.count()
                    while left > 0 and (copies := await reader.take(left)):
                        left -= len(copies)
                        if purged := [each for each in copies if await is_purged(each.headers)]:
                            yield purged
                            await reader.ack([copy.delivery_tag for copy in purged])
                    await reader.rewind()

    async def rescue_unrouted(self) -> None:
        """Send each message to its lane, or else to the back of the queue."""
        unrouted = Destination(self._names.unrouted)
        if not (count := await self._namespace.count_ready(unrouted.queue)):
            return
        await self._publisher.probe()
        async with reading(self._namespace, unrouted.queue) as reader:
            while (count := count - 1) >= 0 and (taken := await reader.take(1)):
                message, spent = taken[0], ("x-", "aq-wait")
                headers = {k: v for k, v in message.headers.items() if not k.startswith(spent)}
                lane = str(headers.setdefault(LANE_HEADER, message.routing_key))
                for to in (Destination(lane, "lane"), unrouted):
                    onward = Publication(to, message.body, headers)
                    if await self._publisher.send([onward], patient=True) == [None]:
                        await reader.ack([message.delivery_tag])
                        break

    async def _listings(self) -> Sequence[str]:
        """Name the listing queue of each delay level that is in use, from level 0."""
        listings = []
        for level in range(names.DELAY_LEVELS):
            if not await self._namespace.has_exchange(self._names.delay_level(level)):
                break
            listings.append(self._names.delay_listing(level))
        return listings

    async def _copy_uncopied(self, levels: int) -> None:
        """Make copies of the delayed messages that version 1 stored without any.

        That reads the delay queues themselves, which counts as a delivery. So it is done once
        in the life of a namespace.
        """
        slow, count_ready = range(_FIRST_SLOW_LEVEL, levels), self._namespace.count_ready
        if await self._namespace.has_exchange(self._names.delays_copied):
            return
        for _ in range(4):  # a copy follows its message by a moment
            waiting = [await count_ready(self._names.delay_level(n)) for n in slow]
            copies = [await count_ready(self._names.delay_listing(n)) for n in slow]
            if sum(filter(None, copies)) >= sum(filter(None, waiting)):
                return
            await asyncio.sleep(0.1)
        await self._publisher.probe()
        await self._namespace.set_flag(self._names.delays_copied)
        for level in reversed(slow):  # downwards, to miss no message that moves on
            if copied := await self._copy_head(level):
                await self._publisher.send(copied)

    async def _copy_head(self, level: int) -> Sequence[Publication]:
        """Only the head of a delay queue can expire, so reading must keep its order.

        The order holds if one consumer takes at least all that an earlier consumer requeued.
        """
        listing, copies = self._names.delay_listing(level), []

        def copy(message: Message) -> None:
            eta, wait = names.eta_of(message.body), names.wait_at(level)
            delay = min(2 * wait, eta - time.time()) if eta else wait
            copies.append(delayed_copy(listing, message.routing_key or "", message.body, delay))

        async with reading(self._namespace, self._names.delay_level(level)) as reader:
            if count := await reader.count():
                await reader.stream(min(count, _HEAD), copy)
        return copies
