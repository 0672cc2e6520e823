"""A consumer for each assigned lane, on as many channels as that takes."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from aqworker.drivers.amqp.consuming.channel import ConsumerChannel
from aqworker.drivers.amqp.consuming.inbox import Inbox
from aqworker.drivers.amqp.consuming.prefetch import Prefetch
from aqworker.drivers.amqp.topology import Namespace
from aqworker.drivers.broker import Budget, Delivery, Lane
from aqworker.drivers.round_robin import RoundRobin

_LANES_PER_CHANNEL = 10
"""Amazon MQ's default for `consumer_max_per_channel`. One more would close the connection."""


@dataclass(eq=False)
class LaneConsumers:
    _namespace: Namespace
    _receive: Callable[[Delivery, dict[str, Any]], None]
    """Gets each delivery with its headers, and usually adds it to `inbox`."""
    _on_lost: Callable[[BaseException | None], None]
    _wake: Callable[[], None]

    def __post_init__(self) -> None:
        self.inbox = Inbox(0)
        self._connection = self._namespace.connection
        self._lanes = RoundRobin()
        self._window, self._budget = 0, Budget()
        self._channels: list[ConsumerChannel] = []
        self._channel_of: dict[Lane, ConsumerChannel] = {}

    async def assign(self, lanes: Sequence[Lane], window: int, budget: Budget) -> None:
        """Cancel the consumers that no longer fit. A new window applies only to new consumers."""
        same_terms = (window, budget) == (self._window, self._budget)
        self._lanes, self.inbox.memory_limit = RoundRobin(lanes), budget.size
        self._window, self._budget = window, budget
        for channel in list(self._channels):
            if channel.is_open:
                async with self._connection.guard():
                    await channel.cancel(but=lanes if same_terms else ())

    def unserved(self) -> list[Lane]:
        """A retired consumer is replaced only once its deliveries have been taken."""
        return [
            lane
            for lane in self._lanes
            if not (channel := self._channel_of.get(lane))
            or not channel.is_open
            or not (lane in channel.consumers or (lane in channel.retired and lane in self.inbox))
        ]

    async def serve(self) -> None:
        """Start the missing consumers, after declaring all of their lanes."""
        for lane in self._channel_of.keys() - self._lanes - set(self.inbox.lanes()):
            del self._channel_of[lane]
        for lane in (lanes := self.unserved()):
            await self._namespace.declare(self._namespace.names.lane(lane))
        if lanes and not self._channels:  # enough for all three tracks, and for started marks
            await self._connection.reserve(3 * math.ceil(len(lanes) / _LANES_PER_CHANNEL) + 2)
        # The urgent lanes last, so that their head start is not spent on the others' set-up.
        for lane in reversed(lanes):
            channel, queue = await self._place(lane), self._namespace.names.lane(lane).queue
            if count := channel.retired.get(lane):
                count = channel.prefetch[lane].widened(count)
            prefetch = Prefetch(self._window, self._budget, count)
            async with self._connection.guard(patience=3):
                await channel.consume(lane, queue, prefetch)

    def take(self, limit: int, max_bytes: int) -> list[Delivery]:
        """Remove deliveries from the inbox, going round the queues. Every lane must be served."""
        taken: list[Delivery] = []
        for lanes in self._lanes.by_queue():
            for lane in lanes:
                if lane in self.inbox:
                    more, size = self.inbox.take(lane, limit - len(taken), max_bytes)
                    taken += more
                    max_bytes -= size
                    self._lanes.served(lane)
                    if len(taken) == limit or max_bytes <= 0:
                        return taken
                channel = self._channel_of[lane]
                if lane in channel.retired or channel.prefetch[lane].may_have_backlog:
                    break
        return taken

    async def receive_one(self, channel: ConsumerChannel, lane: Lane) -> None:
        """Does nothing unless the channel is one of these consumers', and is still open."""
        if channel in self._channels:
            async with self._connection.guard():
                await channel.receive_one(lane, self._namespace.names.lane(lane).queue)

    def widen(self) -> None:
        for lane in self._lanes:
            if (channel := self._channel_of[lane]).prefetch[lane].is_too_narrow:
                channel.retire(lane)

    async def close(self) -> None:
        channels, self._channels = self._channels, []
        for each in channels:
            await self._connection.close_channel(each.channel)

    async def _place(self, lane: Lane) -> ConsumerChannel:
        if (channel := self._channel_of.get(lane)) and channel.is_open:
            return channel
        load = Counter(self._channel_of.values())
        free = (each for each in self._channels if each.is_open and load[each] < _LANES_PER_CHANNEL)
        if (channel := next(free, None)) is None:
            opened = await self._connection.open_channel()
            channel = new = ConsumerChannel(opened, self._receive, self._wake)
            self._channels.append(new)
            opened.close_callbacks.add(lambda _, reason: self._on_closed(new, reason))
        self.inbox.discard(lane)  # what came on a channel that has closed
        self._channel_of[lane] = channel
        return channel

    def _on_closed(self, channel: ConsumerChannel, reason: BaseException | None) -> None:
        for lane in [lane for lane, its in self._channel_of.items() if its is channel]:
            self.inbox.discard(lane)
            del self._channel_of[lane]
        if channel in self._channels:
            self._channels.remove(channel)
            self._on_lost(reason)
            self._wake()
