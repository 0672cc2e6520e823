"""A worker's leases in the SQLite file."""

import contextlib
import time
from collections.abc import AsyncIterator
from sqlite3 import Connection
from typing import NamedTuple

from aqworker.brokers.leases import LeaseTerms, LeaseThread, Renew
from aqworker.connections.sqlite import SqliteConnection
from aqworker.errors import AqworkerError


class Lease(NamedTuple):
    owner: str
    topic: str | None = None
    name: str | None = None


class SqliteLeases:
    """Renews all of a broker's leases in one transaction."""

    def __init__(self, connection: SqliteConnection, duration: float) -> None:
        self._sqlite = connection
        self.terms = LeaseTerms(duration)
        self._file = connection.new_file()
        self.thread = LeaseThread(self.terms, self._renewer)
        self._held: frozenset[Lease] = frozenset()
        self._renewed = self._steady_since = 0.0

    async def acquire(self, lease: Lease) -> None:
        await self._sqlite.write(lambda db: self._extend(db, lease))
        self._held |= {lease}  # replaced, not changed: the thread may be reading it
        self.thread.start()

    async def surrender(self, lease: Lease) -> None:
        def leave(db: Connection) -> None:
            db.execute("UPDATE messages SET owner = NULL WHERE owner = ?", [lease.owner])
            db.execute("DELETE FROM leases WHERE owner = ?", [lease.owner])

        self._held -= {lease}
        with contextlib.suppress(AqworkerError):  # it will lapse instead
            await self._sqlite.write(leave)

    async def close(self) -> None:
        await self.thread.stop()
        for lease in self._held:
            if lease.topic is not None:
                await self.surrender(lease)

    def _extend(self, db: Connection, lease: Lease) -> bool:
        """Extend a lease, and say whether it was missing."""
        missing = not db.execute("DELETE FROM leases WHERE owner = ?", [lease.owner]).rowcount
        db.execute(
            "INSERT INTO leases (owner, topic, name, expires) VALUES (?, ?, ?, ?)",
            (*lease, time.time() + self.terms.duration),
        )
        return missing

    @contextlib.asynccontextmanager
    async def _renewer(self) -> AsyncIterator[Renew]:
        with contextlib.closing(self._file):
            yield self._renew

    async def _renew(self) -> bool:
        with self._file.writing() as db:
            missing = [self._extend(db, lease) for lease in self._held]
            now = time.time()  # the clock that leases run on, which a suspended host jumps
            if now - self._renewed > self.terms.steady:
                self._steady_since = now
            if now - self._steady_since >= self.terms.steady:
                db.execute("DELETE FROM leases WHERE expires < ?", [now])
                db.execute("""
                    UPDATE messages SET owner = NULL, crashes = crashes + 1
                    WHERE owner IS NOT NULL AND owner NOT IN (SELECT owner FROM leases)
                """)
        self._renewed = now
        return any(missing)
