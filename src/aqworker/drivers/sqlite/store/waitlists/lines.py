"""The order of the jobs in a line, and the order in which lines are served."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from sqlite3 import Connection

from aqworker.drivers.broker import PAGE
from aqworker.drivers.sqlite.store.waitlists import rows
from aqworker.drivers.sqlite.store.waitlists.rows import IN_LINE, Line, Row
from aqworker.drivers.waitlists import PATIENCE

_READY = f"stage = 'ready' AND {IN_LINE}"
_ON_TRACK = "ns = ? AND queue = ? AND track = ?"
_LINE = "ns, queue, track, task, limit_key"
_BACK = "place = (SELECT max(place) + 1 FROM keyed_lines)"


@dataclass
class Lines:
    """A namespace's lines, within one transaction. `now` is by the steady clock."""

    db: Connection
    ns: str
    now: float

    def open(self, line: Line) -> None:
        self.db.execute(f"INSERT OR IGNORE INTO keyed_lines ({_LINE}) VALUES (?, ?, ?, ?, ?)", line)

    def close_if_empty(self, line: Line) -> None:
        if self.front(line) is None:
            statement = f"DELETE FROM keyed_lines WHERE {IN_LINE} RETURNING gate, kept_until"
            for gate, kept_until in self.db.execute(statement, line).fetchall():
                if kept_until is not None:
                    self.call_next(gate)

    def front(self, line: Line) -> Row | None:
        return rows.first(self.db, f"{_READY} ORDER BY priority DESC, round, id", *line)

    def round_for(self, row: Row) -> int:
        rounds = f"SELECT round FROM keyed_jobs WHERE {_READY} AND priority = ? AND round > 0"
        own_last = f"{rounds} AND fair_key = ? ORDER BY round DESC LIMIT 1"
        earliest = f"{rounds} ORDER BY round LIMIT 1"
        values = (*row.line, row.priority)
        found = (
            self.db.execute(own_last, (*values, row.fair_key)).fetchone()
            or self.db.execute(earliest, values).fetchone()
        )
        return int(found[0]) + 1 if found else 1

    def due(self, queues: Sequence[str], track: str, most: int) -> list[Line]:
        """Return the lines whose turn is next."""
        query = f"""
            SELECT place, {_LINE} FROM keyed_lines
            WHERE {_ON_TRACK} AND due = 0 ORDER BY place LIMIT ?
        """
        found = [row for q in queues for row in self.db.execute(query, (self.ns, q, track, most))]
        return [Line(*row[1:]) for row in heapq.nsmallest(most, found)]

    def seconds_until_due(self, queue: str, track: str) -> float:
        query = f"SELECT due FROM keyed_lines WHERE {_ON_TRACK} ORDER BY due LIMIT 1"
        found = self.db.execute(query, (self.ns, queue, track)).fetchone()
        return float(found[0]) - self.now if found else math.inf

    def end_waits(self, queues: Sequence[str], track: str) -> None:
        """Make some of the lines due whose time has come."""
        query = f"""
            SELECT due, place FROM keyed_lines
            WHERE {_ON_TRACK} AND due > 0 AND due <= ? ORDER BY due, place LIMIT {PAGE}
        """
        found = [r for q in queues for r in self.db.execute(query, (self.ns, q, track, self.now))]
        self._make_due([(place,) for _, place in sorted(found)])

    def send_back(self, line: Line, due: float = 0, gate: str | None = None) -> None:
        """Put a line behind the others, because it was served or waits for its gate's time."""
        statement = f"""
            UPDATE keyed_lines SET {_BACK}, due = ?, gate = ?, ticket = NULL, kept_until = NULL
            WHERE {IN_LINE}
        """
        self.db.execute(statement, (due, gate, *line))

    def wait_for_room(self, line: Line, gate: str) -> None:
        """Have a line wait at a full gate. If it does already, it keeps its ticket."""
        statement = f"""
            UPDATE keyed_lines SET due = ?, gate = ?, kept_until = NULL, ticket = coalesce(
                CASE gate WHEN ? THEN ticket END,
                (SELECT max(ticket) + 1 FROM keyed_lines WHERE gate = ?),
                1
            ) WHERE {IN_LINE}
        """
        self.db.execute(statement, (self.now + PATIENCE, gate, gate, gate, *line))

    def call_next(self, gate: str) -> None:
        """Keep a place that has come free for the line that has waited longest at the gate."""
        statement = f"""
            UPDATE keyed_lines SET {_BACK}, due = 0, ticket = NULL, kept_until = ? WHERE place = (
                SELECT place FROM keyed_lines WHERE gate = ? AND ticket > 0 ORDER BY ticket LIMIT 1
            )
        """
        self.db.execute(statement, (self.now + PATIENCE, gate))

    def call_all(self, gate: str) -> None:
        query = "SELECT place FROM keyed_lines WHERE gate = ? AND due > 0 ORDER BY +place"
        self._make_due(self.db.execute(query, [gate]).fetchall())

    def places_kept(self, gate: str, but_for: Line) -> int:
        query = f"""
            SELECT count(*) FROM keyed_lines WHERE gate = ? AND kept_until > ? AND NOT ({IN_LINE})
        """
        return int(self.db.execute(query, (gate, self.now, *but_for)).fetchone()[0])

    def _make_due(self, places: list[tuple[int]]) -> None:
        self.db.executemany(f"UPDATE keyed_lines SET {_BACK}, due = 0 WHERE place = ?", places)
