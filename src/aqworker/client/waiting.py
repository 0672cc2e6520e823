"""Telling the worker when one of its tasks waits for a job, whichever app the job belongs to."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from aqworker.config import names
from aqworker.config.settings import Settings
from aqworker.context import WaitListener, running_job
from aqworker.errors import WouldDeadlock
from aqworker.formats.records import WAITING, JobState, Record
from aqworker.formats.waits import Wait, ids_held_up_by

_serials = itertools.count()
_POLL = Wait(serial=-1, is_poll=True)

stray_listeners: set[Callable[[], None]] = set()
"""This process's workers. They hear of waits that have no job in their context to say whose."""


def deployment_of(settings: Settings) -> str:
    """Return what is the same for all apps that share their queues. It gives away no password."""
    return names.digest(settings.namespace, str(settings.broker))


def on_poll(record: Record) -> None:
    """Note a look at a job that may be one of many: a wait which the worker cannot see whole."""
    if record.state not in WAITING:
        return
    if (job := running_job.get()) is None:
        for listener in tuple(stray_listeners):
            listener()
    elif job._waits is not None:
        job._waits.on_wait(_POLL)


@dataclass
class Waiting:
    """A block in which a job is followed. Outside a task it is no more than a poll.

    The wait begins at the first `on_record`, so reading a job that has ended is no wait. Leaving
    the block can take a while, since the task needs a slot again.
    """

    settings: Settings
    endless: bool
    queues: frozenset[str]
    """Empty, like `limit_key`, unless the job's handle comes from its enqueue."""
    limit_key: str | None

    def __post_init__(self) -> None:
        self._serial = next(_serials)
        self._listener: WaitListener | None = None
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
        self._listener, self._started = job._waits, started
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
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._listener is not None:
            await self._listener.after_wait(self._serial, interrupted=kind is not None)
