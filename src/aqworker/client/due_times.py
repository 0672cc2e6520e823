"""How long a revocation must last to outlast the delayed steps that it covers.

A workflow's steps have no list, and most have no record until they are sent. So a step with a long
delay notes when it is due, under each key that could revoke it together with others.

The step's sender writes the note, and then looks for the revocations. Whoever revokes stores the
revocation, and then reads the note. So one of the two makes the revocation last.
"""

import math
import time
from collections.abc import Iterable

from aqworker.client.entries import UNFINISHED_TTL
from aqworker.drivers.store import Entry, Space, Store
from aqworker.formats import revocations
from aqworker.formats.message import Message
from aqworker.runtime.timing import together

LONG_DELAY = UNFINISHED_TTL / 3
"""A shorter delay needs no note, since every revocation of a workflow allows for it."""


async def note(store: Store, step: Message, delay: float) -> None:
    """Note that a step, or another of its workflow, is due in that many seconds."""
    if delay <= LONG_DELAY or not (keys := revocations.of_all_around(step)):
        return
    due, ttl = math.ceil(time.time() + delay), delay + UNFINISHED_TTL
    # The store ignores a lower step, so the latest time stays.
    await store.write(
        [Entry(key, "", due, False, ttl, b"%d" % due, space=Space.DUE) for key in keys]
    )
    if revoked := await store.revoked_among(keys):
        await store.revoke(dict.fromkeys(revoked, ttl))


async def lifetime(store: Store, key: str) -> float:
    """Return the seconds for which a step that this key revokes may still be waiting."""
    due = int(await store.read(key, Space.DUE) or 0)
    return max(due - time.time(), LONG_DELAY) + UNFINISHED_TTL


async def keep_revoked(store: Store, keys: Iterable[str], at_least: float = 0) -> None:
    """Revoke these workflows, or this work, for as long as any of their steps may wait."""
    usual = max(at_least, LONG_DELAY + UNFINISHED_TTL)
    if not (listed := list(keys)):
        return
    await store.revoke(dict.fromkeys(listed, usual))
    needed = await together([lifetime(store, key) for key in listed])
    if longer := {key: each for key, each in zip(listed, needed, strict=True) if each > usual}:
        await store.revoke(longer)
