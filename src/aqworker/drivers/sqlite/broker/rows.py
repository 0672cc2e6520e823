"""Statements that the SQLite broker, its consumers and its broadcasts share."""

import time
from collections.abc import Sequence
from contextlib import closing
from sqlite3 import SQLITE_LIMIT_LENGTH, Connection, Cursor, DataError
from typing import Any

from aqworker.drivers.broker import PAGE, PAGE_BYTES, Outgoing

_ROW_OVERHEAD = 1024
"""Room for a message's other columns, which grow when a worker claims it."""


def check_size(db: Connection, *bodies: bytes) -> None:
    longest = db.getlimit(SQLITE_LIMIT_LENGTH) - _ROW_OVERHEAD
    if any(len(body) > longest for body in bodies):
        raise DataError(f"a message can have at most {longest:,} bytes")


def insert(db: Connection, ns: str, messages: Sequence[Outgoing]) -> None:
    check_size(db, *[message.body for message in messages])
    now = time.time()
    db.executemany(
        "INSERT INTO messages (ns, queue, track, due, body) VALUES (?, ?, ?, ?, ?)",
        [(ns, *message.lane, now + message.delay, message.body) for message in messages],
    )


def last_id(db: Connection, table: str) -> int:
    """Return the highest id that a table has ever had."""
    row = db.execute("SELECT seq FROM sqlite_sequence WHERE name = ?", [table]).fetchone()
    return int(row[0]) if row else 0


def bury(db: Connection, ns: str, queue: str, letter: bytes, lifetime: float) -> None:
    db.execute(
        "INSERT INTO dead (ns, queue, expires, letter) VALUES (?, ?, ?, ?)",
        (ns, queue, time.time() + lifetime, letter),
    )


def page(found: Cursor, most: int = PAGE, max_bytes: int = PAGE_BYTES) -> list[Any]:
    """Take a page of rows whose second column is their size, and leave the rest unread."""
    taken, size = [], 0
    with closing(found):
        for row in found:
            taken.append(row)
            if (size := size + row[1]) >= max_bytes or len(taken) == most:
                break
    return taken
