"""Reading a queue's keyed jobs for operators. Nothing here writes."""

import time
from collections import Counter
from sqlite3 import Connection
from typing import Any

from aqworker.drivers.scans import Listed, MessageState, ScanPosition, ScanRequest
from aqworker.drivers.sqlite.broker.rows import page
from aqworker.drivers.sqlite.store.waitlists.rows import Stage
from aqworker.drivers.waitlists import SAMPLE, Holdups, Sampled

_HERE = "ns = ? AND queue = ?"
_BY_TIME = f"keyed_jobs INDEXED BY keyed_jobs_by_time WHERE {_HERE} AND stage != 'aside'"
_SAMPLED = "since, id, stage, task, limit_key, fair_key, sequence"
_LISTED = "id, length(body), since, body, stage, iif(merged, job, '')"


class Census:
    """One queue, within one transaction."""

    def __init__(self, db: Connection, ns: str, queue: str) -> None:
        self._db = db
        self._here = (ns, queue)
        self._queue = queue
        self._now = time.time()

    def read(self, span: ScanRequest) -> list[Listed]:
        start = (span.time, span.serial_64)
        if span.due:
            start, order = (
                min(start, (self._now, 2**63 - 1)),
                "<= (?, ?) ORDER BY since DESC, id DESC",
            )
        else:
            start, order = max(start, (self._now, 2**63 - 1)), ">= (?, ?) ORDER BY since, id"
        query = f"SELECT {_LISTED} FROM {_BY_TIME} AND (since, id) {order}"
        found = self._db.execute(query, (*self._here, *start))
        return [self._listed(row) for row in page(found, span.most, span.max_bytes)]

    def holdups(self) -> Holdups:
        query = "SELECT stage, jobs FROM keyed_counts WHERE ns = ? AND queue = ?"
        at = Counter[str](dict(self._db.execute(query, self._here)))
        fell_due = self._count(f"keyed_jobs WHERE {_HERE} AND stage = 'delayed' AND due <= ?")
        not_due = self._count(f"{_BY_TIME} AND since > ?")
        behind = max(0, at[Stage.DELAYED] + at[Stage.BEHIND] - not_due - fell_due)
        query = f"SELECT since FROM {_BY_TIME} AND stage != 'held' ORDER BY since LIMIT 1"
        (oldest,) = self._db.execute(query, self._here).fetchone() or [self._now]
        return Holdups(fell_due, behind, self._limited(at[Stage.READY]), max(0, self._now - oldest))

    def sample(self, one_in: int) -> list[Sampled]:
        held = f"""
            SELECT {_SAMPLED} FROM keyed_jobs INDEXED BY keyed_jobs_by_owner
            WHERE stage = 'held' AND {_HERE} LIMIT {SAMPLE}
        """
        # The ids are scattered by the golden ratio, so that keys which are put in turn are all met.
        others = f"""
            SELECT {_SAMPLED} FROM {_BY_TIME} AND id % 2147483648 * 2654435761 % 4294967296 < ?
            AND stage != 'held' ORDER BY since LIMIT {SAMPLE}
        """
        found = [
            *self._db.execute(held, self._here),
            *self._db.execute(others, (*self._here, 2**32 // one_in)),
        ]
        return [
            Sampled(since, id, self._standing(stage, since), *keys)
            for since, id, stage, *keys in found
        ]

    def _limited(self, ready: int) -> int:
        """Count the jobs on whichever side has fewer lines."""
        query = f"SELECT count(gate), count(*) FROM keyed_lines WHERE {_HERE}"
        turned_away, lines = self._db.execute(query, self._here).fetchone()
        are_few = turned_away <= lines / 2
        query = f"""
            SELECT count(*) FROM keyed_lines AS line
            CROSS JOIN keyed_jobs USING (ns, queue, track, task, limit_key)
            WHERE {_HERE} AND stage = 'ready' AND (line.gate IS NOT NULL) = ?
        """
        (jobs,) = self._db.execute(query, (*self._here, are_few)).fetchone()
        return int(jobs if are_few else ready - jobs)

    def _count(self, rows: str) -> int:
        query = f"SELECT count(*) FROM {rows}"
        return int(self._db.execute(query, (*self._here, self._now)).fetchone()[0])

    def _listed(self, row: Any) -> Listed:
        id, _, since, body, stage, merged_into = row
        standing = self._standing(stage, since)
        return Listed(ScanPosition(since, id), self._queue, bytes(body), standing, merged_into)

    def _standing(self, stage: str, since: float) -> MessageState:
        if stage not in (Stage.HELD, Stage.READY) and since > self._now:
            return MessageState.DELAYED
        return MessageState.READY if stage == Stage.DELAYED else MessageState(stage)
