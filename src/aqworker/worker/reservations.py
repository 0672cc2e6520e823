"""The deliveries that a worker holds, from fetch to ack, and the bound on how many it may hold."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass

from aqworker.drivers.broker import MAX_LOOKAHEAD, Bury, Custodian, Delivery, Outgoing
from aqworker.drivers.waitlists import Hold
from aqworker.formats.message import Message


@dataclass(eq=False, slots=True)
class Permit:
    """The receipt of a keyed job. It stands for the job's place in its order, and in its Limit."""

    hold: Hold
    start_at: float
    """The earliest that its Limit's rate lets it start, by the monotonic clock."""
    is_void: bool
    """Whether the worker may have lost its lease since it asked for the job."""
    is_used: bool = False
    """Whether the job has had the start that was booked for it under a rate."""
    sent: tuple[Outgoing | Bury, ...] = ()
    """What the broker already has of the job's verdict."""


class Reservation:
    """A delivery that the worker holds. Each gets exactly one verdict."""

    __slots__ = (
        "counted",
        "delivery",
        "foreign",
        "journal",
        "key",
        "marked",
        "may_bury",
        "size",
        "stored",
        "window",
    )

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
        self.journal = ""
        """The key of its job's journal, which may have been begun since the message was sent."""
        self.may_bury = False
        """For a job with a journal, whether this is the message that becomes its dead letter."""
        self.foreign: Message | None = None
        """Its message, if the sender is to be answered through a bridge."""

    @property
    def full_size(self) -> int:
        """The bytes that it counts for while it is not set aside."""
        return len(self.delivery.body)


class PrefetchWindow:
    """Backpressure for one consumer: up to `width` of its deliveries may be waiting or running.

    As many again may be on their way through the settler. Beyond that they count against the
    window, so a slow store slows the fetching.

    The window is also full while the worker holds the consumer's budget of bytes, in messages and
    in the results, successors and dead letters that are yet to be written.
    """

    def __init__(self, track: str, consumer: Custodian) -> None:
        self.track = track
        self.consumer = consumer
        self.size = 1
        """The usual width, which goes by the number of slots."""
        self.extra = 0
        """The further places that it has while its tasks are short. See fetch/window_rule.py."""
        self.bytes_left = consumer.budget.size
        """The last message fetched can take this below zero."""
        self.active = 0
        self.settling = 0
        self.verdicts = 0
        """How many there have been in all."""
        self.returning: set[Reservation] = set()
        """The surplus of a wide window, until the broker has it back."""
        self._lookahead = 0
        """How many further deliveries to take while a batch is gathered. See `look_further`."""
        self._freed = asyncio.Event()

    @property
    def width(self) -> int:
        return self.size + self.extra

    def stretch(self, extra: int) -> None:
        self.extra = extra
        self._freed.set()

    def room(self) -> int:
        if self.bytes_left <= 0:
            return 0
        width = self.width
        room = width - self.active - max(0, self.settling - width)
        return room + self._lookahead if room > 0 else 0

    async def until_room(self) -> int:
        while not (room := self.room()):
            await self.until_freed()
        return room

    async def until_freed(self) -> None:
        self._freed.clear()
        await self._freed.wait()

    def reserve(self, deliveries: list[Delivery]) -> list[Reservation]:
        reservations = [Reservation(delivery, self) for delivery in deliveries]
        self.active += len(reservations)
        self._lookahead = 0
        self.bytes_left -= sum([each.size for each in reservations])
        return reservations

    def look_further(self, reservation: Reservation) -> None:
        """Let the next fetch take one more delivery, since the last brought one that took no place.

        So a narrow window fills a batch in few round trips, and takes few other tasks too many.
        """
        if self.consumer.budget.has_slack:  # otherwise the user wants nothing fetched ahead
            self._lookahead = min(self._lookahead + 1, MAX_LOOKAHEAD)
            self.consumer.look_further(reservation.delivery)

    def discount(self, reservation: Reservation) -> None:
        """Stop counting a delivery against the window's size."""
        if reservation.counted:
            reservation.counted = False
            self.active -= 1
            self._freed.set()

    def set_aside(self, reservation: Reservation) -> None:
        """Make room for another delivery, in count and in bytes, while this one's task waits."""
        self.discount(reservation)
        self.reweigh(reservation, 0)
        self.consumer.set_aside(reservation.delivery)

    def resume(self, reservation: Reservation) -> None:
        """Count a delivery again, when its task's wait is over."""
        reservation.counted = True
        self.active += 1
        self.reweigh(reservation, reservation.full_size)

    def reweigh(self, reservation: Reservation, size: int) -> None:
        self.bytes_left -= size - reservation.size
        reservation.size = size
        self._freed.set()

    def on_verdict(self, reservation: Reservation, size: int) -> None:
        self.verdicts += 1
        self.settling += 1
        if size:
            self.bytes_left -= size
            reservation.size += size
        self.discount(reservation)

    def set_verdict_aside(self, reservation: Reservation) -> None:
        """Like `set_aside`, for a delivery that has its verdict and cannot be settled yet."""
        self.settling -= 1
        self.set_aside(reservation)

    def resume_verdict(self) -> None:
        self.settling += 1

    def on_settled(self, *reservations: Reservation) -> None:
        self.settling -= len(reservations)
        self.bytes_left += sum([each.size for each in reservations])
        if self.returning:
            self.returning.difference_update(reservations)
        self._freed.set()
