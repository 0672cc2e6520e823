"""One consuming channel: its consumers, its unacked deliveries, and their acks."""

import asyncio
import contextlib
import functools
import secrets
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from pamqp.commands import Basic

from aqworker.drivers.amqp.connection.library import Channel
from aqworker.drivers.amqp.consuming.deliveries import Deliveries, hand_over
from aqworker.drivers.amqp.consuming.prefetch import Prefetch
from aqworker.drivers.broker import Budget, Delivery, Lane
from aqworker.runtime.timing import spawn

CRASHES_HEADER = "aq-crashes"
STARTED_HEADER = "aq-started"

_POLL, _MOST_TIME_TO_FILL = 0.005, 2.0


class Receipt(NamedTuple):
    """Delivery tags start again on each channel, so a tag means nothing without its channel."""

    channel: "ConsumerChannel"
    tag: int

    @property
    def is_held(self) -> bool:
        return self.channel.holds(self.tag)

    def foreign_headers(self) -> dict[str, Any]:
        """Return the headers that neither RabbitMQ nor this driver put there."""
        headers = self.channel.headers(self.tag)
        return {key: value for key, value in headers.items() if not key.startswith(("x-", "aq-"))}


class ConsumerChannel:
    def __init__(
        self,
        channel: Channel,
        receive: Callable[[Delivery, dict[str, Any]], None],
        wake: Callable[[], None],
    ) -> None:
        """`receive` gets each delivery with its headers. `wake` is called after every change."""
        self.channel = channel
        self.prefetch: dict[Lane, Prefetch] = {}
        self.consumers: dict[Lane, str] = {}
        self.retired: dict[Lane, int] = {}
        """The prefetch count that each lane needs, whose consumer was cancelled to change it."""
        self.acked = 0
        """How many deliveries in all."""
        self._receive = receive
        self._wake = wake
        self._queues: dict[Lane, str] = {}
        self._retiring: dict[Lane, asyncio.Task[None]] = {}
        self._unsettled: dict[int, dict[str, Any] | None] = {}  # tag -> headers, in order of tag
        self._last_tag = self._last_count = 0
        self._acking = asyncio.Lock()
        self._deliveries = Deliveries(channel.raw)
        channel.raw.on_consumer_cancel_callbacks.add(self._on_cancelled)

    @property
    def is_open(self) -> bool:
        return not self.channel.raw.is_closed

    async def consume(self, lane: Lane, queue: str, prefetch: Prefetch) -> None:
        self.prefetch[lane], self._last_count = prefetch, prefetch.count
        self._queues[lane] = queue
        await self.channel.set_qos(prefetch.count)
        prefetch.expect_refill()
        # We choose the tag, since deliveries can be handled before the reply that would name it.
        self.consumers[lane] = tag = secrets.token_hex(8)
        self.retired.pop(lane, None)
        receive = functools.partial(self._on_delivery, lane, prefetch)
        await self._deliveries.consume(queue, tag, receive)

    def retire(self, lane: Lane) -> None:
        """Cancel a lane's consumer if it is full, so that one with a better count can follow it."""
        if lane in self.consumers and lane not in self._retiring:
            self._retiring[lane] = spawn(self._retire(lane))

    async def cancel(self, but: Collection[Lane]) -> None:
        """Cancel the other lanes' consumers, each when no message is on its way to it."""
        async with self._acking:
            deadline = time.monotonic() + _MOST_TIME_TO_FILL
            for lane in self.prefetch.keys() - but:
                while time.monotonic() < deadline and await self._expects_more(lane):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL)
                await self._cancel(lane)
                del self.prefetch[lane], self._queues[lane]
                self.retired.pop(lane, None)

    def holds(self, tag: int) -> bool:
        return self.is_open and tag in self._unsettled

    def headers(self, tag: int) -> dict[str, Any]:
        return self._unsettled.get(tag) or {}

    async def ack(self, tags: Iterable[int]) -> None:
        """Acknowledge each tag once, since a second time would close the channel."""
        async with self._acking:  # or a multiple ack could overtake a single one that it covers
            finished = sorted(tag for tag in set(tags) if tag in self._unsettled)
            self.acked += len(finished)
            for tag in finished:
                del self._unsettled[tag]
            for prefetch in self.prefetch.values():
                prefetch.on_acks(finished)
            # One frame can cover every tag below the oldest message that is still unacked.
            oldest = next(iter(self._unsettled), self._last_tag + 1)
            prefix = [tag for tag in finished if tag < oldest]
            for tag in prefix[-1:] + finished[len(prefix) :]:
                await self.channel.raw.basic_ack(tag, tag < oldest, wait=tag == finished[-1])

    async def round_trip(self) -> None:
        """An ack has no reply, so wait for the reply to a later command that changes nothing."""
        await self.channel.set_qos(self._last_count)

    async def receive_one(self, lane: Lane, queue: str) -> None:
        """Receive a message, if one waits. The queue answers after writing the earlier commands."""
        message = await self.channel.raw.basic_get(queue)
        if isinstance(message.delivery, Basic.GetOk):
            hand_over(message, functools.partial(self._on_delivery, lane, Prefetch(1, Budget())))

    async def _expects_more(self, lane: Lane) -> bool:
        """While acks are held back, deliveries end once the consumer is full or its queue is empty.

        What the queue has sent arrives before its counts do. If it is slow to answer, the server
        reports no messages, but also no consumers.
        """
        if lane not in self.consumers or self.prefetch[lane].is_full:
            return False
        counts = await self.channel.raw.queue_declare(self._queues[lane], passive=True)
        return bool(counts.message_count or not counts.consumer_count)

    async def _cancel(self, lane: Lane) -> None:
        if tag := self.consumers.get(lane):
            await self.channel.raw.basic_cancel(tag)
            await asyncio.sleep(0)  # a delivery that came before the reply may have a task to run
            self.consumers.pop(lane, None)

    async def _retire(self, lane: Lane) -> None:
        """Cancelling a consumer counts as a redelivery of each message that is on its way to it.
        So only a full consumer is cancelled, and no ack may make room in it meanwhile.
        """
        with contextlib.suppress(Exception):  # the channel has closed, which is reported anyway
            async with self._acking:
                if lane in self.consumers and self.prefetch[lane].is_full:
                    await self._cancel(lane)
                    self.retired[lane] = self.prefetch[lane].fitting_count()
        del self._retiring[lane]
        self._wake()

    def _on_delivery(
        self, lane: Lane, prefetch: Prefetch, tag: int, headers: dict[str, Any] | None, body: bytes
    ) -> None:
        # Deliveries to a cancelled consumer are dropped. No multiple ack may cover their tags.
        while self._last_tag < tag:
            self._last_tag += 1
            self._unsettled[self._last_tag] = None
        if prefetch.on_delivery(tag, len(body)):
            self.retire(lane)
        self._unsettled[tag] = headers
        crashes, started = _history(headers) if headers else (0, False)
        delivery = Delivery(lane, body, Receipt(self, tag), crashes, started)
        self._receive(delivery, headers or {})
        self._wake()

    def _on_cancelled(self, frame: Basic.Cancel) -> None:
        """The server ended a consumer, for example because its queue was deleted."""
        gone = frame.consumer_tag
        self.consumers = {lane: tag for lane, tag in self.consumers.items() if tag != gone}
        self._wake()


def _history(headers: dict[str, Any]) -> tuple[int, bool]:
    """Return a delivery's `crashes` and `started`."""
    counts = (headers.get("x-delivery-count"), headers.get(CRASHES_HEADER))
    started = STARTED_HEADER in headers
    return max(sum(count for count in counts if isinstance(count, int)), int(started)), started
