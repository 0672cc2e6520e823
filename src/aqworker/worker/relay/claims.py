"""Claiming the chosen id and the unique key of a job in the outbox.

Unlike a sender's claim, this one needs no confirmation: the job stays in the outbox until it has
been published. Every step is safe to repeat, because a relay may die after any of them.
"""

from collections import defaultdict
from collections.abc import Mapping
from enum import Enum, auto

from msgspec.structs import replace

from aqworker.client import copies, entries, following
from aqworker.client.entries import Holder
from aqworker.client.prepare import PreparedJob
from aqworker.client.sequences import sequence_in_outbox
from aqworker.client.staged_jobs import take_over_ids
from aqworker.drivers.store import Entry, Store
from aqworker.errors import ResultUnavailable
from aqworker.formats.message import Message
from aqworker.formats.records import Failure, JobState, record_of
from aqworker.runtime.timing import together


class Next(Enum):
    PUBLISH = auto()
    WAIT = auto()
    """An unfinished job has its id, a sender is claiming its key, or it is behind such a job."""
    DROP = auto()
    """The job has been relayed already, has ended, or has given way to the one that has its key."""


def is_debounced(message: Message) -> bool:
    return message.keys is not None and message.keys.debounce is not None


def alias(message: Message, holder: Holder, ttl: float) -> Entry:
    """The sender has a handle for a job that does not run, so its record leads to the other one.

    It is not listed, since it is no job of its own.
    """
    why = "was merged with it" if is_debounced(message) else "had its unique key"
    failure = Failure("Duplicate", f"job {holder.id!r} {why}")
    record = replace(record_of(message, JobState.REVOKED, failure=failure), same_as=holder)
    return entries.of_record(record, ttl, history=False)


async def decide(
    jobs: Mapping[int, PreparedJob], store: Store, result_expires: float
) -> dict[int, Next]:
    """Say what is next for a page's jobs, by receipt. Any that is left out is to be published.

    The jobs of a sequence claim in order, or one could wait for an id that a later one has.
    """
    sequences: dict[str, list[int]] = defaultdict(list)
    at_once = []
    for receipt, job in jobs.items():
        if sequence := sequence_in_outbox(job):
            sequences[sequence].append(receipt)
        if (job.pending or is_debounced(job.message)) and not (sequence and job.claims):
            at_once.append(receipt)
    claims = [_next_for(jobs[receipt], store, result_expires) for receipt in at_once]
    decided = dict(zip(at_once, await together(claims), strict=True))

    async def in_order(receipts: list[int]) -> None:
        for at, receipt in enumerate(receipts):
            if jobs[receipt].claims:
                decided[receipt] = await _next_for(jobs[receipt], store, result_expires)
            if decided.get(receipt) is Next.WAIT:
                decided.update(dict.fromkeys(receipts[at:], Next.WAIT))
                return

    await together(list(map(in_order, sequences.values())))
    return decided


async def _next_for(job: PreparedJob, store: Store, result_expires: float) -> Next:
    try:
        return await _claim(job, store, result_expires)
    except ResultUnavailable:  # a newer release wrote the record under its id, and may relay it
        return Next.WAIT


async def _claim(job: PreparedJob, store: Store, result_expires: float) -> Next:
    message, key, pending = job.message, job.unique_key, job.pending
    own = Holder(message.id, message.token)
    # Otherwise a job whose record has expired, or been replaced, would be PENDING for ever.
    if message.copy and await copies.has_other_copy(store, message):
        return Next.DROP
    if pending is None or not (job.claims or is_debounced(message)):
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
    assert job.pending is not None
    if job.message.id == holder.id:  # then the handle finds the other one by itself
        return
    lasting = max(result_expires, await store.time_left(holder.id))
    await take_over_ids(store, [job.pending])
    await store.write([alias(job.message, holder, lasting)])
