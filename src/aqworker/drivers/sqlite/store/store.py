"""The SQLite store: one row per job. Followers are told when a followed row has changed."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from sqlite3 import Connection
from typing import Any

from aqworker.drivers.history import Index
from aqworker.drivers.sqlite.connection.connection import SqliteConnection
from aqworker.drivers.sqlite.connection.leases import SqliteLeases
from aqworker.drivers.sqlite.store.followers import RowFollowers
from aqworker.drivers.sqlite.store.history import SqliteHistory, add_failures
from aqworker.drivers.sqlite.store.journals import SqliteJournals
from aqworker.drivers.sqlite.store.parked import SqliteParkedJobs
from aqworker.drivers.sqlite.store.timetable import SqliteTimetable
from aqworker.drivers.sqlite.store.waitlists.waitlists import SqliteWaitlists
from aqworker.drivers.store import Entry, JoinCount, JoinTerms, Space, Store, token_and_id
from aqworker.drivers.subscriptions import Listener, Unsubscribe

_UPSERT = """
    INSERT INTO jobs (ns, id, token, step, final, expires, body, listed, sent)
    VALUES (:ns, :id, :token, :step, :final, :now + :ttl, :body, :listed, :sent)
    ON CONFLICT (ns, id)
    DO UPDATE SET token = :token, step = :step, final = :final, expires = :now + :ttl, body = :body,
        listed = :listed, sent = :sent
    WHERE expires <= :now OR
"""
_EXPIRES = "SELECT expires FROM jobs WHERE ns = ? AND id = ?"
_CLAIM = f"{_UPSERT} (final AND (:token = '' OR token != :token))"
_WRITE = f"{_UPSERT} (token = :token AND NOT final AND (:final OR :step >= step))"
_PROLONG_JOIN = """
    INSERT INTO joins VALUES (?, ?, 0, 0, NULL, ?)
    ON CONFLICT (ns, key) DO UPDATE SET expires = excluded.expires WHERE expires < ?
"""
_LISTED: dict[Index | None, str] = {each: each.value for each in Index if each is not Index.FAILED}
_EXPIRE_RESULTS = "UPDATE results SET expires = ? WHERE ns = ? AND key = ?"


class SqliteStore(Store):
    journals: SqliteJournals

    def __init__(self, connection: SqliteConnection, leases: SqliteLeases, namespace: str) -> None:
        self._sqlite = connection
        self._ns = namespace
        self.waitlists = SqliteWaitlists(connection, leases, namespace)
        self.journals = SqliteJournals(connection, namespace)
        self.timetable = SqliteTimetable(connection, namespace)
        self.history = SqliteHistory(connection, namespace)
        self.parked = SqliteParkedJobs(connection, namespace)
        self._followers = RowFollowers(connection, namespace, _EXPIRES)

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
        def write(db: Connection) -> None:
            db.executemany(_WRITE, map(self._row, entries))
            if failures := [(e.listing, e.ttl) for e in entries if e.listing and e.listing.key]:
                add_failures(db, self._ns, failures)

        return self._sqlite.write(write)

    async def expire(self, jobs: Sequence[tuple[str, str]], ttl: float) -> None:
        statement = """
            UPDATE jobs SET expires = min(expires, ?)
            WHERE ns = ? AND token = ? AND id = ? AND final
        """
        rows = [(time.time() + ttl, self._ns, *job) for job in jobs]
        await self._sqlite.execute(statement, *rows)

    async def prolong(
        self, ttl: float, entries: Sequence[tuple[Space, str]], joins: Sequence[str] = ()
    ) -> None:
        def prolong(db: Connection) -> None:
            now = time.time()
            statement = """
                UPDATE jobs SET expires = max(expires, ?) WHERE ns = ? AND id = ? AND expires > ?
            """
            rows = [(now + ttl, self._ns, space + id, now) for space, id in entries]
            db.executemany(statement, rows)
            # With time to spare, or each member that waits would rewrite every result.
            expires = now + ttl + min(ttl / 100, 30)
            for key in joins:
                if db.execute(_PROLONG_JOIN, (self._ns, key, expires, now + ttl)).rowcount:
                    db.execute(_EXPIRE_RESULTS, (expires, self._ns, key))

        await self._sqlite.write(prolong)

    async def overwrite(self, jobs: Sequence[tuple[str, str, bytes]]) -> None:
        statement = "UPDATE jobs SET body = ? WHERE ns = ? AND token = ? AND id = ? AND final"
        rows = [(body, self._ns, token, id) for token, id, body in jobs]
        await self._sqlite.execute(statement, *rows)

    async def read(self, id: str, space: Space = Space.JOB) -> bytes | None:
        query = "SELECT body FROM jobs WHERE ns = ? AND id = ? AND expires > ?"
        found = await self._sqlite.select(query, (self._ns, space + id, time.time()))
        return found[0][0] if found else None

    async def time_left(self, id: str) -> float:
        found = await self._sqlite.select(_EXPIRES, (self._ns, id))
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

    async def set_paused(self, queue: str, paused: bool) -> bool:
        pause = "INSERT OR IGNORE INTO paused_queues VALUES (?, ?)"
        resume = "DELETE FROM paused_queues WHERE ns = ? AND queue = ?"
        return bool(await self._sqlite.execute(pause if paused else resume, (self._ns, queue)))

    async def paused_queues(self) -> set[str]:
        query = "SELECT queue FROM paused_queues WHERE ns = ?"
        return {queue for (queue,) in await self._sqlite.select(query, [self._ns])}

    async def join(self, key: str, member: str, result: bytes, terms: JoinTerms) -> JoinCount:
        def join(db: Connection) -> JoinCount:
            query = "SELECT count, bytes, closer, expires FROM joins WHERE ns = ? AND key = ?"
            found = db.execute(query, (self._ns, key)).fetchone()
            count, size, closer, before = found or (0, 0, None, 0)
            now = time.time()

            def expiry() -> float:
                ttl = terms.open_ttl if closer is None else terms.closed_ttl
                return now + ttl if ttl < terms.open_ttl else max(now + ttl, float(before))

            kept = result if size + len(result) <= terms.max_bytes else b""
            row = (self._ns, key, member, expiry(), kept)
            if not db.execute("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?, ?)", row).rowcount:
                return JoinCount(closer == member, count, size, before - now)
            count, size = count + 1, size + len(result)
            if count == terms.expected:
                closer = member
                db.execute(_EXPIRE_RESULTS, (expiry(), self._ns, key))
            totals = (self._ns, key, count, size, closer, expiry())
            db.execute("INSERT OR REPLACE INTO joins VALUES (?, ?, ?, ?, ?, ?)", totals)
            return JoinCount(closer == member, count, size, expiry() - now)

        return await self._sqlite.write(join)

    async def joined(self, key: str) -> dict[str, bytes]:
        query = "SELECT member, result FROM results WHERE ns = ? AND key = ?"
        return dict(await self._sqlite.select(query, (self._ns, key)))

    async def close(self) -> None:
        await self._followers.close()
        await self.journals.close()

    def _row(self, entry: Entry) -> dict[str, object]:
        listing = entry.listing
        return {
            "ns": self._ns,
            "id": entry.space + entry.id,
            "token": entry.token,
            "step": entry.step,
            "final": int(entry.final),
            "now": time.time(),
            "ttl": entry.ttl,
            "body": entry.body,
            "listed": listing and _LISTED.get(listing.index),
            "sent": listing and listing.at,
        }
