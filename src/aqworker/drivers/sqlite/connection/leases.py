"""Leases in the SQLite file. Each is a row and a file lock.

The kernel drops the lock when its holder dies. So a lease needs no renewal, and depends neither on
the clock nor on the holder's event loop. A lease of release 0.1 has no lock, and ends at a time.
"""

import asyncio
import contextlib
import fcntl
import functools
import logging
import math
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple, NoReturn

from aqworker.config.names import slug
from aqworker.drivers.liveness.child import is_stopped
from aqworker.drivers.sqlite.connection.connection import SqliteConnection
from aqworker.errors import AqworkerError
from aqworker.runtime.forks import close_kept, keep_from_forks
from aqworker.runtime.timing import spawn, stop

logger = logging.getLogger("aqworker")

_CHECK_INTERVAL = 0.5
_ORPHANED = "owner IS NOT NULL AND owner NOT IN (SELECT owner FROM leases)"
_ABANDON_KEYED_JOBS = "UPDATE keyed_jobs SET owner = NULL WHERE stage = 'held' AND owner = ?"


class LeaseRow(NamedTuple):
    owner: str
    topic: str | None = None
    name: str | None = None


def new_owner() -> str:
    """Names and pids recur, so a lease belongs to a random id."""
    return secrets.token_hex(8)


class SqliteLeases:
    """This process's leases. Once it has one, it also frees what dead processes held."""

    def __init__(self, connection: SqliteConnection, duration: float) -> None:
        self._sqlite = connection
        self._duration = duration
        self._folder = Path(f"{Path(connection.url.address).resolve()}-leases")
        self._held: dict[LeaseRow, Callable[[], None] | None] = {}
        self._locks: dict[str, int] = {}
        self._stopped_since: dict[str, float] = {}
        self._watcher: asyncio.Task[NoReturn] | None = None

    async def acquire(self, lease: LeaseRow, on_lost: Callable[[], None] | None = None) -> None:
        if lease not in self._held:
            await self._sqlite.write(functools.partial(self._lock_and_insert, lease))
            self._held[lease] = on_lost
        self._watcher = self._watcher or spawn(self._watch())

    async def release(self, lease: LeaseRow) -> None:
        """The lease's messages go back to their queues, with no crash counted."""

        def leave(db: Connection) -> None:
            db.execute("UPDATE messages SET owner = NULL WHERE owner = ?", [lease.owner])
            self._evict([lease.owner], db)

        self._held.pop(lease, None)
        try:
            with contextlib.suppress(AqworkerError):  # then other workers evict it
                await self._sqlite.write(leave)
        finally:
            self._unlock(lease.owner)

    async def close(self) -> None:
        await stop(self._watcher)
        try:
            for lease in [each for each in self._held if each.topic is not None]:
                await self.release(lease)
        finally:
            for owner in list(self._locks):
                self._unlock(owner)

    def members(self, topic: str, db: Connection) -> dict[str, str]:
        rows = db.execute("SELECT owner, name, expires FROM leases WHERE topic = ?", [topic])
        return {owner: name for owner, name, expires in rows if self._is_alive(owner, expires)}

    async def _watch(self) -> NoReturn:
        while True:
            with contextlib.suppress(AqworkerError):  # the consumer gets it too, and reports it
                await self._check()
            await asyncio.sleep(min(_CHECK_INTERVAL, self._duration / 8))

    async def _check(self) -> None:
        held, orphans = list(self._held), f"SELECT 1 FROM messages WHERE {_ORPHANED} LIMIT 1"
        alive = await self._sqlite.read(self._liveness)
        for lease in held:
            if lease in self._held and not alive.get(lease.owner):
                await self._sqlite.write(functools.partial(self._lock_and_insert, lease))
                if lease.owner not in alive and (on_lost := self._held.get(lease)):
                    logger.warning(
                        "this worker's lease had lapsed, so other workers may rerun its tasks"
                    )
                    on_lost()
        if not all(alive.values()) or await self._sqlite.select(orphans, ()):
            await self._sqlite.write(self._evict_dead_owners)

    def _liveness(self, db: Connection) -> dict[str, bool]:
        """Return whether each lease's owner is alive."""
        rows = db.execute("SELECT owner, expires FROM leases")
        return {owner: self._is_alive(owner, expires) for owner, expires in rows}

    def _is_alive(self, owner: str, expires: float) -> bool:
        if math.isfinite(expires):
            return time.time() < expires
        try:
            with self._path(owner).open("rb") as file:
                pid = file.read()
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            if is_stopped(int(pid)):
                since = self._stopped_since.setdefault(owner, time.monotonic())
                return time.monotonic() - since < self._duration
            self._stopped_since.pop(owner, None)
            return True
        except FileNotFoundError:
            pass
        return False

    def _lock_and_insert(self, lease: LeaseRow, db: Connection) -> None:
        self._unlock(lease.owner)
        self._folder.mkdir(exist_ok=True)
        draft = self._path(lease.owner).with_suffix(".new")
        self._locks[lease.owner] = lock = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o644)
        keep_from_forks(lock)
        os.write(lock, b"%d" % os.getpid())
        fcntl.flock(lock, fcntl.LOCK_EX)
        draft.replace(self._path(lease.owner))
        db.execute(
            "INSERT OR REPLACE INTO leases (owner, topic, name, expires) VALUES (?, ?, ?, ?)",
            (*lease, math.inf),
        )

    def _evict_dead_owners(self, db: Connection) -> None:
        self._evict([owner for owner, alive in self._liveness(db).items() if not alive], db)

    def _evict(self, owners: list[str], db: Connection) -> None:
        for owner in owners:
            db.execute("DELETE FROM leases WHERE owner = ?", [owner])
            db.execute(_ABANDON_KEYED_JOBS, [owner])
            self._path(owner).unlink(missing_ok=True)
            self._stopped_since.pop(owner, None)
        db.execute(f"UPDATE messages SET owner = NULL, crashes = crashes + 1 WHERE {_ORPHANED}")

    def _path(self, owner: str) -> Path:
        return self._folder / slug(owner)

    def _unlock(self, owner: str) -> None:
        if (lock := self._locks.pop(owner, None)) is not None:
            close_kept(lock)
