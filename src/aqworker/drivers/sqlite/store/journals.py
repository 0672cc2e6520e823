"""Journals in the SQLite file. connection/journals.sql has their tables."""

import math
import time
from collections.abc import Iterable, Sequence
from sqlite3 import Connection
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from aqworker.drivers.broker import PAGE, PAGE_BYTES
from aqworker.drivers.journals import (
    NO_QUEUE,
    EncodedEntry,
    Head,
    Journals,
    JournalWriter,
    Ownership,
    PostResult,
    PostTerms,
    Suspension,
    Woken,
)
from aqworker.drivers.sqlite.connection.connection import SqliteConnection
from aqworker.drivers.sqlite.store.followers import RowFollowers
from aqworker.drivers.subscriptions import Listener, Unsubscribe

_LINES_IN_A_PAGE = 1000
_ADD_LINE = "INSERT OR IGNORE INTO journal_lines VALUES (?, ?, ?, ?, ?, ?)"
_SUSPENDED = "SELECT key, job, turn, queue, payload FROM suspensions WHERE ns = ?"
_MAKE_DUE = "UPDATE suspensions SET due = min(due, ?) WHERE NOT leased AND ns = ?"


class _Journal(Struct):
    """A row of the table `journals`."""

    ns: str
    key: str
    job: str = ""
    turn: int = 0
    crashes: int = 0
    run: str = ""
    entries: int = 0
    entry_bytes: int = 0
    items: int = 0
    item_bytes: int = 0
    news: int = 0
    ended: bool = False
    lost_entries: bool = False
    expires: float = 0

    @property
    def exists(self) -> bool:
        return self.expires > 0

    def head(self) -> Head:
        return Head(self.job, self.entries, self.items, self.item_bytes, bool(self.ended))

    def standing(self, holder: JournalWriter) -> Ownership:
        if not self.job and not self.ended:
            return Ownership.MISSING
        if self.ended or self.job != holder.job or self.turn > holder.turn:
            return Ownership.SUPERSEDED
        is_held = (self.turn, self.run) == (holder.turn, holder.run)
        return Ownership.HELD if is_held else Ownership.CONTESTED

    def add(self, db: Connection, line: EncodedEntry) -> None:
        if db.execute(_ADD_LINE, (self.ns, self.key, "entries", self.entries, *line)).rowcount:
            self.entries += 1
            self.entry_bytes += len(line.body)

    def drop(self, db: Connection, *lists: str) -> None:
        statement = "DELETE FROM journal_lines WHERE ns = ? AND key = ? AND list = ?"
        db.executemany(statement, [(self.ns, self.key, each) for each in lists])

    def save(self, db: Connection) -> None:
        row = astuple(self)
        db.execute(f"INSERT OR REPLACE INTO journals VALUES ({', '.join('?' * len(row))})", row)


class SqliteJournals(Journals):
    def __init__(self, connection: SqliteConnection, namespace: str) -> None:
        self._sqlite = connection
        self._ns = namespace
        news = "SELECT news FROM journals WHERE ns = ? AND key = ? AND news > 0"
        self._followers = RowFollowers(connection, namespace, news)

    async def open(
        self, key: str, holder: JournalWriter, ttl: float, create: bool
    ) -> tuple[Ownership, Head | None]:
        def open(db: Connection) -> tuple[Ownership, Head | None]:
            journal = self._load(db, key)
            standing = journal.standing(holder)
            if standing is Ownership.SUPERSEDED or (standing is Ownership.MISSING and not create):
                return standing, None
            if (holder.turn, holder.crashes) < (journal.turn, journal.crashes):
                return Ownership.CONTESTED, None
            if not journal.exists:
                journal.drop(db, "entries", "items")  # of one that has expired, but is not swept
            journal.job, journal.turn, journal.crashes, journal.run = holder
            journal.expires = time.time() + ttl
            journal.save(db)
            db.execute("DELETE FROM suspensions WHERE ns = ? AND key = ?", (self._ns, key))
            return Ownership.HELD, journal.head()

        return await self._sqlite.write(open)

    async def append(
        self, key: str, holder: JournalWriter, lines: Sequence[EncodedEntry]
    ) -> tuple[Ownership, int]:
        def append(db: Connection) -> tuple[Ownership, int]:
            journal = self._load(db, key)
            if (standing := journal.standing(holder)) is Ownership.HELD:
                for line in lines:
                    journal.add(db, line)
                journal.save(db)
            return standing, journal.entries

        return await self._sqlite.write(append)

    async def emit(
        self, key: str, holder: JournalWriter, start: int, items: Sequence[bytes]
    ) -> Ownership:
        def emit(db: Connection) -> Ownership:
            journal = self._load(db, key)
            if (standing := journal.standing(holder)) is Ownership.HELD and journal.items <= start:
                for item in items:
                    db.execute(_ADD_LINE, (self._ns, key, "items", journal.items, None, item))
                    journal.items += 1
                    journal.item_bytes += len(item)
                journal.news += 1
                journal.save(db)
            return standing

        return await self._sqlite.write(emit)

    async def suspend(
        self, key: str, holder: JournalWriter, seen: int, suspension: Suspension, ttl: float
    ) -> Ownership:
        def suspend(db: Connection) -> Ownership:
            journal = self._load(db, key)
            if (standing := journal.standing(holder)) is not Ownership.HELD:
                return standing
            if journal.entries > seen:
                return Ownership.BEHIND
            queue, payload, delay, tags = suspension
            due = time.time() + delay
            journal.turn, journal.crashes, journal.run = holder.turn + 1, 0, ""
            journal.expires = due + ttl
            journal.save(db)
            row = (self._ns, key, journal.job, journal.turn, queue, due, False, payload)
            db.execute("INSERT INTO suspensions VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
            rows = [(self._ns, key, tag) for tag in tags]
            db.executemany("INSERT OR IGNORE INTO suspension_tags VALUES (?, ?, ?)", rows)
            return Ownership.HELD

        return await self._sqlite.write(suspend)

    async def post(
        self, key: str, line: EncodedEntry, terms: PostTerms, lease: float
    ) -> tuple[PostResult, Woken | None]:
        def post(db: Connection) -> tuple[PostResult, Woken | None]:
            journal, now = self._load(db, key), time.time()
            if not journal.exists:
                journal.drop(db, "entries", "items")
            query = "SELECT 1 FROM journal_lines WHERE ns = ? AND key = ? AND id = ?"
            if db.execute(query, (self._ns, key, line.id)).fetchone():
                return PostResult.STORED, None
            is_signal = terms.ttl is not None
            if journal.ended if is_signal else journal.lost_entries or not journal.exists:
                return PostResult.ENDED, None
            size = journal.entry_bytes + len(line.body)
            if journal.entries >= terms.max_entries or size > terms.max_bytes:
                return PostResult.FULL, None
            journal.add(db, line)
            journal.news += 1
            journal.expires = max(journal.expires, now + (terms.ttl or 0))
            journal.save(db)
            query = f"{_SUSPENDED} AND key = ? AND (NOT leased OR due <= ?)"
            woken = self._lease(db, db.execute(query, (self._ns, key, now)), now + lease)
            return PostResult.STORED, woken[0] if woken else None

        return await self._sqlite.write(post)

    async def head(self, key: str) -> Head | None:
        journal = await self._sqlite.read(lambda db: self._load(db, key))
        return journal.head() if journal.exists else None

    async def entries(self, key: str, start: int) -> list[bytes]:
        return await self._lines(key, "entries", start)

    async def items(self, key: str, start: int) -> list[bytes]:
        return await self._lines(key, "items", start)

    def follow(self, key: str, listener: Listener) -> Unsubscribe:
        return self._followers.add(key, listener)

    async def end(self, key: str, job: str, ttl: float, keep_entries: bool) -> None:
        def end(db: Connection) -> None:
            journal = self._load(db, key)
            if not journal.exists or journal.ended or journal.job not in (job, ""):
                return
            if not keep_entries:
                journal.drop(db, "entries")
                journal.entries, journal.entry_bytes, journal.lost_entries = 0, 0, True
            journal.ended, journal.expires = True, time.time() + ttl
            journal.save(db)
            db.execute(f"{_MAKE_DUE} AND key = ?", (time.time(), self._ns, key))

        await self._sqlite.write(end)

    async def forget_items(self, key: str, job: str) -> None:
        def forget(db: Connection) -> None:
            journal = self._load(db, key)
            if journal.job == job and journal.lost_entries:
                journal.drop(db, "items")
                journal.items = journal.item_bytes = 0
                journal.save(db)

        await self._sqlite.write(forget)

    async def hand_over(self, key: str, old: str, new: str, ttl: float) -> bool:
        def hand_over(db: Connection) -> bool:
            journal = self._load(db, key)
            if journal.job == old != new and not journal.lost_entries:
                journal.job, journal.turn, journal.crashes, journal.run = new, 0, 0, ""
                journal.ended, journal.expires = False, time.time() + ttl
                journal.save(db)
            return journal.job == new

        return await self._sqlite.write(hand_over)

    async def remind(self, reminder: Woken, delay: float) -> None:
        key, job, turn, queue, payload = reminder
        row = (self._ns, key, job, turn, queue, time.time() + delay, False, payload)
        statement = "INSERT OR REPLACE INTO suspensions VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        await self._sqlite.execute(statement, row)

    async def take_due(self, lease: float) -> tuple[list[Woken], float]:
        def take(db: Connection) -> tuple[list[Woken], float]:
            now, query = time.time(), f"{_SUSPENDED} AND due <= ? ORDER BY due LIMIT {PAGE}"
            woken = self._lease(db, db.execute(query, (self._ns, now)), now + lease)
            query = "SELECT min(due) FROM suspensions WHERE ns = ?"
            (due,) = db.execute(query, [self._ns]).fetchone()
            return woken, math.inf if due is None else max(0, due - now)

        return await self._sqlite.write(take)

    async def dismiss(self, woken: Sequence[Woken]) -> None:
        statement = "DELETE FROM suspensions WHERE ns = ? AND key = ? AND job = ? AND turn = ?"
        await self._sqlite.execute(statement, *[(self._ns, w.key, w.job, w.turn) for w in woken])

    async def wake(self, tags: Sequence[str]) -> None:
        statement = (
            f"{_MAKE_DUE} AND key IN (SELECT key FROM suspension_tags WHERE ns = ? AND tag = ?)"
        )
        now = time.time()
        await self._sqlite.execute(statement, *[(now, self._ns, self._ns, tag) for tag in tags])

    async def count(self, queue: str) -> int:
        query = "SELECT count(*) FROM suspensions WHERE ns = ? AND queue = ?"
        return int((await self._sqlite.select(query, (self._ns, queue)))[0][0])

    async def queues(self) -> set[str]:
        query = "SELECT DISTINCT queue FROM suspensions WHERE ns = ?"
        return {queue for (queue,) in await self._sqlite.select(query, [self._ns])} - {NO_QUEUE}

    async def suspended(self, queue: str) -> list[Woken]:
        query = f"{_SUSPENDED} AND queue = ? LIMIT {PAGE}"
        rows = await self._sqlite.read(lambda db: _page(db.execute(query, (self._ns, queue))))
        return [Woken(*row) for row in rows]

    async def close(self) -> None:
        await self._followers.close()

    def _load(self, db: Connection, key: str) -> _Journal:
        query = "SELECT * FROM journals WHERE ns = ? AND key = ? AND expires > ?"
        row = db.execute(query, (self._ns, key, time.time())).fetchone()
        return _Journal(*row) if row else _Journal(self._ns, key)

    async def _lines(self, key: str, which: str, start: int) -> list[bytes]:
        query = f"""
            SELECT body FROM journal_lines JOIN journals USING (ns, key)
            WHERE ns = ? AND key = ? AND list = ? AND position >= ? AND expires > ?
            ORDER BY position LIMIT {_LINES_IN_A_PAGE}
        """
        values = (self._ns, key, which, start, time.time())
        return [
            body for (body,) in await self._sqlite.read(lambda db: _page(db.execute(query, values)))
        ]

    def _lease(self, db: Connection, rows: Iterable[Any], until: float) -> list[Woken]:
        woken = [Woken(*row) for row in _page(rows)]
        statement = "UPDATE suspensions SET leased = 1, due = ? WHERE ns = ? AND key = ?"
        db.executemany(statement, [(until, self._ns, each.key) for each in woken])
        return woken


def _page(rows: Iterable[Any]) -> list[Any]:
    """Take rows until their last columns fill a page."""
    page, size = [], 0
    for row in rows:
        page.append(row)
        if (size := size + len(row[-1])) >= PAGE_BYTES:
            break
    return page
