"""Freeing the keys of jobs that a revocation or a purge has missed, as they were on their way."""

from collections.abc import Sequence

from aqworker.client import following
from aqworker.client.entries import Holder
from aqworker.drivers.store import Store
from aqworker.formats import revocations
from aqworker.formats.journal import job_name
from aqworker.formats.message import Message
from aqworker.runtime.timing import together


async def hurry_revoked(delayed: Sequence[Message], store: Store) -> None:
    """Call this once the store has the jobs. A later revocation finds them by itself."""
    keys = [revocations.covering(message) for message in delayed]
    if keys and (revoked := await store.revoked_among([key for each in keys for key in each])):
        jobs = [job for job, own in zip(delayed, keys, strict=True) if revoked.intersection(own)]
        await store.waitlists.hurry(list(map(job_name, jobs)))


async def forget_ended(aside: Sequence[Message], store: Store) -> None:
    """Call this once the jobs have stepped aside. A purge passes over a job that is still held."""
    if names := await ended_among(aside, store):
        await store.waitlists.hurry(names)


async def ended_among(jobs: Sequence[Message], store: Store) -> list[str]:
    """Return the names of the jobs that have ended."""
    ended = await together([following.has_ended(store, Holder(j.id, j.token)) for j in jobs])
    return [job_name(job) for job, has_ended in zip(jobs, ended, strict=True) if has_ended]
