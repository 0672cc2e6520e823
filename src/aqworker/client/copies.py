"""Recognising a second copy of a message from the outbox.

A relay publishes a row and then deletes it. If it dies in between, another publishes the row again.
Each copy therefore gets a random number, and the first to arrive anywhere claims the job for that
number. Its own redeliveries have the same number, and pass.
"""

import random
from collections.abc import Sequence

from aqworker.config import units
from aqworker.drivers.store import Entry, Space, Store
from aqworker.formats.message import Message
from aqworker.runtime.timing import together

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
    firsts = await together([store.claim(_mark(message, ttl)) for message in copies])
    pairs = zip(copies, firsts, strict=True)
    return {message.copy for message, first in pairs if first not in (None, message.copy)}


def _mark(message: Message, ttl: float) -> Entry:
    name = f"{message.token}:{message.id}"
    return Entry(name, "", message.copy, False, ttl, b"", space=Space.COPY)
