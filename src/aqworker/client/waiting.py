"""Telling the worker when one of its tasks waits for a job, whichever app the job belongs to."""

import itertools
from typing import Self

from aqworker.context import WaitListener, running_job
from aqworker.errors import WouldDeadlock
from aqworker.formats.records import JobState, Record
from aqworker.formats.waits import Wait, ids_held_up_by

_serials = itertools.count()


class Waiting:
    """A block in which a job is followed. Outside a task it does nothing.

    The wait begins at the first `on_record`, so reading a job that has ended is no wait. Leaving
    the block can take a while, since the task needs a slot again.
    """

    def __init__(self, endless: bool, queue: str | None, limit_key: str | None) -> None:
        self._terms = endless, queue, limit_key
        self._serial = next(_serials)
        self._listener: WaitListener | None = None
        self._started: bool | None = None

    def on_record(self, record: Record) -> None:
        """Note that the wait goes on. Raises WouldDeadlock if it could never end."""
        started = record.state is JobState.STARTED
        if started == self._started or (job := running_job.get()) is None:
            return
        wait = Wait(self._serial, record.id, record.task, started, *self._terms)
        if wait.endless and record.id in ids_held_up_by(job._message):
            what = "its own result" if record.id == job.id else "the workflow that it is part of"
            raise WouldDeadlock(f"{job} waits for {what}, which cannot come before it has ended")
        self._listener, self._started = job._waits, started
        if self._listener is not None:
            self._listener.on_wait(wait)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._listener is not None:
            await self._listener.after_wait(self._serial, interrupted=kind is not None)
