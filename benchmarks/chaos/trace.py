"""What the tasks themselves say has happened. It owes nothing to the product's own records.

Every process appends lines to the file in $CHAOS_TRACE. A line is one write, so it is whole even
if its process is killed.
"""

import asyncio
import contextlib
import enum
import functools
import os
import secrets
import time

import msgspec

from aqworker import current_job


class Ending(enum.StrEnum):
    RETURNED = "returned"
    RAISED = "raised"
    CANCELLED = "cancelled"
    SUSPENDED = "suspended"


class Run(msgspec.Struct, tag=True, array_like=True, gc=False):
    """One call of a task's function, or one item's part in a call of a batch task's."""

    id: str
    job: str
    task: str
    worker: str
    pid: int
    began: float
    attempt: int = 1
    root: str = ""
    """The first job of its workflow, or the durable job that sent it."""
    on_loop: bool = False
    key: str = ""
    """What it was sent under: its `ordered_by` or `limit_key`, or its name in a parent's `run`."""
    place: int = 0
    """Its place among the jobs with its `ordered_by`."""
    order: int = 0
    """The order in whose transaction it was enqueued."""
    batch: str = ""
    last_seen: float = 0
    """When it ended. If its process was killed, its last sign of life."""
    ending: Ending | None = None


class Sign(msgspec.Struct, tag=True, array_like=True, gc=False):
    """A sign of life from a run, which is its last if it has an ending."""

    run: str
    at: float
    ending: Ending | None = None


class Act(enum.StrEnum):
    RAN_STEP = "ran step"
    GOT_STEP = "got step"
    """`step` has returned, so the result is stored."""
    WOKE = "woke"
    """`sleep` has returned. The value is the earliest time at which it may."""


class Note(msgspec.Struct, tag=True, array_like=True, gc=False):
    """Something that a run of a durable task did."""

    run: str
    at: float
    act: Act
    name: str
    value: float


@functools.cache
def _file():
    return os.open(os.environ["CHAOS_TRACE"], os.O_WRONLY | os.O_APPEND)


def _write(line):
    os.write(_file(), msgspec.json.encode(line) + b"\n")


def _is_on_loop():
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


class Pen:
    """Writes one run's lines."""

    def __init__(self, id):
        self._id = id

    def sign(self, ending=None):
        _write(Sign(self._id, time.time(), ending))

    def note(self, act, name, value):
        _write(Note(self._id, time.time(), act, name, value))


@contextlib.contextmanager
def traced(job=None, **labels):
    """Record a run of the current job, or of this item of the current batch."""
    job, id = job or current_job(), secrets.token_hex(8)
    task, worker = job.task.rpartition(".")[2], os.environ["CHAOS_WORKER"]
    labels |= {"attempt": job.attempt, "root": job.root_id, "on_loop": _is_on_loop()}
    _write(Run(id, job.id, task, worker, os.getpid(), time.time(), **labels))
    pen = Pen(id)
    try:
        yield pen
    except asyncio.CancelledError:
        pen.sign(Ending.SUSPENDED if job.is_suspending else Ending.CANCELLED)
        raise
    except Exception:
        pen.sign(Ending.RAISED)
        raise
    pen.sign(Ending.RETURNED)


_LINES = msgspec.json.Decoder(Run | Sign | Note)


class Trace:
    """Reads the file as it grows."""

    def __init__(self, path):
        self.path = path
        self.runs, self.notes = {}, []
        self._of_job, self._of_worker, self._unended = {}, {}, {}
        self._read = 0
        path.touch()

    def catch_up(self):
        with self.path.open("rb") as file:
            file.seek(self._read)
            data = file.read()
        whole = data.rfind(b"\n") + 1
        self._read += whole
        for line in _LINES.decode_lines(data[:whole]):
            match line:
                case Run():
                    line.last_seen = line.began
                    self.runs[line.id] = self._unended[line.id] = line
                    self._of_job[line.job] = self._of_worker[line.worker] = line
                case Sign():
                    run = self.runs[line.run]
                    run.last_seen, run.ending = line.at, line.ending
                    if line.ending:
                        del self._unended[run.id]
                case Note():
                    self.notes.append(line)

    def latest_of_job(self, id):
        self.catch_up()
        return self._of_job.get(id)

    def latest_of_worker(self, name):
        self.catch_up()
        return self._of_worker.get(name)

    def running(self):
        """Return the runs that have not ended, with those whose process was killed."""
        self.catch_up()
        return [*self._unended.values()]
