"""Running a schedule out of turn."""

import contextlib
import time
from typing import Any, NamedTuple

from aqworker.app import App
from aqworker.errors import AqworkerError
from aqworker.group_jobs import GroupJob
from aqworker.jobs import Job

_ROUNDING = 0.01


class Sent(NamedTuple):
    report: str
    job: str | None
    """The job's id. For a group it is that of the first member, and None if there is no member."""


async def run_now(app: App, name: str) -> Sent:
    began = time.time()
    job: Job[Any] | GroupJob[Any] = await app.schedules.run_now(name)
    while isinstance(job, GroupJob):
        if not job.members:
            return Sent(f"{name} is an empty group, so there was nothing to send.", None)
        job = job.members[0]
    with contextlib.suppress(AqworkerError):  # it has been sent, whatever the store says now
        if (sent := (await job.status()).enqueued_at) and sent.timestamp() < began - _ROUNDING:
            return Sent(f"{name} was not sent again: an earlier job holds its unique key.", job.id)
    return Sent(f"Sent {name}.", job.id)
