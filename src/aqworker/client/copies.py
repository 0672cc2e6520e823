"""Recognising a second copy of a message whose sender cannot publish it exactly once.

A relay publishes a row and then deletes it. If it dies in between, another publishes the row again.
So it is with the work of a durable job's `run`, with a group that follows a step, and with a step
that is keyed or follows a keyed one.
Each copy therefore gets a random number, and the first to arrive anywhere marks the job in the
store with that number. Its own redeliveries have the same number, and pass.
"""

import random
from collections.abc import Awaitable, Sequence

from msgspec.structs import replace

from aqworker.client.entries import UNFINISHED_TTL
from aqworker.client.journal_endings import UNFINISHED_JOURNAL_TTL
from aqworker.client.plans import Draft
from aqworker.config import units
from aqworker.drivers.store import Entry, Space, Store
from aqworker.formats import lineage
from aqworker.formats.journal import job_name
from aqworker.formats.message import Message
from aqworker.formats.records import Record
from aqworker.runtime.timing import together

_SOLE_COPY_TTL = 900.0
"""A deleted row can still come back for a while, in a failover of the outbox's database."""

_numbers = random.SystemRandom()


def new_copy_number() -> int:
    return _numbers.randrange(1, 2**40)


def may_be_surplus(message: Message) -> bool:
    """A message that a worker has put back was the first copy."""
    return bool(message.copy) and not message.turn


async def surplus_among(store: Store, found: Sequence[Message], result_expires: float) -> set[int]:
    """Return the numbers of the copies that have not come first. Without a store, none is known."""

    def claim(copy: Message) -> Awaitable[int | None]:
        """A replay or a `run` can be repeated weeks after it was cut short."""
        least = UNFINISHED_TTL if lineage.generation(copy.id) else units.DAY
        if copy.flows and copy.flows[-1].caller and copy.due is None:  # which its caller has sent
            least = UNFINISHED_JOURNAL_TTL  # until `end_sending`
        return store.claim(_mark(copy, copy.copy, max(result_expires, least)))

    copies = [each for each in found if may_be_surplus(each)] if store.keeps_records else []
    firsts = await together(list(map(claim, copies)))
    pairs = zip(copies, firsts, strict=True)
    return {message.copy for message, first in pairs if first not in (None, message.copy)}


async def has_other_copy(store: Store, message: Message) -> bool:
    """Whether a copy of a message that is about to be published has reached the broker."""
    return await store.read(job_name(message), Space.COPY) is not None


async def note_sole_copies(store: Store, messages: Sequence[Message]) -> None:
    """Let the marks expire soon, for rows that were published once and have been deleted."""
    await store.write_in_batches([_mark(each, each.copy, _SOLE_COPY_TTL) for each in messages])


async def begin_sending(store: Store, work: str) -> bool:
    """Return whether this is the first attempt to send the work of a `run`."""
    return await store.claim(_sending(work, UNFINISHED_JOURNAL_TTL)) is None


async def end_sending(
    store: Store, work: str, sent: Sequence[Draft], result_expires: float
) -> None:
    """Let the marks expire as usual, for work that will not be sent again."""
    ttl = max(result_expires, units.DAY)
    marks = [_mark(each.message, each.message.copy, ttl + each.delay) for each in sent]
    await store.write_in_batches([*marks, _sending(work, ttl)])


async def claim_burial(store: Store, job: Message, number: int, result_expires: float) -> bool:
    """Return whether the message with this number is the job's first to become a dead letter."""
    mark = _mark(job, number, max(result_expires, units.DAY))
    return await store.claim(replace(mark, id=f"letter:{mark.id}")) in (None, number)


async def forestall(store: Store, job: Record) -> None:
    """Mark a job for a copy that does not exist, so that no relay publishes it."""
    await store.claim(_mark(job, new_copy_number(), UNFINISHED_TTL))


def _mark(job: Message | Record, number: int, ttl: float) -> Entry:
    token = f"{number:x}"  # so that no write replaces another copy's mark
    return Entry(job_name(job), token, number, False, ttl, b"", space=Space.COPY)


def _sending(work: str, ttl: float) -> Entry:
    return Entry(f"run:{work}", "", 1, False, ttl, b"", space=Space.COPY)
