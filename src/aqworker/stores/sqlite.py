"""The SQLite store: one row per job. Followers are told when a followed row has changed."""

import asyncio
import time
from collections.abc import Sequence
from sqlite3 import Connection
from typing import NoReturn

from aqworker.connections.sqlite import SqliteConnection
from aqworker.connections.subscriptions import Listener, Subscriptions, Unsubscribe
from aqworker.stores.base import Entry, Store

_UPSERT = """
    INSERT INTO jobs (ns, id, token, step, final, expires, body)
    VALUES (?1, ?2, ?3, ?4, ?5, ?6 + ?7, ?8)
    ON CONFLICT (ns, id)
    DO UPDATE SET token = ?3, step = ?4, final = ?5, expires = ?6 + ?7, body = ?8
    WHERE expires <= ?6 OR
"""
_CLAIM = f"{_UPSERT} final"
_WRITE = f"{_UPSERT} (token = ?3 AND NOT final AND (?5 OR ?4 >= step))"


class SqliteStore(Store):
    def __init__(self, connection: SqliteConnection, namespace: str) -> None:
        self._sqlite = connection
        self._ns = namespace
        self._followers = _Followers(connection, namespace)

    async def connect(self) -> None:
        await self._sqlite.read(lambda db: None)

    async def claim(self, entry: Entry) -> int | None:
        def claim(db: Connection) -> int | None:
            if db.execute(_CLAIM, self._row(entry)).rowcount:
                return None
            query = "SELECT step FROM jobs WHERE ns = ? AND id = ?"
            return int(db.execute(query, (self._ns, entry.id)).fetchone()[0])

        return await self._sqlite.write(claim)

    async def write(self, entries: Sequence[Entry]) -> None:
        await self._sqlite.write(lambda db: db.executemany(_WRITE, map(self._row, entries)).close())

    async def read(self, id: str) -> bytes | None:
        query = "SELECT body FROM jobs WHERE ns = ? AND id = ? AND expires > ?"
        row = await self._sqlite.read(
            lambda db: db.execute(query, (self._ns, id, time.time())).fetchone()
        )
        return row[0] if row else None

    def follow(self, id: str, listener: Listener) -> Unsubscribe:
        return self._followers.add(id, listener)

    async def close(self) -> None:
        await self._followers.close()

    def _row(self, entry: Entry) -> tuple[object, ...]:
        job = (self._ns, entry.id, entry.token, entry.step, entry.final)
        return (*job, time.time(), entry.ttl, entry.body)


class _Followers(Subscriptions):
    def __init__(self, connection: SqliteConnection, namespace: str) -> None:
        super().__init__()
        self._sqlite = connection
        self._ns = namespace

    async def _serve(self) -> NoReturn:
        seen: dict[str, float | None] = {}
        unwatch = self._sqlite.watch(self._changed)
        try:
            while True:
                added, _ = self._take_changes()
                started = time.monotonic()
                before, seen = seen, await self._expiries(list(self._asked))
                for id, expires in seen.items():
                    if id in added:
                        self._confirm(id)
                    elif expires != before[id]:
                        self._deliver(id, b"")
                # However many ids are followed, looking takes at most a third of the time.
                await asyncio.sleep(2 * (time.monotonic() - started))
                await self._changed.wait()
        finally:
            unwatch()

    async def _expiries(self, ids: list[str]) -> dict[str, float | None]:
        """Every write sets a new time of expiry, which therefore serves as the row's version."""
        query = "SELECT expires FROM jobs WHERE ns = ? AND id = ?"

        def look(db: Connection) -> dict[str, float | None]:
            return {id: (db.execute(query, (self._ns, id)).fetchone() or [None])[0] for id in ids}

        return await self._sqlite.read(look) if ids else {}
