"""Claiming the chosen id and the unique key of a job in the outbox.

Unlike a sender's claim, this one needs no confirmation: the job stays in the outbox until it has
been published. Every step is safe to repeat, because a relay may die after any of them.
"""

from enum import Enum, auto

from msgspec.structs import replace

from aqworker.client import copies, entries, following
from aqworker.client.entries import Holder
from aqworker.client.prepare import PreparedJob
from aqworker.client.staged_jobs import take_over_ids
from aqworker.drivers.store import Store
from aqworker.errors import ResultUnavailable
from aqworker.formats.records import Failure, JobState, record_of


class Next(Enum):
    PUBLISH = auto()
    WAIT = auto()
    """An unfinished job has its id, or another sender is claiming its key just now."""
    DROP = auto()
    """The job has been relayed already, has ended, or has given way to the one that has its key."""


async def claim(job: PreparedJob, store: Store, result_expires: float) -> Next:
    try:
        return await _claim(job, store, result_expires)
    except ResultUnavailable:  # a newer release wrote the record under its id, and may relay it
        return Next.WAIT


async def _claim(job: PreparedJob, store: Store, result_expires: float) -> Next:
    message, key, pending = job.message, job.unique_key, job.pending
    assert pending is not None
    own = Holder(message.id, message.token)
    # Otherwise a job whose record has expired, or been replaced, would be PENDING for ever.
    if await copies.has_other_copy(store, message):
        return Next.DROP
    if not job.claims:
        return Next.PUBLISH
    if await following.has_ended(store, own):
        return Next.DROP
    if key is not None and await store.claim(key.entry) is not None:
        if (holder := entries.holder_in(await store.read(key.entry.id, key.entry.space))) is None:
            return Next.WAIT
        if holder != own:
            await _give_way(job, holder, store, result_expires)
            return Next.DROP
    if message.token and await store.claim(pending) is not None:
        record = await following.read(store, message.id)
        if record is None or record.token != message.token:
            return Next.WAIT
    if message.queue is not None:
        await store.list_claim(message.queue, pending)
    return Next.PUBLISH


async def _give_way(job: PreparedJob, holder: Holder, store: Store, result_expires: float) -> None:
    """The sender has a handle for this job, so its record leads to the other one."""
    assert job.pending is not None
    if job.message.id == holder.id:  # then the handle finds the other one by itself
        return
    failure = Failure("Duplicate", f"job {holder.id!r} had its unique key")
    record = replace(record_of(job.message, JobState.REVOKED, failure=failure), same_as=holder)
    lasting = max(result_expires, await store.time_left(holder.id))
    await take_over_ids(store, [job.pending])
    await store.write([entries.of_record(record, lasting)])
