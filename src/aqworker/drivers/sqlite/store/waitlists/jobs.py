"""A keyed job's way through its stages, from being put to being forgotten."""

import math
import time
from collections.abc import Sequence
from sqlite3 import Connection

from msgspec.structs import replace

from aqworker.drivers.broker import PAGE, PAGE_BYTES, STARTED_MARK
from aqworker.drivers.sqlite.store.waitlists import rows
from aqworker.drivers.sqlite.store.waitlists.gates import Gate
from aqworker.drivers.sqlite.store.waitlists.lines import Lines
from aqworker.drivers.sqlite.store.waitlists.rows import Row, Stage
from aqworker.drivers.waitlists import Change, Hold, Settlement, Stored, Waiter

_IN_SEQUENCE = "ns = ? AND queue = ? AND sequence = ?"
_ABANDONED = "stage = 'held' AND owner IS NULL AND ns = ?"
_DELAYED = "stage = 'delayed' AND ns = ? AND queue = ?"


class Jobs:
    """A namespace's keyed jobs, within one transaction."""

    def __init__(self, db: Connection, ns: str, steady_now: float) -> None:
        self.lines = Lines(db, ns, steady_now)
        self._db = db
        self._ns = ns
        self._now = time.time()

    def put(self, waiter: Waiter) -> str:
        if known := self._find(waiter.job):
            if waiter.turn > known.turn:
                self._replace(known, waiter)
            return waiter.job
        if merged_into := self._merge(waiter):
            return merged_into
        row = self._row_for(waiter)
        if waiter.max_delay is not None:
            row.latest = self._now + waiter.max_delay
            row.due, row.since = min(row.due, row.latest), min(row.since, row.latest)
        rows.insert(self._db, self._placed(row), waiter)
        return waiter.job

    def mark_started(self, hold: Hold, owner: str) -> bool:
        if (row := self._find(hold.job)) is None or not _stands(hold, owner, row):
            return False
        if row.turn == hold.turn:
            row.crashes |= STARTED_MARK
            rows.save(self._db, row)
        return True

    def settle(self, settlement: Settlement, owner: str) -> bool:
        hold, change = settlement.hold, settlement.change
        if (row := self._find(hold.job)) is None:
            return False
        if _stands(hold, owner, row):
            self._end_hold(row, settlement.began)
        elif change is not Change.END or row.stage == Stage.HELD or row.turn > hold.turn:
            return False

        if row.turn > hold.turn:
            rows.save(self._db, self._placed(row))
        elif change is Change.RELEASE:
            rows.save(self._db, self._placed(row, ahead=True))
        elif change is Change.REPLACE:
            assert settlement.successor is not None
            self._replace(row, settlement.successor, settlement.ahead)
        elif change is Change.STEP_ASIDE and row.sequence:
            rows.set_body(self._db, row, b"")
            rows.save(self._db, replace(row, stage=Stage.ASIDE))
        else:
            self._forget(row)
        return True

    def hurry(self, job: str) -> None:
        if (row := self._find(job)) is None:
            return
        if row.stage == Stage.ASIDE:
            self._forget(row)
        else:
            row.latest = None
            self._set_due(row, 0)

    def hurry_tagged(self, tags: Sequence[str]) -> bool:
        """Hurry a page of jobs, which lose their tags. Say whether there may be more."""
        query, left = "SELECT job FROM keyed_tags WHERE ns = ? AND tag = ? LIMIT ?", PAGE
        for tag in tags:
            for (job,) in self._db.execute(query, (self._ns, tag, left)).fetchall():
                self._db.execute("DELETE FROM keyed_tags WHERE ns = ? AND job = ?", (self._ns, job))
                self.hurry(job)
                left -= 1
        return not left

    def has_abandoned(self) -> bool:
        return rows.first(self._db, _ABANDONED, self._ns) is not None

    def put_back_abandoned(self) -> None:
        """Put back the jobs whose holders have been evicted."""
        for row in rows.select(self._db, _ABANDONED, self._ns):
            if crashed := row.turn == row.hold_turn:
                row.crashes += 1
            self._end_hold(row, began=True)
            rows.save(self._db, self._placed(row, ahead=crashed))

    def end_delays(self, queue: str) -> None:
        """Move some of the jobs whose delays have ended into their lines."""
        condition = f"{_DELAYED} AND due <= ? ORDER BY due, id LIMIT {PAGE}"
        for row in rows.select(self._db, condition, self._ns, queue, self._now):
            rows.save(self._db, self._placed(row))

    def seconds_until_due(self, queue: str) -> float:
        row = rows.first(self._db, f"{_DELAYED} ORDER BY due", self._ns, queue)
        return row.due - self._now if row else math.inf

    def purge(self, queue: str) -> list[Stored] | None:
        """Remove some jobs, and return those that had messages. None once there is none."""
        condition = f"""
            ns = ? AND queue = ? AND stage != 'held' ORDER BY sequence DESC, id DESC LIMIT {PAGE}
        """
        found = rows.select(self._db, condition, self._ns, queue)
        page = list(zip(found, self._page(found), strict=False))
        for row, _ in page:
            self._forget(row)
        return [stored for row, stored in page if row.stage != Stage.ASIDE] if page else None

    def _page(self, found: Sequence[Row]) -> list[Stored]:
        page, size = [], 0
        for row in found:
            page.append(Stored(row.job, row.queue, rows.body(self._db, row), bool(row.merged)))
            if (size := size + len(page[-1].body)) >= PAGE_BYTES:
                break
        return page

    def _find(self, job: str) -> Row | None:
        return rows.first(self._db, "ns = ? AND job = ?", self._ns, job)

    def _row_for(self, waiter: Waiter) -> Row:
        return Row(
            id=rows.next_id(self._db),
            ns=self._ns,
            job=waiter.job,
            queue=waiter.lane.queue,
            sequence=waiter.sequence,
            track=waiter.lane.track,
            task=waiter.task,
            limit_key=waiter.limit_key,
            fair_key=waiter.fair_key,
            priority=waiter.priority,
            turn=waiter.turn,
            due=self._now + waiter.delay if waiter.delay > 0 else 0,
            since=self._now + max(0, waiter.delay),
        )

    def _placed(self, row: Row, ahead: bool = False) -> Row:
        """Take a job that is in no line as far as it can go. The caller writes the row."""
        earlier = (f"{_IN_SEQUENCE} AND id < ?", row.ns, row.queue, row.sequence, row.id)
        if row.sequence and rows.first(self._db, *earlier):
            row.stage = Stage.BEHIND
        elif row.due > self._now:
            row.stage = Stage.DELAYED
        else:
            row.stage, row.due = Stage.READY, 0
            row.round = 0 if ahead else self.lines.round_for(row)
            self.lines.open(row.line)
        return row

    def _merge(self, waiter: Waiter) -> str | None:
        if waiter.max_delay is None or not waiter.sequence:
            return None
        sequence = (self._ns, waiter.lane.queue, waiter.sequence)
        last = rows.first(self._db, f"{_IN_SEQUENCE} ORDER BY id DESC", *sequence)
        if last is None or last.latest is None:
            return None
        last.merged = True
        rows.set_body(self._db, last, waiter.body)
        self._set_due(last, min(self._now + waiter.delay, last.latest))
        return last.job

    def _set_due(self, row: Row, due: float) -> None:
        if row.stage != Stage.READY:
            row.due, row.since = due, due or min(row.since, self._now)
        rows.save(self._db, self._placed(row) if row.stage == Stage.DELAYED else row)

    def _replace(self, old: Row, waiter: Waiter, ahead: bool = False) -> None:
        new = self._row_for(waiter)
        if new.queue == old.queue:
            new.id, new.sequence, new.latest = old.id, old.sequence, old.latest
        rows.delete(self._db, old)
        if old.hold_turn is None:
            self._placed(new, ahead)
        else:
            new.stage, new.owner = Stage.HELD, old.owner
            new.hold_turn, new.hold_number = old.hold_turn, old.hold_number
            new.gate, new.start, new.next_start = old.gate, old.start, old.next_start
        rows.insert(self._db, new, waiter)
        self._close_gap(old)

    def _end_hold(self, row: Row, began: bool) -> None:
        if row.gate is not None:
            self.lines.call_next(row.gate)
            if not began:
                Gate(self.lines, row.gate).give_back_start(row)
        row.owner = row.hold_turn = row.hold_number = row.gate = row.start = row.next_start = None

    def _forget(self, row: Row) -> None:
        rows.delete(self._db, row)
        self._close_gap(row)

    def _close_gap(self, gone: Row) -> None:
        if gone.stage == Stage.READY:
            self.lines.close_if_empty(gone.line)
        if gone.sequence and gone.stage != Stage.BEHIND:
            sequence = (gone.ns, gone.queue, gone.sequence)
            first = rows.first(self._db, f"{_IN_SEQUENCE} ORDER BY id", *sequence)
            if first is not None and first.stage == Stage.BEHIND:
                rows.save(self._db, self._placed(first))


def _stands(hold: Hold, owner: str, row: Row) -> bool:
    return (row.owner, row.hold_turn, row.hold_number) == (owner, hold.turn, hold.number)
