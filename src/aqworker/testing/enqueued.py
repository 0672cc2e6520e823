"""What a harness reads from its SQLite file: all that was ever enqueued, and what is left."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from msgspec.structs import replace

from aqworker.config import units
from aqworker.config.urls import Url
from aqworker.drivers.broker import Outgoing
from aqworker.drivers.sqlite.connection.file import SqliteFile
from aqworker.errors import InvalidArgument
from aqworker.formats import message
from aqworker.formats.codec import read_plain
from aqworker.formats.message import Stamp
from aqworker.tasks import Task

_SET_UP = (
    "CREATE TABLE log (queue TEXT, body BLOB)",
    "CREATE TABLE clock AS SELECT 0 AS moves",
    """CREATE TRIGGER logging AFTER INSERT ON messages
       BEGIN INSERT INTO log VALUES (NEW.queue, NEW.body); END""",
)


@dataclass(frozen=True, slots=True)
class Enqueued:
    """A job that was enqueued under a harness, from `Harness.enqueued`."""

    id: str
    """The job's id."""
    task: str
    """The task's name."""
    queue: str
    """The queue to which it was sent."""
    args: tuple[Any, ...]
    """The positional arguments, as the task receives them."""
    kwargs: dict[str, Any]
    """The keyword arguments, as the task receives them."""
    eta: datetime | None
    """When it is due, or None if it was sent to run at once."""
    stamps: Mapping[str, Stamp | list[Stamp]]
    """The labels from `options(stamps=...)`."""
    headers: Mapping[str, str]
    """The headers that middleware added."""


class Remaining(NamedTuple):
    busy: bool
    """Whether any task is ready, is running or waits for a permit."""
    queues: list[str]


class EnqueuedReader:
    """A trigger logs each message, so that those from workflows and pool processes count too."""

    def __init__(self, url: Url, find_task: Callable[[str], Task[..., Any] | None]) -> None:
        self._file = SqliteFile(url, timeout=30)
        self._find_task = find_task
        with self._file.writing() as db:
            for statement in _SET_UP:
                db.execute(statement)

    def position(self) -> int:
        """Return the number of the last message in the log."""
        with self._file.reading() as db:
            return int(db.execute("SELECT coalesce(max(rowid), 0) FROM log").fetchone()[0])

    def jobs(self, committed: Sequence[tuple[int, Outgoing]]) -> list[Enqueued]:
        """List a transaction's jobs at the position of their send, and not again once relayed."""
        with self._file.reading() as db:
            rows = db.execute("SELECT rowid, queue, body FROM log").fetchall()
        rows += [(position, each.lane.queue, each.body) for position, each in committed]
        rows.sort(key=lambda row: row[0])
        sent = [(queue, message.decode(body)) for _, queue, body in rows]
        return [self._describe(queue, each) for queue, each in sent if not (each.turn or each.copy)]

    def remaining(self) -> Remaining:
        query = """
            SELECT queue, min(CASE WHEN owner IS NULL THEN due ELSE 0 END) FROM messages
            GROUP BY queue UNION ALL SELECT DISTINCT queue, 0 FROM waiters
        """
        with self._file.reading() as db:
            rows = db.execute(query).fetchall()
        first = min((due for _, due in rows), default=math.inf)
        return Remaining(first <= time.time(), [queue for queue, _ in rows])

    def next_due(self) -> float:
        """Return when the next delayed task is due.

        A task that the app does not have is for another service. It is put off for ever, or the
        worker would dead-letter it once the clock had passed `task_unknown_grace`.
        """
        query = "SELECT id, due, body FROM messages WHERE owner IS NULL ORDER BY due LIMIT 1"
        while True:
            with self._file.reading() as db:
                id, due, body = db.execute(query).fetchone() or (None, math.inf, b"")
            if due == math.inf or self._find_task(message.decode(body).task):
                return float(due)
            with self._file.writing() as db:
                db.execute("UPDATE messages SET due = ? WHERE id = ?", [math.inf, id])

    def end_grace(self) -> bool:
        """Hand back, with no grace left, the jobs whose arguments the worker did not know.

        Such a job waits for a newer worker, and none can come in a test. Tell whether any did.
        """
        query = """
            SELECT id, body FROM messages
            WHERE owner IS NULL AND instr(body, CAST('"deferred":' AS BLOB))
        """
        with self._file.reading() as db:
            put_off = [(id, message.decode(body)) for id, body in db.execute(query)]
        changes = [
            (message.encode(replace(each, deferred=units.LONGEST)), id)
            for id, each in put_off
            if 0 < each.deferred < units.LONGEST and self._find_task(each.task)
        ]
        if changes:
            update = "UPDATE messages SET body = ?, due = 0 WHERE id = ? AND owner IS NULL"
            with self._file.writing() as db:
                db.executemany(update, changes)
        return bool(changes)

    def skip(self, seconds: float) -> None:
        """Tell the file that the clock has jumped."""
        with self._file.writing() as db:
            # Rates follow the monotonic clock, which a harness does not move.
            db.execute("UPDATE paces SET start = start - :by, line = line - :by", {"by": seconds})
            # Any write wakes the worker. It costs a flush to disk, so it needs a task that is due.
            due = "SELECT 1 FROM messages WHERE owner IS NULL AND due <= ?"
            db.execute(f"UPDATE clock SET moves = moves + 1 WHERE EXISTS ({due})", [time.time()])

    def close(self) -> None:
        self._file.close()

    def _describe(self, queue: str, sent: message.Message) -> Enqueued:
        args, kwargs = read_plain(sent.args), read_plain(sent.kwargs)
        if task := self._find_task(sent.task):
            with contextlib.suppress(InvalidArgument):  # a workflow gave it what does not fit
                args, kwargs = task.codec.decode_arguments(sent.args, sent.kwargs)
        eta = None if sent.eta is None else datetime.fromtimestamp(sent.eta, UTC)
        labels = sent.stamps or {}, sent.headers or {}
        return Enqueued(sent.id, sent.task, queue, tuple(args), kwargs, eta, *labels)
