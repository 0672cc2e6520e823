"""Taking messages from the broker, no faster than the worker gets rid of them."""

import asyncio
import functools
from collections.abc import Callable, Hashable
from typing import NoReturn

from aqworker.brokers.base import Consumer, Delivery
from aqworker.worker.outages import Outages


class Intake:
    """Keeps up to `window` messages of one track waiting or running.

    As many again may be on their way through the settler. Beyond that they count against the
    window, so a slow store slows the intake.
    """

    def __init__(self, consumer: Consumer, window: int) -> None:
        self.consumer = consumer
        self._window = window
        self._active = 0
        self._settling = 0
        self._freed = asyncio.Event()

    async def run(self, admit: Callable[["Reservation"], None], outages: Outages) -> NoReturn:
        while True:
            while (room := self._room()) <= 0:
                self._freed.clear()
                await self._freed.wait()
            deliveries = await outages.outlast(functools.partial(self.consumer.fetch, room))
            self._active += len(deliveries)
            for delivery in deliveries:
                admit(Reservation(delivery, self))

    def discount(self, reservation: "Reservation") -> None:
        """Stop counting a delivery against the window."""
        if reservation.counted:
            reservation.counted = False
            self._active -= 1
            self._freed.set()

    def on_verdict(self, reservation: "Reservation") -> None:
        self._settling += 1
        self.discount(reservation)

    def on_settled(self, count: int) -> None:
        self._settling -= count
        self._freed.set()

    def _room(self) -> int:
        return self._window - self._active - max(0, self._settling - self._window)


class Reservation:
    """A delivery in the worker's hands. Each gets exactly one verdict."""

    __slots__ = ("counted", "delivery", "intake", "key")

    def __init__(self, delivery: Delivery, intake: Intake) -> None:
        self.delivery = delivery
        self.intake = intake
        self.counted = True
        self.key: Hashable = None
        """What the ledger knows it by, once it has been entered there."""
