"""Moving the contents of another SQLite file into the project's own."""

import contextlib
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

from aqworker.config.urls import Url, parse_url
from aqworker.drivers.sqlite.connection.file import SqliteFile

_NOT_COPIED = (
    *("leases", "permits", "paces", "broadcasts", "sqlite_sequence"),
    *("keyed_paces", "keyed_counts", "steady_clock"),
)
_RESET_COLUMNS = {
    "messages": ("id", "owner"),
    "dead": ("id",),
    "keyed_jobs": ("id", "owner"),
    "keyed_lines": ("place", "due", "gate", "ticket", "kept_until"),
}


def has_messages(path: Path, wanted: Callable[[bytes], bool]) -> bool:
    """Whether a file has messages, and every one of them is wanted."""
    with contextlib.closing(_file(path)) as file, file.reading() as db:
        query = """
            SELECT body FROM messages UNION ALL SELECT body FROM keyed_jobs WHERE stage != 'aside'
        """
        verdicts = {wanted(body) for (body,) in db.execute(query)}
    return verdicts == {True}


def merge(path: Path, into: Url, timeout: float) -> None:
    """Copy a file's rows and then rename it. Raises sqlite3.Error if a process has it open."""
    with contextlib.closing(_file(path)) as file, file.reading():
        pass  # opening raises unless it is an aqworker file
    with (
        contextlib.closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as source,
        contextlib.closing(SqliteFile(into, timeout)) as target,
    ):
        source.execute("PRAGMA journal_mode = DELETE")  # fails if another connection is open
        source.execute("BEGIN EXCLUSIVE")
        if not path.exists():  # another process has just done it
            return
        tables = source.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        with target.writing() as db:
            for (table,) in tables:
                if table not in _NOT_COPIED:
                    _copy(table, source, db)
        path.rename(path.with_name(f"{path.name}.merged-{time.time_ns()}"))


def _copy(table: str, source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    described = target.execute("SELECT name FROM pragma_table_info(?)", [table])
    if columns := [name for (name,) in described if name not in _RESET_COLUMNS.get(table, ())]:
        names, marks = ", ".join(columns), ", ".join("?" * len(columns))
        rows = source.execute(f"SELECT {names} FROM {table} ORDER BY rowid")
        target.executemany(f"INSERT OR IGNORE INTO {table} ({names}) VALUES ({marks})", rows)


def _file(path: Path) -> SqliteFile:
    return SqliteFile(parse_url(f"sqlite:///{path}"), timeout=1)
