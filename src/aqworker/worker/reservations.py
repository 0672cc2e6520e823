"""The deliveries that a worker holds, from fetch to ack, and the bound on how many it may hold."""

import asyncio
from collections.abc import Hashable

from aqworker.drivers.broker import Consumer, Delivery


class Reservation:
    """A delivery that the worker holds. Each gets exactly one verdict."""

    __slots__ = ("counted", "delivery", "key", "marked", "size", "stored", "window")

    def __init__(self, delivery: Delivery, window: "PrefetchWindow") -> None:
        self.delivery = delivery
        self.window = window
        self.marked = delivery.started
        """Whether the broker may have it marked as started."""
        self.counted = True
        """Whether it takes up a place in the window."""
        self.size = len(delivery.body)
        """The bytes that it counts for against the window's budget."""
        self.key: Hashable = None
        """What a redelivery of its message is recognised by."""
        self.stored = False
        """Whether its job has a record in the store."""


class PrefetchWindow:
    """Backpressure for one consumer: up to `size` of its deliveries may be waiting or running.

    As many again may be on their way through the settler. Beyond that they count against the
    window, so a slow store slows the fetching.

    The window is also full while the worker holds the consumer's budget of bytes, in messages and
    in the results, successors and dead letters that are yet to be written.
    """

    def __init__(self, track: str, consumer: Consumer) -> None:
        self.track = track
        self.consumer = consumer
        self.size = 1
        self.bytes_left = consumer.budget.size
        """The last message fetched can take this below zero."""
        self._active = 0
        self._settling = 0
        self._freed = asyncio.Event()

    def room(self) -> int:
        if self.bytes_left <= 0:
            return 0
        return max(0, self.size - self._active - max(0, self._settling - self.size))

    async def until_room(self) -> int:
        while not (room := self.room()):
            self._freed.clear()
            await self._freed.wait()
        return room

    def reserve(self, deliveries: list[Delivery]) -> list[Reservation]:
        reservations = [Reservation(delivery, self) for delivery in deliveries]
        self._active += len(reservations)
        self.bytes_left -= sum([each.size for each in reservations])
        return reservations

    def discount(self, reservation: Reservation) -> None:
        """Stop counting a delivery against the window's size."""
        if reservation.counted:
            reservation.counted = False
            self._active -= 1
            self._freed.set()

    def suspend(self, reservation: Reservation) -> None:
        """Make room for another delivery, in count and in bytes, while this one's task waits."""
        self.discount(reservation)
        self.reweigh(reservation, 0)
        self.consumer.set_aside(reservation.delivery)

    def resume(self, reservation: Reservation) -> None:
        """Count a delivery again, when its task's wait is over."""
        reservation.counted = True
        self._active += 1
        self.reweigh(reservation, len(reservation.delivery.body))

    def reweigh(self, reservation: Reservation, size: int) -> None:
        self.bytes_left -= size - reservation.size
        reservation.size = size
        self._freed.set()

    def on_verdict(self, reservation: Reservation, size: int) -> None:
        self._settling += 1
        self.bytes_left -= size
        reservation.size += size
        self.discount(reservation)

    def on_settled(self, reservation: Reservation) -> None:
        self._settling -= 1
        self.bytes_left += reservation.size
        self._freed.set()
