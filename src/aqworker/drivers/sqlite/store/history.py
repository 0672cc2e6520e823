"""The indexes of jobs in SQLite. history.sql has the tables."""

import time
from collections.abc import Sequence
from sqlite3 import Connection

from aqworker.drivers import history
from aqworker.drivers.history import (
    SCAN_BYTES,
    History,
    Index,
    IndexQuery,
    Listing,
    Mark,
    Position,
    Stretch,
)
from aqworker.drivers.sqlite.connection.connection import SqliteConnection
from aqworker.runtime.batching import MAX_ITEMS

_WALK_SECONDS = 0.005
"""The process's other reads and writes wait for a walk."""
_WALK = """
    SELECT sent, id, {key}, expires > ? AND ({has_all}) FROM {table}
    WHERE ns = ? AND (sent, id) < (?, ?) AND sent >= ? {listed} ORDER BY sent DESC, id DESC
"""


def add_failures(db: Connection, ns: str, failures: Sequence[tuple[Listing, float]]) -> None:
    now = time.time()
    rows = [(ns, each.at, each.id, each.key, now + ttl, each.text) for each, ttl in failures]
    db.executemany("INSERT OR IGNORE INTO failures VALUES (?, ?, ?, ?, ?, ?)", rows)


class SqliteHistory(History):
    def __init__(self, connection: SqliteConnection, namespace: str) -> None:
        self._sqlite = connection
        self._ns = namespace

    async def add(self, listings: Sequence[Listing], ttl: float) -> None:
        def add(db: Connection) -> None:
            add_failures(db, self._ns, [(e, ttl) for e in listings if e.index is Index.FAILED])
            rows = [
                (e.index, e.at, self._ns, e.id) for e in listings if e.index is not Index.FAILED
            ]
            unlisted = "ns = ? AND id = ? AND sent IS NULL"
            db.executemany(f"UPDATE jobs SET listed = ?, sent = ? WHERE {unlisted}", rows)

        await self._sqlite.write(add)

    async def drop(self, marks: Sequence[Mark]) -> None:
        """The other indexes are columns of the records' own rows."""
        if rows := [(self._ns, *m.position, m.key) for m in marks if m.index is Index.FAILED]:
            statement = "DELETE FROM failures WHERE ns = ? AND sent = ? AND id = ? AND key = ?"
            await self._sqlite.execute(statement, *rows)

    async def retire(self, arguments: Sequence[tuple[str, int]], ttl: float) -> list[str]:
        def retire(db: Connection) -> list[str]:
            last = "SELECT start + size FROM retired_arguments WHERE ns = ? ORDER BY start DESC"
            (total,) = db.execute(f"{last} LIMIT 1", [self._ns]).fetchone() or (0,)
            insert = "INSERT OR IGNORE INTO retired_arguments VALUES (?, ?, ?, ?, ?)"
            for name, size in arguments:
                row = (self._ns, name, total, size, time.time() + ttl)
                total += size * db.execute(insert, row).rowcount
            beyond = "FROM retired_arguments WHERE ns = ? AND start < ?"
            values = (self._ns, total - history.ARGUMENTS_BUDGET)
            evicted = [name for (name,) in db.execute(f"SELECT name {beyond}", values)]
            db.execute(f"DELETE {beyond}", values)
            return evicted

        return await self._sqlite.write(retire)

    async def unlisted(self, cursor: str) -> tuple[list[str], str]:
        query = "SELECT id, sent FROM jobs WHERE ns = ? AND id > ? ORDER BY id LIMIT ?"
        # The keys of the other spaces begin with a zero byte, and then a letter.
        rows = await self._sqlite.select(query, (self._ns, cursor or "\0~", MAX_ITEMS))
        after = rows[-1][0] if len(rows) == MAX_ITEMS else ""
        return [id for id, sent in rows if sent is None], after

    async def _walk(self, span: IndexQuery) -> Stretch:
        if span.index is Index.FAILED:
            wanted = [*span.labels, *span.words]
            has_all = f"text = x'' OR {_has_all('text', wanted)}"
            query = _WALK.format(key="key", has_all=has_all, table="failures", listed="")
        else:
            wanted, listed = span.labels, f"AND listed = '{span.index}'"
            query = _WALK.format(
                key="id", has_all=_has_all("body", wanted), table="jobs", listed=listed
            )

        def walk(db: Connection) -> Stretch:
            marks, deadline = list[Mark](), time.monotonic() + _WALK_SECONDS
            rows = db.execute(query, (time.time(), *wanted, self._ns, *span.before, span.since))
            for sent, id, key, matches in rows:
                if matches:
                    marks.append(Mark(Position(sent, id), span.index, key))
                if len(marks) == span.most or time.monotonic() > deadline:
                    rows.close()
                    return Stretch(marks, Position(sent, id))
            return Stretch(marks, None)

        return await self._sqlite.read(walk)

    async def _read(self, keys: list[str], wanted: Sequence[bytes]) -> list[bytes | None]:
        def read(db: Connection) -> list[bytes | None]:
            query = "SELECT body FROM jobs WHERE ns = ? AND id = ? AND expires > ?"
            bodies, room, now = [], SCAN_BYTES, time.time()
            for key in keys:
                (body,) = db.execute(query, (self._ns, key, now)).fetchone() or (None,)
                bodies.append(body)
                if (room := room - len(body or b"")) <= 0:
                    break
            return bodies

        return await self._sqlite.read(read)


def _has_all(column: str, wanted: Sequence[bytes]) -> str:
    return " AND ".join([f"instr({column}, ?)"] * len(wanted)) or "1"
