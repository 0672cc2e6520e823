"""Blocking access to the SQLite file, safe across threads, processes and forks."""

import contextlib
import fcntl
import os
import sqlite3
import time
import weakref
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import BinaryIO

from aqworker.config.urls import Url
from aqworker.drivers.sqlite.connection import steady_clock
from aqworker.errors import BrokerUnavailable, ImproperlyConfigured, TooLargeForServer
from aqworker.runtime import green

SCHEMA_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"aqwk")
_ADDITIONS = {
    "journals": "journals",
    "pauses": "paused_queues",
    "waitlists": "keyed_jobs",
    "timetable": "schedules",
    "history": "failures",
}
"""The scripts that have been added to version 1, each with a table which shows that it has run."""
_EXPIRING_TABLES = (
    *("broadcasts", "dead", "serials"),  # the broker's
    *("jobs", "revocations", "joins", "results", "permits", "paces"),  # the store's
    *("failures", "retired_arguments"),  # its history's
)
_TRIM_INTERVAL = 10.0
_TRIM_ROWS = 2000
_MISCONFIGURED = ("SQLITE_NOTADB", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_PERM")


class SqliteFile:
    """One connection, opened when it is used."""

    def __init__(self, url: Url, timeout: float) -> None:
        self._url = url
        self._timeout = timeout
        self._in_use = green.new_lock()
        self._db: sqlite3.Connection | None = None
        self._lock_file: BinaryIO | None = None
        self._opened_id: tuple[int, int] | None = None
        self._openings = 0
        self._next_trim = 0.0
        with _registry_lock:
            _files.add(self)

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._in_use:
            try:
                if self._db is not None and self._file_id() != self._opened_id:
                    self._close()  # or we would go on writing to a file that has been deleted
                yield self._db or self._open()
            except sqlite3.DataError as error:
                raise TooLargeForServer(
                    f"a value is too large for {self._url}: {error} (SQLITE_MAX_LENGTH). "
                    "Put the data in a file or a database, and pass its key"
                ) from None
            except (sqlite3.Error, OSError) as error:
                self._close()
                code = getattr(error, "sqlite_errorname", "")
                permanent = isinstance(error, OSError) or code.startswith(_MISCONFIGURED)
                kind = ImproperlyConfigured if permanent else BrokerUnavailable
                raise kind(f"cannot use {self._url}: {error}") from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """A transaction, on disk when the block ends."""
        with self.reading() as db, self._sole_writer(), db:
            db.execute("BEGIN IMMEDIATE")
            yield db
            self._trim(db)

    def version(self) -> tuple[int, int, int]:
        """Return a value that differs whenever the file has changed, whoever changed it."""
        with self.reading() as db:
            by_others = db.execute("PRAGMA data_version").fetchone()[0]
            return self._openings, by_others, db.total_changes

    def close(self) -> None:
        with self._in_use:
            self._close()

    def _open(self) -> sqlite3.Connection:
        path = Path(self._url.address)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._openings += 1
        self._lock_file = path.with_name(f"{path.name}-lock").open("ab")
        self._db = db = sqlite3.connect(
            path, timeout=self._timeout, isolation_level=None, check_same_thread=False
        )
        with self._sole_writer():
            (owner,) = db.execute("PRAGMA application_id").fetchone()
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if db.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
                db.execute("PRAGMA journal_mode = WAL")
                db.executescript(
                    f"BEGIN; {_script('schema')}; PRAGMA application_id = {_APPLICATION_ID};"
                    f"PRAGMA user_version = {SCHEMA_VERSION}; COMMIT"
                )
            elif owner != _APPLICATION_ID:
                raise OSError("it is another program's database. Give aqworker a file of its own")
            elif version != SCHEMA_VERSION:
                raise OSError(f"it has format version {version}. Upgrade aqworker to open it")
            tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
            for script, table in _ADDITIONS.items():
                if table not in tables:
                    db.executescript(f"BEGIN IMMEDIATE; {_script(script)}; COMMIT")
        db.execute("PRAGMA synchronous = FULL")
        self._opened_id = self._file_id()
        return db

    def _file_id(self) -> tuple[int, int] | None:
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(self._url.address)  # noqa: PTH116 (this runs at every poll)
            return status.st_dev, status.st_ino
        return None

    def _close(self) -> None:
        for resource in (self._db, self._lock_file):
            if resource is not None:
                resource.close()
        self._db = self._lock_file = None

    @contextlib.contextmanager
    def _sole_writer(self) -> Iterator[None]:
        """Hold a lock across a commit and the checkpoint that may follow it.

        SQLite's own lock ends between the two, and before 3.51.3 a write that overlaps another
        connection's checkpoint can corrupt the file.
        """
        assert self._lock_file is not None
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise sqlite3.OperationalError("another process keeps it locked") from None
                time.sleep(0.0005)
        try:
            yield
        finally:
            fcntl.flock(self._lock_file, fcntl.LOCK_UN)

    def _trim(self, db: sqlite3.Connection) -> None:
        if time.monotonic() < self._next_trim:
            return
        now = time.time()

        def trim(table: str, joined: str = "", now: float = now) -> bool:
            """Return whether the table has no expired rows left."""
            expired = f"SELECT {table}.rowid FROM {joined} {table} WHERE expires <= ?"
            statement = f"DELETE FROM {table} WHERE rowid IN ({expired} LIMIT {_TRIM_ROWS})"
            return db.execute(statement, [now]).rowcount < _TRIM_ROWS

        trimmed = [trim(table) for table in _EXPIRING_TABLES]
        trimmed.append(trim("keyed_paces", now=steady_clock.read(db)))
        # Lines expire with their journal, which must therefore go last.
        if (
            trim("journal_lines", "journals NATURAL CROSS JOIN")
            and trim("journals")
            and all(trimmed)
        ):
            self._next_trim = time.monotonic() + _TRIM_INTERVAL


def _script(name: str) -> str:
    return (resources.files(__package__) / f"{name}.sql").read_text("utf-8")


# SQLite tracks file locks per process, and a forked child inherits that record but not the locks.
# Even the child's new connections would write unprotected, so none may be open during a fork.
_files: weakref.WeakSet[SqliteFile] = weakref.WeakSet()
_registry_lock = green.new_lock()
_held_for_fork = contextlib.ExitStack()


def _close_for_fork() -> None:
    _registry_lock.acquire()
    for file in list(_files):
        _held_for_fork.enter_context(file._in_use)
        file._close()


def _resume_after_fork() -> None:
    _held_for_fork.close()
    _registry_lock.release()


os.register_at_fork(
    before=_close_for_fork, after_in_parent=_resume_after_fork, after_in_child=_resume_after_fork
)
