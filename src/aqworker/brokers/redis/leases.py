"""A worker's leases in Redis: on the lanes that it consumes, and on its place in a roster."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import NamedTuple

from aqworker.brokers.leases import LeaseTerms, LeaseThread, Renew
from aqworker.brokers.redis import layout
from aqworker.connections.redis import RedisConnection, Script, Word, milliseconds
from aqworker.errors import AqworkerError


class _Renewal(NamedTuple):
    """A call that renews a lease, and returns 1 if the lease had been taken away."""

    script: Script
    keys: tuple[str, ...]
    args: tuple[Word, ...]


class RedisLeases:
    """Renews all of a broker's leases in one round trip."""

    def __init__(self, connection: RedisConnection, duration: float) -> None:
        self._redis = connection
        self.terms = LeaseTerms(duration)
        self.thread = LeaseThread(self.terms, self._renewer)
        self._held: frozenset[_Renewal] = frozenset()

    async def acquire(self, keys: layout.LaneKeys, owner: str) -> None:
        await self._keep(self._on_lane(keys, owner))

    async def surrender(self, keys: layout.LaneKeys, owner: str) -> None:
        self._held -= {self._on_lane(keys, owner)}
        await self._redis.run(layout.LEAVE, [keys.stream, keys.leases], [owner])

    async def attend(self, roster: str, member: str) -> None:
        duration = milliseconds(self.terms.duration)
        await self._keep(_Renewal(layout.ATTEND, (roster,), (member, duration)))

    async def close(self) -> None:
        await self.thread.stop()
        for script, (roster, *_), (member, *_) in self._held:
            if script is layout.ATTEND:
                with contextlib.suppress(AqworkerError):  # it will lapse instead
                    await self._redis.call("ZREM", roster, member)

    def _on_lane(self, keys: layout.LaneKeys, owner: str) -> _Renewal:
        times = map(milliseconds, (self.terms.duration, self.terms.steady))
        return _Renewal(layout.RENEW, (keys.stream, keys.leases), (owner, *times))

    async def _keep(self, renewal: _Renewal) -> None:
        await self._redis.run(*renewal)
        self._held |= {renewal}  # replaced, not changed: the thread may be reading it
        self.thread.start()

    @contextlib.asynccontextmanager
    async def _renewer(self) -> AsyncIterator[Renew]:
        redis = self._redis.twin(timeout=2 * self.terms.interval)
        try:
            yield functools.partial(self._renew, redis)
        finally:
            await redis.close()

    async def _renew(self, redis: RedisConnection) -> bool:
        held = list(self._held)
        missing = await asyncio.gather(*(redis.run(*each) for each in held), return_exceptions=True)
        return any(
            gone == 1 and lease in self._held for lease, gone in zip(held, missing, strict=True)
        )
