"""Moving the jobs that release 0.1 left parked under a Limit into the waitlists.

A page of jobs is put there before it is removed, and putting it again changes nothing, so a crash
loses no job. Pages are moved under a lock. Without it, a slow process could put a job again after
it had run.
"""

import asyncio
import secrets

from msgspec.structs import replace

from aqworker.drivers.backend import Backend
from aqworker.drivers.store import Entry, Space
from aqworker.errors import raise_first
from aqworker.flow_control.waiters import waiter_of
from aqworker.formats.message import decode_or_none

LOCK_TTL = 10.0
_LOCK_POLL = 0.05


async def move_parked_jobs(backend: Backend) -> None:
    """Return once none is left, whoever has moved them."""
    store = backend.store
    while await store.parked.exist():
        lock = Entry("parked", secrets.token_hex(8), 0, False, LOCK_TTL, b"", space=Space.LOCK)
        if await store.claim(lock) is None:
            await _move_page(backend)
            await store.write([replace(lock, final=True)])
        else:
            await asyncio.sleep(_LOCK_POLL)


async def _move_page(backend: Backend) -> None:
    page, waiters, unreadable = await backend.store.parked.first(), [], []
    for outgoing in (job.outgoing.carrying_on() for job in page):
        if message := decode_or_none(outgoing.body):
            waiters.append(waiter_of(message, outgoing))
        else:
            unreadable.append(outgoing)
    await backend.store.waitlists.put(waiters)
    if unreadable:  # a worker makes dead letters of them
        raise_first(await backend.broker.publish(unreadable))
    await backend.store.parked.remove(page)
