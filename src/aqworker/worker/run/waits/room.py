"""The bound on runs that wait without a slot, and which runs may start as it comes near.

A backlog of parents is often queued ahead of their children, and can be of any length. So once half
the room is spoken for, further parents go to the back of their queue unstarted. The other half is
for the jobs that the waiting runs need, since those may wait in turn. Each level of nesting has its
own share of it, so that no level can shut out the one below.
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
"""However long the backlog, each level's deferred runs come back as a bounded trickle."""


@dataclass(eq=False)
class Waiter:
    """A run, in or out of its slot, of a task that has been seen to wait."""

    run: Run
    slots: Slots
    level: int
    """How many waiters in this worker are above it, each in need of the next."""
    weight: int
    """How many places it takes in the room. A large message takes several."""
    waits: dict[int, Wait] = field(default_factory=dict)
    idle_in: set[int] = field(default_factory=set)
    """The serials of the waits in which it occupies no thread or process."""


class WaitingRoom:
    def __init__(self, places: int, most_bytes: int) -> None:
        self.places = places
        self.waiters: dict[Run, Waiter] = {}
        self.seated: set[Waiter] = set()
        """The waiters that are out of their slots."""
        self._most_bytes = most_bytes
        self._taken = 0
        self._booked: Counter[int] = Counter()  # the weight of all waiters, by level
        self._by_id: dict[str, Waiter] = {}
        self._awaiting: dict[str, list[Waiter]] = defaultdict(list)
        self._next_return: dict[int, float] = {}

    def deferral(self, run: Run) -> float | None:
        """Return how long a run should wait in the broker, or None if it may start."""
        level, weight, half = self._level(run.message), self._weight(run), self.places / 2
        share = half / (level * (level + 1)) if level else 0  # the shares add up to the half
        booked = self._booked[level]
        if not (self.seated and booked) or booked + weight <= share:
            return None
        if self._booked.total() + weight <= half:
            return None
        now = time.monotonic()
        back = max(self._next_return.get(level, 0) + _DEFERRAL_SPACING, now + _SHORTEST_DEFERRAL)
        self._next_return[level] = back
        return back - now

    def add(self, run: Run, slots: Slots) -> None:
        waiter = Waiter(run, slots, self._level(run.message), self._weight(run))
        self.waiters[run] = self._by_id[run.message.id] = waiter
        self._booked[waiter.level] += waiter.weight

    def remove(self, waiter: Waiter) -> None:
        for serial in list(waiter.waits):
            self.end_wait(waiter, serial)
        del self.waiters[waiter.run]
        if self._by_id.get(id := waiter.run.message.id) is waiter:
            del self._by_id[id]
        self._booked[waiter.level] -= waiter.weight
        if not self._booked[waiter.level]:
            del self._booked[waiter.level]

    def begin_wait(self, waiter: Waiter, wait: Wait) -> None:
        waiter.waits[wait.serial] = wait
        self._awaiting[wait.id].append(waiter)

    def end_wait(self, waiter: Waiter, serial: int) -> None:
        id = waiter.waits.pop(serial).id
        waiter.idle_in.discard(serial)
        self._awaiting[id].remove(waiter)
        if not self._awaiting[id]:
            del self._awaiting[id]

    def seat(self, waiter: Waiter) -> bool:
        """Return False if the room is full. One waiter fits whatever its size."""
        if fits := not self.seated or self._taken + waiter.weight <= self.places:
            self.seated.add(waiter)
            self._taken += waiter.weight
        return fits

    def unseat(self, waiter: Waiter) -> None:
        self.seated.remove(waiter)
        self._taken -= waiter.weight

    def find(self, id: str) -> Waiter | None:
        return self._by_id.get(id)

    def above(self, message: Message) -> Iterator[Waiter]:
        """Yield the waiters that need a job. Its ancestors count, as they may be about to wait."""
        for id in ids_held_up_by(message):
            yield from self._awaiting.get(id, ())
        for ancestor in (message.parent, message.root):
            if ancestor in self._by_id and ancestor != message.id:
                yield self._by_id[ancestor]

    def _level(self, message: Message) -> int:
        return max((each.level + 1 for each in self.above(message)), default=0)

    def _weight(self, run: Run) -> int:
        return max(1, len(run.reservation.delivery.body) * self.places // self._most_bytes)
