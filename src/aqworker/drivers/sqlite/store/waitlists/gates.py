"""Gates: how many of a limit's jobs are held, and when the next may start."""

import math
from dataclasses import dataclass

from aqworker.drivers.sqlite.store.waitlists.lines import Lines
from aqworker.drivers.sqlite.store.waitlists.rows import Line, Row
from aqworker.drivers.waitlists import HORIZON, LimitTerms


def gate_name(ns: str, limit: str, limit_key: str) -> str:
    return f"{ns}:{limit}:{limit_key}"


@dataclass
class Gate:
    """One gate, within one transaction."""

    lines: Lines
    name: str

    def __post_init__(self) -> None:
        self._db, self._now = self.lines.db, self.lines.now
        query = "SELECT next_start, held_back FROM keyed_paces WHERE gate = ?"
        pace: tuple[float, float] = self._db.execute(query, [self.name]).fetchone() or (0, 0)
        self._next_start, self._held_back = pace

    @property
    def opens_at(self) -> float:
        return max(self._next_start - HORIZON, self._held_back)

    def follow(self, terms: LimitTerms) -> None:
        """The rate may have been raised or removed since the last start was booked."""
        latest = self._now + HORIZON + terms.interval if terms.interval else 0
        if self._next_start > max(latest, self._now):
            self._next_start = latest
            self._save()

    def room_for(self, line: Line, terms: LimitTerms) -> float:
        if terms.concurrency is None:
            return math.inf
        query = "SELECT count(*) FROM keyed_jobs WHERE gate = ?"
        held = int(self._db.execute(query, [self.name]).fetchone()[0])
        return terms.concurrency - held - self.lines.places_kept(self.name, but_for=line)

    def let_through(self, row: Row, terms: LimitTerms) -> None:
        row.gate, row.start = self.name, max(self._next_start, self._now)
        if terms.interval:
            self._next_start = row.next_start = row.start + terms.interval
            self._save()

    def book_start(self, interval: float) -> float | None:
        if self._held_back > self._now:
            return None
        if not interval:
            return 0
        start = max(self._next_start, self._now)
        self._next_start = start + interval
        if start > self._now + HORIZON:
            self._held_back = self._next_start
        self._save()
        return start - self._now

    def give_back_start(self, row: Row) -> None:
        if row.start is not None and row.next_start == self._next_start:
            self._next_start = row.start
            self._save()
            self.lines.call_all(self.name)

    def hold_back(self, seconds: float) -> None:
        self._held_back = max(self._held_back, self._now + seconds)
        self._save()

    def _save(self) -> None:
        times = (self._next_start, self._held_back)
        statement = "INSERT OR REPLACE INTO keyed_paces VALUES (?, ?, ?, ?)"
        self._db.execute(statement, (self.name, *times, max(times)))
