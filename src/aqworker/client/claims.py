"""Claiming a chosen id or a unique key.

A claim expires within seconds unless it is confirmed, and it is confirmed only after the publish.
A confirmed claim therefore means that the broker has the job. A sender that retries after a failed
enqueue is never told that its lost task is queued.

A job in the outbox has its id and key too, although the store hears of them only from the relay.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator

from msgspec.structs import replace

from aqworker.client import entries, following
from aqworker.client.entries import Holder
from aqworker.drivers.backend import Backend
from aqworker.drivers.outbox import Name
from aqworker.drivers.store import Entry, Space
from aqworker.errors import AqworkerError, BrokerUnavailable, JobExists
from aqworker.formats.records import CLAIMED_STEP, decode_record
from aqworker.runtime.best_effort import BestEffort

POLL = 0.02


class Claims:
    def __init__(self, backend: Backend, lifetime: float) -> None:
        self._store, self._outbox = backend.store, backend.outbox
        self._lifetime = lifetime
        self._best_effort = BestEffort()

    async def with_id(self, pending: Entry, send: Callable[[], Awaitable[None]]) -> None:
        if await self._in_outbox(pending) or not await self.holding(pending, send):
            raise id_taken(pending.id)

    async def with_key(self, key: Entry, send: Callable[[], Awaitable[None]]) -> Holder | None:
        """If another job has the key, send nothing, and return that job."""
        holder = await self.holder_of_key(key) if self._outbox else None
        while holder is None and not await self.holding(key, send):
            holder = await self._stored_holder(key)  # None if that job has just ended
        return holder

    async def holder_of_key(self, key: Entry) -> Holder | None:
        """Return the job that surely has a key. Claim nothing."""
        # The outbox is read first, since a job leaves it only once the store has its key.
        staged = await self._in_outbox(key)
        return await self._stored_holder(key) or staged

    async def is_id_taken(self, pending: Entry) -> bool:
        """Whether an unfinished job surely has an id. Claim nothing."""
        if await self._in_outbox(pending):
            return True
        is_confirmed = await self._store.time_left(pending.id) > self._lifetime
        record = await following.read(self._store, pending.id) if is_confirmed else None
        return record is not None and not record.state.final

    async def listed(self, queue: str, pending: Entry, send: Callable[[], Awaitable[None]]) -> None:
        """Let a purge find the job even if its message vanishes."""
        with before_publishing():
            await self._store.list_claim(queue, pending)
        await send()

    async def holding(self, entry: Entry, send: Callable[[], Awaitable[None]]) -> bool:
        """Send under a claim. Return False if something that has not ended has it."""
        claim = replace(entry, step=CLAIMED_STEP, ttl=self._lifetime)
        if entry.space is Space.UNIQUE:  # a key leads to no job until it is confirmed
            claim = replace(claim, body=b"")
        with before_publishing():
            while (step := await self._store.claim(claim)) == CLAIMED_STEP:  # noqa: ASYNC110
                await asyncio.sleep(POLL)  # until the rival's claim is confirmed or lapses
        if step is not None:
            return False
        try:
            await send()
        except AqworkerError:
            await self.withdraw([claim])
            raise
        with contextlib.suppress(AqworkerError):  # the broker has the task, which is what counts
            await self._store.write([entry])
        return True

    async def withdraw(self, pending: list[Entry]) -> None:
        """Make jobs UNKNOWN again. If a task arrived after all, its worker writes it anew."""
        with contextlib.suppress(TimeoutError, AqworkerError):
            async with asyncio.timeout(1):
                await self._store.write(list(map(entries.expiring, pending)))
                large = [entry.arguments.name for entry in pending if entry.arguments]
                await self._store.expire_beside(Space.ARGUMENTS, large, 0)

    async def _stored_holder(self, key: Entry) -> Holder | None:
        with before_publishing():
            return entries.holder_in(await self._store.read(key.id, key.space))

    async def _in_outbox(self, entry: Entry) -> Holder | None:
        """While a server is down or slow, find nothing. The relay then sees the conflict."""
        if (outbox := self._outbox) is None:
            return None

        async def look() -> Holder | None:
            for record in map(decode_record, await outbox.find(Name(entry.space, entry.id))):
                job = Holder(record.id, record.token)
                outlasts = entry.space is Space.UNIQUE and record.unique_for
                if outlasts or not await following.has_ended(self._store, job):
                    return job
            return None

        return await self._best_effort.ask(look)


def id_taken(id: str) -> JobExists:
    return JobExists(f"the job {id!r} has not ended, so its id cannot be used again yet")


@contextlib.contextmanager
def before_publishing() -> Iterator[None]:
    """A store request with an unknown outcome does not make the enqueue's outcome unknown."""
    try:
        yield
    except BrokerUnavailable as error:
        raise BrokerUnavailable(str(error)) from None
