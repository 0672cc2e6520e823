"""The bound on slotless runs, and which runs may start as it comes near.

A backlog of parents is often queued ahead of their children, and can be of any length. So once half
the room is booked, further parents go to the back of their queue unstarted. The other half is for
the jobs that the slotless runs need, since those may wait in turn.

A job is deferred only in favour of runs that are nested as deeply as it is, or more so. A child is
deeper than its parent, and its message says so. So whichever workers the jobs are spread over, the
children of the deepest waiting runs can start.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from aqworker.formats.message import Message
from aqworker.formats.waits import Wait, ids_held_up_by
from aqworker.worker.run.runs import Run
from aqworker.worker.run.slots import Slots

_SHORTEST_DEFERRAL = 0.25
_DEFERRAL_SPACING = 0.001
"""However long the backlog, its deferred runs come back as a bounded trickle."""
_TRICKLES = 8
"""Neighbouring depths have separate trickles, or a child would queue behind all the parents."""


@dataclass(eq=False)
class Booking:
    """The places that a run may need, from its start, because its task has been seen to wait."""

    run: Run
    slots: Slots
    depth: int
    places: int
    """A large message takes several."""
    waits: dict[int, Wait] = field(default_factory=dict)
    idle_in: set[int] = field(default_factory=set)
    """The serials of the waits in which the run occupies no thread or process."""


class WaitingRoom:
    def __init__(self, places: int, most_bytes: int) -> None:
        self.places = places
        self.bookings: dict[Run, Booking] = {}
        self.occupants: set[Booking] = set()
        """The bookings that are in use: their runs are slotless, and their waits go on."""
        self._most_bytes = most_bytes
        self._occupied = 0
        self._booked: Counter[int] = Counter()  # places, by depth
        self._by_id: dict[str, Booking] = {}
        self._awaiting: dict[str, list[Booking]] = defaultdict(list)
        self._next_return = [0.0] * _TRICKLES

    def has_share_for(self, run: Run) -> bool:
        """The shallowest depth gets half the room, the next a third of the rest, and so on."""
        places, booked = self._places(run), self._booked.total()
        if not self.occupants or booked + places <= self.places / 2:
            return True
        depth = self._depth(run.message)
        shallower = [count for each, count in self._booked.items() if each < depth]
        if rivals := booked - sum(shallower):
            return rivals + places <= (self.places - sum(shallower)) / (len(shallower) + 2)
        # Depth alone overfills the room only once: a task that sends itself on gets ever deeper.
        return booked <= self.places or any(self.above(run.message))

    def deferral(self, run: Run) -> float:
        """Return how long a run that may not start should wait in the broker."""
        trickle, now = self._depth(run.message) % _TRICKLES, time.monotonic()
        back = max(self._next_return[trickle] + _DEFERRAL_SPACING, now + _SHORTEST_DEFERRAL)
        self._next_return[trickle] = back
        return back - now

    def book(self, run: Run, slots: Slots) -> None:
        booking = Booking(run, slots, self._depth(run.message), self._places(run))
        self.bookings[run] = self._by_id[run.message.id] = booking
        self._booked[booking.depth] += booking.places

    def unbook(self, booking: Booking) -> None:
        for serial in list(booking.waits):
            self.end_wait(booking, serial)
        del self.bookings[booking.run]
        if self._by_id.get(id := booking.run.message.id) is booking:
            del self._by_id[id]
        self._booked[booking.depth] -= booking.places
        if not self._booked[booking.depth]:
            del self._booked[booking.depth]

    def begin_wait(self, booking: Booking, wait: Wait) -> None:
        booking.waits[wait.serial] = wait
        self._awaiting[wait.id].append(booking)

    def end_wait(self, booking: Booking, serial: int) -> None:
        id = booking.waits.pop(serial).id
        booking.idle_in.discard(serial)
        self._awaiting[id].remove(booking)
        if not self._awaiting[id]:
            del self._awaiting[id]

    def enter(self, booking: Booking) -> bool:
        """Return False if the room is full. One run fits whatever its size."""
        if fits := not self.occupants or self._occupied + booking.places <= self.places:
            self.occupants.add(booking)
            self._occupied += booking.places
        return fits

    def leave(self, booking: Booking) -> None:
        self.occupants.remove(booking)
        self._occupied -= booking.places

    def find(self, id: str) -> Booking | None:
        return self._by_id.get(id)

    def above(self, message: Message) -> Iterator[Booking]:
        """Yield the runs that need a job. Its ancestors count, as they may be about to wait."""
        for id in ids_held_up_by(message):
            yield from self._awaiting.get(id, ())
        for ancestor in (message.parent, message.root):
            if ancestor in self._by_id and ancestor != message.id:
                yield self._by_id[ancestor]

    def _depth(self, message: Message) -> int:
        """A run can also wait for a job that it did not send, whose message cannot tell."""
        return max([message.depth, *(each.depth + 1 for each in self.above(message))])

    def _places(self, run: Run) -> int:
        return max(1, run.reservation.full_size * self.places // self._most_bytes)
