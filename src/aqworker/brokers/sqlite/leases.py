"""A worker's leases in the SQLite file."""

import secrets
import time
from sqlite3 import Connection

from aqworker.brokers.leases import LeaseTerms, LeaseThread
from aqworker.connections.sqlite import SqliteConnection


class SqliteLeases:
    """Renews the leases of all of a broker's consumers, in one transaction."""

    def __init__(self, connection: SqliteConnection, duration: float) -> None:
        self._sqlite = connection
        self.terms = LeaseTerms(duration)
        self._file = connection.new_file()
        self.thread = LeaseThread(self.terms, self._renew, self._file.close)
        self._owners: frozenset[str] = frozenset()
        self._renewed = self._steady_since = 0.0

    async def acquire(self) -> str:
        """Return a new owner's id. Names and pids recur, so it is random."""
        owner = secrets.token_hex(8)
        await self._sqlite.write(lambda db: self._extend(db, owner))
        self._owners |= {owner}  # replaced, not changed: the thread may be reading it
        self.thread.start()
        return owner

    async def surrender(self, owner: str) -> None:
        def leave(db: Connection) -> None:
            db.execute("UPDATE messages SET owner = NULL WHERE owner = ?", [owner])
            db.execute("DELETE FROM leases WHERE owner = ?", [owner])

        self._owners -= {owner}
        await self._sqlite.write(leave)

    async def close(self) -> None:
        await self.thread.stop()

    def _extend(self, db: Connection, owner: str) -> bool:
        """Extend a lease, and say whether it was missing."""
        missing = not db.execute("DELETE FROM leases WHERE owner = ?", [owner]).rowcount
        db.execute("INSERT INTO leases VALUES (?, ?)", (owner, time.time() + self.terms.duration))
        return missing

    def _renew(self) -> bool:
        with self._file.writing() as db:
            missing = [self._extend(db, owner) for owner in self._owners]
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
