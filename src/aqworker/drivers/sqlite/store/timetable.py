"""Saved schedules in SQLite."""

import time
from collections.abc import Sequence
from sqlite3 import Connection

from aqworker.drivers.broker import PAGE, PAGE_BYTES
from aqworker.drivers.sqlite.connection.connection import SqliteConnection
from aqworker.drivers.timetable import (
    CHANGE_MEMORY,
    ScheduleChange,
    SchedulePosition,
    ScheduleRow,
    Timetable,
    fingerprint,
)

_SAVE = """
    INSERT INTO schedules VALUES (:ns, :name, :fingerprint, :first, :first, 0, :body)
    ON CONFLICT (ns, name) DO UPDATE SET
        fingerprint = :fingerprint,
        body = :body,
        next = CASE WHEN next <= :at THEN next ELSE :first END,
        due = CASE WHEN next <= :at THEN next ELSE :first END
    WHERE fingerprint != :fingerprint
"""
_DELETE = "DELETE FROM schedules WHERE ns = :ns AND name = :name"
_NOTE_APPLIED = "INSERT OR IGNORE INTO serials (ns, key, serial, expires) VALUES (?, ?, 1, ?)"


class SqliteTimetable(Timetable):
    def __init__(self, connection: SqliteConnection, namespace: str) -> None:
        self._sqlite = connection
        self._ns = namespace

    async def apply(self, changes: Sequence[ScheduleChange]) -> list[bool]:
        def apply(db: Connection, change: ScheduleChange) -> bool:
            note = (self._ns, f"change:{change.id}", time.time() + CHANGE_MEMORY)
            if change.id and not db.execute(_NOTE_APPLIED, note).rowcount:
                return False
            values = change._asdict() | {"ns": self._ns, "fingerprint": fingerprint(change.body)}
            return bool(db.execute(_SAVE if change.body else _DELETE, values).rowcount)

        return await self._sqlite.write(lambda db: [apply(db, change) for change in changes])

    async def upcoming(self, until: int | None, limit: int | None) -> dict[str, int]:
        query = "SELECT name, due FROM schedules WHERE ns = ? AND due <= ? ORDER BY due LIMIT ?"
        values = (self._ns, 2**62 if until is None else until, limit or -1)
        return dict(await self._sqlite.select(query, values))

    async def scan(self, cursor: str) -> tuple[list[str], str]:
        query = "SELECT name FROM schedules WHERE ns = ? AND name > ? ORDER BY name LIMIT ?"
        names = [name for (name,) in await self._sqlite.select(query, (self._ns, cursor, PAGE))]
        return names, names[-1] if len(names) == PAGE else ""

    async def read(self, names: Sequence[str]) -> list[ScheduleRow | None]:
        query = "SELECT body, next, due, last FROM schedules WHERE ns = ? AND name = ?"

        def read(db: Connection) -> list[ScheduleRow | None]:
            rows: list[ScheduleRow | None] = []
            size = 0
            for name in names:
                found = db.execute(query, (self._ns, name)).fetchone()
                rows.append(found and ScheduleRow(name, found[0], SchedulePosition(*found[1:])))
                if found and (size := size + len(found[0])) >= PAGE_BYTES:
                    break
            return rows

        return await self._sqlite.read(read)

    async def advance(self, moves: Sequence[tuple[ScheduleRow, SchedulePosition]]) -> None:
        statement = """
            UPDATE schedules SET next = ?, due = ?, last = ?
            WHERE ns = ? AND name = ? AND fingerprint = ? AND next = ?
        """
        rows = [
            (*new, self._ns, row.name, fingerprint(row.body), row.position.next)
            for row, new in moves
        ]
        await self._sqlite.execute(statement, *rows)
