"""Reading and writing the rows of `keyed_jobs`."""

from enum import StrEnum
from sqlite3 import Connection
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from aqworker.drivers.sqlite.broker.rows import check_size
from aqworker.drivers.waitlists import Waiter


class Stage(StrEnum):
    BEHIND = "behind"
    """Another job is first in its sequence."""
    DELAYED = "delayed"
    READY = "ready"
    HELD = "held"
    ASIDE = "aside"


class Line(NamedTuple):
    ns: str
    queue: str
    track: str
    task: str
    limit_key: str


IN_LINE = "ns = ? AND queue = ? AND track = ? AND task = ? AND limit_key = ?"


class Row(Struct, gc=False):
    """All of a job but its body."""

    id: int
    ns: str
    job: str
    queue: str
    sequence: str
    track: str
    task: str
    limit_key: str
    fair_key: str
    priority: int
    turn: int
    stage: str = Stage.BEHIND
    due: float = 0
    since: float = 0
    latest: float | None = None
    merged: bool = False
    round: int = 0
    crashes: int = 0
    owner: str | None = None
    hold_turn: int | None = None
    hold_number: int | None = None
    gate: str | None = None
    start: float | None = None
    next_start: float | None = None

    @property
    def line(self) -> Line:
        return Line(self.ns, self.queue, self.track, self.task, self.limit_key)


_COLUMNS = Row.__struct_fields__
_STATE = _COLUMNS.index("stage")
"""The columns from here on can change within a turn."""
_SELECT = f"SELECT {', '.join(_COLUMNS)} FROM keyed_jobs WHERE"
_INSERT = f"INSERT INTO keyed_jobs ({', '.join(_COLUMNS)}, body) VALUES ({'?, ' * len(_COLUMNS)}?)"
_UPDATE = f"UPDATE keyed_jobs SET {' = ?, '.join(_COLUMNS[_STATE:])} = ? WHERE id = ?"


def select(db: Connection, condition: str, *values: object) -> list[Row]:
    return [Row(*row) for row in db.execute(f"{_SELECT} {condition}", values)]


def first(db: Connection, condition: str, *values: object) -> Row | None:
    row = db.execute(f"{_SELECT} {condition} LIMIT 1", values).fetchone()
    return Row(*row) if row else None


def next_id(db: Connection) -> int:
    return int(db.execute("SELECT coalesce(max(id), 0) + 1 FROM keyed_jobs").fetchone()[0])


def insert(db: Connection, row: Row, waiter: Waiter) -> None:
    check_size(db, waiter.body)
    db.execute(_INSERT, (*astuple(row), waiter.body))
    for tag in waiter.tags:
        db.execute("INSERT OR IGNORE INTO keyed_tags VALUES (?, ?, ?)", (row.ns, row.job, tag))


def save(db: Connection, row: Row) -> None:
    db.execute(_UPDATE, (*astuple(row)[_STATE:], row.id))


def delete(db: Connection, row: Row) -> None:
    db.execute("DELETE FROM keyed_jobs WHERE id = ?", [row.id])


def body(db: Connection, row: Row) -> bytes:
    return bytes(db.execute("SELECT body FROM keyed_jobs WHERE id = ?", [row.id]).fetchone()[0])


def set_body(db: Connection, row: Row, body: bytes) -> None:
    check_size(db, body)
    db.execute("UPDATE keyed_jobs SET body = ? WHERE id = ?", (body, row.id))
