"""How many of a track's slots are kept for keyed jobs.

The broker's tasks are prefetched, and would fill each slot as it comes free. So while keyed jobs
are ready, half the slots are kept for them, and one more goes to each side in turn. While they are
about to be ready, as behind a concurrency or a rate, they keep as many as they have lately used.
"""

import time

from aqworker.worker.run.slots import Slots

SOON = 1.0
"""Slots are kept empty for jobs that may be ready within this many seconds."""
_ODD_SLOT_TURN = 1.25
"""Keyed jobs keep an odd slot for this many times as long as they have waited for it."""


class SlotShare:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._peak, self._peak_at = 0, 0.0
        self._asked_at: float | None = None
        """Since when keyed jobs have wanted a slot beyond their half."""
        self._odd_slot_until = 0.0

    def ask_for_more(self) -> None:
        """Jobs are ready, and no slot is free."""
        slots, half = self._slots, self._slots.size // 2
        if len(slots.keyed) > half:
            return slots.keep(self._most())
        self._asked_at = self._asked_at or time.monotonic()
        return slots.keep(half + 1)

    def give_up(self) -> None:
        self._asked_at = None
        self._slots.keep(0)

    def after_request(self, next_due: float, settling: int, had_room_left: bool) -> None:
        """A job that is `settling` has just ended, and may yet let the next one through."""
        slots, now = self._slots, time.monotonic()
        if self._asked_at and len(slots.keyed) > slots.size // 2:
            self._odd_slot_until = now + _ODD_SLOT_TURN * (now - self._asked_at)
            self._asked_at = None
        elif had_room_left:
            self._asked_at = None
        in_use = len(slots.keyed) + settling
        if in_use >= self._peak or now - self._peak_at > 2 * SOON:
            self._peak, self._peak_at = in_use, now
        wanted = slots.size if next_due <= 0 else self._peak if next_due <= SOON else in_use
        slots.keep(min(wanted, self._most()))

    def _most(self) -> int:
        half, odd = divmod(self._slots.size, 2)
        return half + (odd if time.monotonic() < self._odd_slot_until else 0)
