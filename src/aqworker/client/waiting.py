"""Telling the worker when one of its tasks waits for a job, whichever app the job belongs to."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Self

from aqworker.config import names
from aqworker.config.settings import Settings
from aqworker.context import CurrentJob, RunHost, running_job
from aqworker.errors import WouldDeadlock
from aqworker.flow_control.waiters import full_sequence
from aqworker.formats.records import IDLE_STATES, JobState, Record
from aqworker.formats.waits import Wait, ids_held_up_by

_serials = itertools.count()
_POLL = Wait(serial=-1, is_poll=True)

stray_listeners: set[Callable[[], None]] = set()
"""This process's workers. They hear of waits that have no job in their context to say whose."""


def deployment_of(settings: Settings) -> str:
    """Return what is the same for all apps that share their queues. It gives away no password."""
    return names.digest(settings.namespace, str(settings.broker))


def job_ahead_in(sequence: str, settings: Settings) -> CurrentJob | None:
    """Return the running job if it is first in this `full_sequence`, so that no other can start."""
    if not sequence or (job := running_job.get()) is None:
        return None
    if sequence != full_sequence(job._message, job.queue):
        return None
    return job if deployment_of(job._task._settings()) == deployment_of(settings) else None


def stuck_behind(job: CurrentJob, what: str) -> WouldDeadlock:
    """Return the error for a job that would wait for work in its own sequence."""
    option = "debounce" if (keys := job._message.keys) and keys.debounce else "ordered_by"
    return WouldDeadlock(
        f"{job} cannot wait for {what}: that needs a call with this job's own {option} key in the "
        f"queue {job.queue!r}, which starts only after this job has ended. "
        "Give the call another key or queue, or enqueue it and do not wait"
    )


def on_poll(record: Record) -> None:
    """Note a look at a job that may be one of many: a wait which the worker cannot see whole."""
    if record.state not in IDLE_STATES:
        return
    if (job := running_job.get()) is None:
        for listener in tuple(stray_listeners):
            listener()
    elif job._host is not None:
        job._host.on_wait(_POLL)


@dataclass
class Waiting:
    """A block in which a job is followed. Outside a task it is no more than a poll.

    The wait begins at the first `on_record`, so reading a job that has ended is no wait. Leaving
    the block can take a while, since the task needs a slot again.
    """

    settings: Settings
    endless: bool
    queues: frozenset[str]
    """Empty, like the fields below, unless the job's handle comes from its enqueue."""
    limit_key: str | None
    sequence: str
    behind: str | None
    """As in `Draft`."""

    def __post_init__(self) -> None:
        self._serial = next(_serials)
        self._listener: RunHost | None = None
        self._started: bool | None = None

    @property
    def has_begun(self) -> bool:
        return self._listener is not None

    def on_record(self, record: Record) -> None:
        """Note that the wait goes on. Raises WouldDeadlock if it could never end."""
        if (job := running_job.get()) is None:
            return on_poll(record)
        if (started := record.state is JobState.STARTED) == self._started:
            return None
        own = job._message
        if self.endless and record.id in ids_held_up_by(own) and record.token == own.token:
            what = "its own result" if record.id == job.id else "the workflow that it is part of"
            raise WouldDeadlock(f"{job} waits for {what}, which cannot come before it has ended")
        is_held_up = self.behind == job.id or job_ahead_in(self.sequence, self.settings)
        if self.endless and is_held_up and record.id != job.id:
            raise stuck_behind(job, f"job {record.id!r}")
        self._listener, self._started = job._host, started
        if self._listener is not None:
            self._listener.on_wait(self._describe(record, started))
        return None

    def _describe(self, record: Record, started: bool) -> Wait:
        return Wait(
            self._serial,
            deployment_of(self.settings),
            record.id,
            record.task,
            started,
            self.endless,
            frozenset([record.queue]) if record.queue else self.queues,
            self.limit_key,
            knows_limit_key=bool(self.queues),
            sequence=self.sequence,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._listener is not None:
            await self._listener.after_wait(self._serial, interrupted=kind is not None)


@contextlib.asynccontextmanager
async def waiting_elsewhere() -> AsyncIterator[None]:
    """A block in which a task waits for work outside aqworker, which may itself need a slot."""
    if (job := running_job.get()) is None or (host := job._host) is None:
        yield
        return
    serial, interrupted = next(_serials), True
    try:
        host.on_wait(Wait(serial))
        yield
        interrupted = False
    finally:
        await host.after_wait(serial, interrupted)
