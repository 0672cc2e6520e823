"""Where a store keeps saved schedules, in the order in which they are due. Times are Unix ms.

tests/drivers/test_timetable_contract.py holds each driver to it.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from aqworker.config import units
from aqworker.drivers.broker import PAGE

CHANGE_MEMORY = units.DAY
"""For how many seconds a store remembers that it has applied a change."""


class SchedulePosition(NamedTuple):
    """How far a schedule has got."""

    next: int
    """Every tick before this time has been sent or skipped."""
    due: int
    """When a scheduler is to look at it. That is `next`, or later if sending has failed."""
    last: int = 0
    """The last tick that was sent, or 0."""

    @classmethod
    def before(cls, tick: float, last: int) -> "SchedulePosition":
        """Return the position of a schedule that waits for a tick, given in Unix seconds."""
        return cls(round(tick * 1000), round(tick * 1000), last)

    @property
    def done(self) -> float:
        """The Unix time in seconds after which ticks are still to be sent.

        A change that arrives late, as a transaction's does, can put `next` before `last`.
        """
        return (max(self.next, self.last + 1) - 0.5) / 1000


class ScheduleRow(NamedTuple):
    name: str
    body: bytes
    position: SchedulePosition


class ScheduleChange(NamedTuple):
    """The saving of a schedule, or with no body its deletion."""

    name: str
    body: bytes = b""
    at: int = 0
    """When it was saved."""
    first: int = 0
    """Its first tick after `at`."""
    id: str = ""
    """Set for a change from an outbox, which several processes may come to apply."""


class Timetable(ABC):
    @abstractmethod
    async def apply(self, changes: Sequence[ScheduleChange]) -> list[bool]:
        """Make up to PAGE changes, in order. Say of each whether it made a difference.

        A change is ignored if one with its id has been applied, or if the row has its body already.
        A new body makes the row due at `first`. But if the row's `next` is not after `at`, a tick
        is still owed, and the row is due at that `next`.
        """

    @abstractmethod
    async def upcoming(self, until: int | None, limit: int | None) -> dict[str, int]:
        """Return the names that are due by then, each with its time, the soonest first."""

    @abstractmethod
    async def scan(self, cursor: str) -> tuple[list[str], str]:
        """Return about PAGE names, in any order, and the next cursor. "" is the start and the end.

        A name may come twice.
        """

    @abstractmethod
    async def read(self, names: Sequence[str]) -> list[ScheduleRow | None]:
        """Return the rows of the first of up to PAGE names. They end once they fill PAGE_BYTES."""

    @abstractmethod
    async def advance(self, moves: Sequence[tuple[ScheduleRow, SchedulePosition]]) -> None:
        """Give up to PAGE rows new positions, each only if it still has its body and its `next`."""

    async def pages(self, names: Sequence[str]) -> AsyncIterator[list[ScheduleRow]]:
        """Yield the rows of any number of names. Each page is read when it is asked for."""
        start = 0
        while start < len(names):
            found = await self.read(names[start : start + PAGE])
            start += len(found)
            yield [row for row in found if row is not None]


def fingerprint(body: bytes) -> str:
    """Return what a store compares in place of a body."""
    return hashlib.sha256(body).hexdigest()[:32]
