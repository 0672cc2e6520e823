"""What a harness reads from its SQLite file: all that was ever enqueued, and what is left."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from sqlite3 import Connection
from typing import Any, NamedTuple

from msgspec.structs import replace

from aqworker.config import units
from aqworker.config.urls import Url
from aqworker.drivers.broker import Outgoing
from aqworker.drivers.sqlite.connection import steady_clock
from aqworker.drivers.sqlite.connection.file import SqliteFile
from aqworker.drivers.waitlists import HORIZON
from aqworker.errors import InvalidArgument
from aqworker.formats import message
from aqworker.formats.codec import read_plain
from aqworker.formats.journal import job_name
from aqworker.formats.message import Stamp
from aqworker.tasks import Task

_SET_UP = (
    "CREATE TABLE log (queue TEXT, body BLOB, merged_into TEXT)",
    "CREATE TABLE clock AS SELECT 0 AS moves",
    """CREATE TRIGGER logging AFTER INSERT ON messages
       BEGIN INSERT INTO log VALUES (NEW.queue, NEW.body, NULL); END""",
    """CREATE TRIGGER logging_keyed AFTER INSERT ON keyed_jobs
       BEGIN INSERT INTO log VALUES (NEW.queue, NEW.body, NULL); END""",
    """CREATE TRIGGER logging_merged AFTER UPDATE OF body ON keyed_jobs WHEN NEW.latest NOT NULL
       BEGIN INSERT INTO log VALUES (NEW.queue, NEW.body, NEW.job); END""",
)
_NOT_PAUSED = "queue NOT IN (SELECT queue FROM paused_queues)"
_TIMED = {"messages": "owner IS NULL", "keyed_jobs": "stage = 'delayed'"}
"""The tables whose jobs can wait for a time, each with the condition under which they do."""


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
    """Whether any task is ready, is running, waits for a permit or has been woken.

    A task that waits in a paused queue does not count.
    """
    has_woken: bool
    """Whether a suspended job is due, and is still to be put in its queue."""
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
        """List each job once. Those of a transaction are at the position of their send.

        A burst of debounced calls is one job, with the first one's id and the last one's arguments.
        """
        with self._file.reading() as db:
            rows = db.execute("SELECT rowid, queue, body, merged_into FROM log").fetchall()
        rows += [(position, each.lane.queue, each.body, None) for position, each in committed]
        rows.sort(key=lambda row: row[0])
        jobs: dict[int, Enqueued] = {}
        places: dict[str, int] = {}
        for place, (_, queue, body, merged_into) in enumerate(rows):
            sent = message.decode(body)
            if merged_into:
                jobs.pop(places.get(job_name(sent), -1), None)  # it came from a transaction
                first = places[merged_into]
                jobs[first] = self._describe(queue, replace(sent, id=jobs[first].id))
            elif not (sent.turn or (_may_repeat(sent) and job_name(sent) in places)):
                places[job_name(sent)] = place
                jobs[place] = self._describe(queue, sent)
        return list(jobs.values())

    def failing_as_values(self) -> set[str]:
        """Return the ids of the jobs whose failure goes to a durable job or into a group's list."""
        with self._file.reading() as db:
            sent = [message.decode(body) for (body,) in db.execute("SELECT body FROM log")]
        return {each.id for each in sent for flow in each.flows or () if flow.caller or flow.catch}

    def suspended(self) -> list[str]:
        """Return the ids of the first few jobs that wait in the store."""
        with self._file.reading() as db:
            query = "SELECT job FROM suspensions WHERE queue != '' ORDER BY rowid LIMIT 3"
            rows = db.execute(query).fetchall()
        return [job.partition(":")[2] for (job,) in rows]

    def paused(self) -> list[str]:
        with self._file.reading() as db:
            return [queue for (queue,) in db.execute("SELECT queue FROM paused_queues ORDER BY 1")]

    def remaining(self) -> Remaining:
        query = f"""
            SELECT queue, min(CASE WHEN owner IS NULL THEN due ELSE 0 END), 0 FROM messages
            WHERE owner IS NOT NULL OR {_NOT_PAUSED} GROUP BY queue UNION ALL
            SELECT DISTINCT queue, 0, 0 FROM keyed_jobs WHERE stage = 'held' UNION ALL
            SELECT queue, min(due), 0 FROM keyed_jobs
            WHERE stage = 'delayed' AND {_NOT_PAUSED} GROUP BY queue UNION ALL
            SELECT queue, min(CASE WHEN ticket THEN 0 ELSE due + :offset END), 0 FROM keyed_lines
            WHERE {_NOT_PAUSED} GROUP BY queue UNION ALL
            SELECT queue, min(CASE WHEN leased THEN 0 ELSE due END), 1 FROM suspensions
            WHERE queue != '' GROUP BY queue
        """
        with self._file.reading() as db:
            rows = db.execute(query, {"offset": _offset(db)}).fetchall()
        ready = [is_suspended for _, due, is_suspended in rows if due <= time.time()]
        return Remaining(bool(ready), any(ready), [queue for queue, _, _ in rows])

    def count_at_hand(self) -> int:
        """Count the messages that the worker holds, or can fetch now. A line counts as one."""
        query = f"""
            SELECT count(*) FROM (
                SELECT 1 FROM messages WHERE owner IS NOT NULL OR due <= :now AND {_NOT_PAUSED}
                UNION ALL SELECT 1 FROM keyed_jobs
                WHERE stage = 'held' OR stage = 'delayed' AND due <= :now AND {_NOT_PAUSED}
                UNION ALL SELECT 1 FROM keyed_lines WHERE due + :offset <= :now AND {_NOT_PAUSED}
            )
        """
        with self._file.reading() as db:
            values = {"offset": _offset(db), "now": time.time()}
            return int(db.execute(query, values).fetchone()[0])

    def next_wake(self) -> float:
        """Return when the next sleep ends, or the next wait for a signal times out."""
        with self._file.reading() as db:
            (due,) = db.execute("SELECT min(due) FROM suspensions WHERE queue != ''").fetchone()
        return math.inf if due is None else float(due)

    def next_due(self) -> float:
        """Return when the next delayed task is due, or a rate lets the next one start."""
        query = f"SELECT due FROM keyed_lines WHERE {_NOT_PAUSED} ORDER BY due LIMIT 1"
        with self._file.reading() as db:
            starts = [due + _offset(db) + HORIZON for (due,) in db.execute(query).fetchall()]
        return float(min(*map(self._next_due_in, _TIMED), *starts))

    def end_grace(self) -> bool:
        """Hand back, with no grace left, the jobs whose arguments the worker did not know.

        Such a job waits for a newer worker, and none can come in a test. Tell whether any did.
        """
        return sum(map(self._end_grace_in, _TIMED)) > 0

    def skip(self, seconds: float) -> None:
        """Tell the file that the clock has jumped."""
        with self._file.writing() as db:
            # Rates follow the monotonic clock, which a harness does not move.
            db.execute("UPDATE steady_clock SET reading = reading + ?", [seconds])
            # Any write wakes the worker. It costs a flush to disk, so it needs a task that is due.
            due = "SELECT 1 FROM messages WHERE owner IS NULL AND due <= ?"
            db.execute(f"UPDATE clock SET moves = moves + 1 WHERE EXISTS ({due})", [time.time()])

    def close(self) -> None:
        self._file.close()

    def _next_due_in(self, table: str) -> float:
        """A task that the app does not have is for another service.

        It is put off for ever, or the worker would dead-letter it once the clock had passed
        `task_unknown_grace`.
        """
        query = f"""
            SELECT id, due, body FROM {table} WHERE {_TIMED[table]} AND {_NOT_PAUSED}
            ORDER BY due LIMIT 1
        """
        while True:
            with self._file.reading() as db:
                id, due, body = db.execute(query).fetchone() or (None, math.inf, b"")
            if due == math.inf or self._find_task(message.decode(body).task):
                return float(due)
            with self._file.writing() as db:
                db.execute(f"UPDATE {table} SET due = ? WHERE id = ?", [math.inf, id])

    def _end_grace_in(self, table: str) -> int:
        query = f"""
            SELECT id, body FROM {table}
            WHERE {_TIMED[table]} AND instr(body, CAST('"deferred":' AS BLOB))
        """
        with self._file.reading() as db:
            put_off = [(id, message.decode(body)) for id, body in db.execute(query)]
        changes = [
            (message.encode(replace(each, deferred=units.LONGEST)), id)
            for id, each in put_off
            if 0 < each.deferred < units.LONGEST and self._find_task(each.task)
        ]
        if changes:
            update = f"UPDATE {table} SET body = ?, due = 0 WHERE id = ? AND {_TIMED[table]}"
            with self._file.writing() as db:
                db.executemany(update, changes)
        return len(changes)

    def _describe(self, queue: str, sent: message.Message) -> Enqueued:
        args, kwargs = read_plain(sent.args), read_plain(sent.kwargs)
        if task := self._find_task(sent.task):
            with contextlib.suppress(InvalidArgument):  # a workflow gave it what does not fit
                args, kwargs = task.codec.decode_arguments(sent.args, sent.kwargs)
        eta = None if sent.eta is None else datetime.fromtimestamp(sent.eta, UTC)
        labels = sent.stamps or {}, sent.headers or {}
        return Enqueued(sent.id, sent.task, queue, tuple(args), kwargs, eta, *labels)


def _may_repeat(sent: message.Message) -> bool:
    """A relay gives a debounced call no copy number."""
    return bool(sent.copy or (sent.keys and sent.keys.debounce))


def _offset(db: Connection) -> float:
    """Return what turns a reading of the file's steady clock into a Unix time."""
    return time.time() - steady_clock.read(db)
