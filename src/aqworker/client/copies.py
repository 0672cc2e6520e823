"""Recognising a second copy of a message from the outbox.

A relay publishes a row and then deletes it. If it dies in between, another publishes the row again.
Each copy therefore gets a random number, and the first to arrive anywhere marks the job in the
store with that number. Its own redeliveries have the same number, and pass.
"""

import random
from collections.abc import Sequence

from aqworker.client.entries import UNFINISHED_TTL
from aqworker.config import units
from aqworker.drivers.store import Entry, Space, Store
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
    ttl = max(result_expires, units.DAY)
    copies = [each for each in found if may_be_surplus(each)] if store.keeps_records else []
    firsts = await together([store.claim(_mark(each, each.copy, ttl)) for each in copies])
    pairs = zip(copies, firsts, strict=True)
    return {message.copy for message, first in pairs if first not in (None, message.copy)}


async def has_other_copy(store: Store, message: Message) -> bool:
    """Whether a copy of a message that is about to be published has reached the broker."""
    return await store.read(_name(message), Space.COPY) is not None


async def note_sole_copies(store: Store, messages: Sequence[Message]) -> None:
    """Let the marks expire soon, for rows that were published once and have been deleted."""
    await store.write_in_batches([_mark(each, each.copy, _SOLE_COPY_TTL) for each in messages])


async def forestall(store: Store, job: Record) -> None:
    """Mark a job for a copy that does not exist, so that no relay publishes it."""
    await store.claim(_mark(job, new_copy_number(), UNFINISHED_TTL))


def _mark(job: Message | Record, number: int, ttl: float) -> Entry:
    token = f"{number:x}"  # so that no write replaces another copy's mark
    return Entry(_name(job), token, number, False, ttl, b"", space=Space.COPY)


def _name(job: Message | Record) -> str:
    return f"{job.token}:{job.id}"
