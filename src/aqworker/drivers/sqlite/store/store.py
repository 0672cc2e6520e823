"""The SQLite store: one row per job. Followers are told when a followed row has changed."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from sqlite3 import Connection
from typing import Any

from msgspec.structs import asdict

from aqworker.drivers.polled_followers import PolledFollowers
from aqworker.drivers.sqlite.connection.connection import SqliteConnection
from aqworker.drivers.sqlite.connection.leases import SqliteLeases
from aqworker.drivers.sqlite.store.gates import SqliteGates
from aqworker.drivers.store import Entry, JoinCount, JoinTerms, Space, Store, token_and_id
from aqworker.drivers.subscriptions import Listener, Unsubscribe

_UPSERT = """
    INSERT INTO jobs (ns, id, token, step, final, expires, body)
    VALUES (:ns, :id, :token, :step, :final, :now + :ttl, :body)
    ON CONFLICT (ns, id)
    DO UPDATE SET token = :token, step = :step, final = :final, expires = :now + :ttl, body = :body
    WHERE expires <= :now OR
"""
_CLAIM = f"{_UPSERT} (final AND (:token = '' OR token != :token))"
_WRITE = f"{_UPSERT} (token = :token AND NOT final AND (:final OR :step >= step))"


class SqliteStore(Store):
    def __init__(self, connection: SqliteConnection, leases: SqliteLeases, namespace: str) -> None:
        self._sqlite = connection
        self._ns = namespace
        self.gates = SqliteGates(connection, leases, namespace)
        self._followers = _Followers(connection, namespace)

    async def connect(self) -> None:
        await self._sqlite.read(lambda db: None)

    async def claim(self, entry: Entry) -> int | None:
        def claim(db: Connection) -> int | None:
            if db.execute(_CLAIM, self._row(entry)).rowcount:
                return None
            query = "SELECT step FROM jobs WHERE ns = ? AND id = ?"
            return int(db.execute(query, (self._ns, entry.space + entry.id)).fetchone()[0])

        return await self._sqlite.write(claim)

    def _write(self, entries: Sequence[Entry]) -> asyncio.Future[Any]:
        return self._sqlite.write(
            lambda db: db.executemany(_WRITE, map(self._row, entries)).close()
        )

    async def expire(self, jobs: Sequence[tuple[str, str]], ttl: float) -> None:
        statement = """
            UPDATE jobs SET expires = min(expires, ?)
            WHERE ns = ? AND token = ? AND id = ? AND final
        """
        rows = [(time.time() + ttl, self._ns, *job) for job in jobs]
        await self._sqlite.execute(statement, *rows)

    async def overwrite(self, jobs: Sequence[tuple[str, str, bytes]]) -> None:
        statement = "UPDATE jobs SET body = ? WHERE ns = ? AND token = ? AND id = ? AND final"
        rows = [(body, self._ns, token, id) for token, id, body in jobs]
        await self._sqlite.execute(statement, *rows)

    async def read(self, id: str, space: Space = Space.JOB) -> bytes | None:
        query = "SELECT body FROM jobs WHERE ns = ? AND id = ? AND expires > ?"
        found = await self._sqlite.select(query, (self._ns, space + id, time.time()))
        return found[0][0] if found else None

    async def time_left(self, id: str) -> float:
        query = "SELECT expires FROM jobs WHERE ns = ? AND id = ?"
        found = await self._sqlite.select(query, (self._ns, id))
        return max(0, float(found[0][0]) - time.time()) if found else 0

    async def list_claim(self, queue: str, entry: Entry) -> None:
        statement = "INSERT OR REPLACE INTO revocations (ns, key, expires) VALUES (?, ?, ?)"
        row = (f"{self._ns}:claims:{queue}", entry.name, time.time() + entry.ttl)
        await self._sqlite.execute(statement, row)

    async def unlist_claim(self, queue: str, entry: Entry) -> None:
        statement = "DELETE FROM revocations WHERE ns = ? AND key = ?"
        row = (f"{self._ns}:claims:{queue}", entry.name)
        await self._sqlite.execute(statement, row)

    async def claims(self, queue: str) -> list[tuple[str, str]]:
        query, ns = "SELECT key FROM revocations WHERE ns = ?", f"{self._ns}:claims:{queue}"
        return [token_and_id(name) for (name,) in await self._sqlite.select(query, [ns])]

    def follow(self, id: str, listener: Listener) -> Unsubscribe:
        return self._followers.add(id, listener)

    async def revoke(self, lifetimes: Mapping[str, float]) -> None:
        statement = """
            INSERT INTO revocations (ns, key, expires) VALUES (?, ?, ?)
            ON CONFLICT (ns, key) DO UPDATE SET expires = max(expires, excluded.expires)
        """
        rows = [(self._ns, key, time.time() + lifetime) for key, lifetime in lifetimes.items()]
        await self._sqlite.execute(statement, *rows)

    async def let_lapse(self, keys: Sequence[str], within: float) -> None:
        statement = "UPDATE revocations SET expires = min(expires, ?) WHERE ns = ? AND key = ?"
        rows = [(time.time() + within, self._ns, key) for key in keys]
        await self._sqlite.execute(statement, *rows)

    async def revocations(self, limit: int) -> dict[str, float]:
        query = """
            SELECT key, expires - :now FROM revocations WHERE ns = :ns AND expires > :now
            ORDER BY expires DESC LIMIT :limit
        """
        values = {"now": time.time(), "ns": self._ns, "limit": limit}
        return dict(await self._sqlite.select(query, values))

    async def revoked_among(self, keys: Sequence[str]) -> set[str]:
        query = "SELECT 1 FROM revocations WHERE ns = ? AND key = ? AND expires > ?"
        return await self._sqlite.read(
            lambda db: {k for k in keys if db.execute(query, (self._ns, k, time.time())).fetchone()}
        )

    async def join(self, key: str, member: str, result: bytes, terms: JoinTerms) -> JoinCount:
        def join(db: Connection) -> JoinCount:
            query = "SELECT count, bytes, closer FROM joins WHERE ns = ? AND key = ?"
            count, size, closer = db.execute(query, (self._ns, key)).fetchone() or (0, 0, None)
            expires = time.time() + (terms.open_ttl if closer is None else terms.closed_ttl)
            kept = result if size + len(result) <= terms.max_bytes else b""
            row = (self._ns, key, member, expires, kept)
            if db.execute("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?, ?)", row).rowcount:
                count, size = count + 1, size + len(result)
                if count == terms.expected:
                    closer, expires = member, time.time() + terms.closed_ttl
                    db.execute(
                        "UPDATE results SET expires = ? WHERE ns = ? AND key = ?",
                        (expires, self._ns, key),
                    )
                totals = (self._ns, key, count, size, closer, expires)
                db.execute("INSERT OR REPLACE INTO joins VALUES (?, ?, ?, ?, ?, ?)", totals)
            return JoinCount(closer == member, count, size)

        return await self._sqlite.write(join)

    async def joined(self, key: str) -> dict[str, bytes]:
        query = "SELECT member, result FROM results WHERE ns = ? AND key = ?"
        return dict(await self._sqlite.select(query, (self._ns, key)))

    async def close(self) -> None:
        await self._followers.close()

    def _row(self, entry: Entry) -> dict[str, object]:
        return asdict(entry) | {"ns": self._ns, "id": entry.space + entry.id, "now": time.time()}


class _Followers(PolledFollowers):
    def __init__(self, connection: SqliteConnection, namespace: str) -> None:
        super().__init__()
        self._sqlite = connection
        self._ns = namespace

    def _watch(self, event: asyncio.Event) -> Unsubscribe:
        return self._sqlite.watch(event)

    async def _expiries(self, ids: list[str]) -> list[float | None]:
        query = "SELECT expires FROM jobs WHERE ns = ? AND id = ?"
        return await self._sqlite.read(
            lambda db: [(db.execute(query, (self._ns, id)).fetchone() or [None])[0] for id in ids]
        )
