"""A worker's leases on the lanes that it consumes from Redis."""

import secrets

from redis.exceptions import NoScriptError

from aqworker.brokers.leases import LeaseTerms, LeaseThread
from aqworker.brokers.redis import layout
from aqworker.connections.redis import RedisConnection, Word, milliseconds


class RedisLeases:
    """Renews the leases of all of a broker's consumers, in one round trip."""

    def __init__(self, connection: RedisConnection, duration: float) -> None:
        self._redis = connection
        self.terms = LeaseTerms(duration)
        self._client = connection.new_blocking_client(timeout=2 * self.terms.interval)
        self.thread = LeaseThread(self.terms, self._renew, self._client.close)
        self._held: frozenset[tuple[layout.LaneKeys, str]] = frozenset()

    @staticmethod
    def new_owner() -> str:
        """Names and pids recur, so a lease belongs to a random id."""
        return secrets.token_hex(8)

    async def acquire(self, keys: layout.LaneKeys, owner: str) -> None:
        await self._redis.run(layout.RENEW, [keys.stream, keys.leases], self._args(owner))
        self._held |= {(keys, owner)}  # replaced, not changed: the thread may be reading it
        self.thread.start()

    async def surrender(self, keys: layout.LaneKeys, owner: str) -> None:
        self._held -= {(keys, owner)}
        await self._redis.run(layout.LEAVE, [keys.stream, keys.leases], [owner])

    async def close(self) -> None:
        await self.thread.stop()

    def _args(self, owner: str) -> list[Word]:
        return [owner, *map(milliseconds, (self.terms.duration, self.terms.steady))]

    def _renew(self) -> bool:
        held = list(self._held)
        pipeline = self._client.pipeline(transaction=False)
        for keys, owner in held:
            pipeline.evalsha(layout.RENEW.sha, 2, keys.stream, keys.leases, *self._args(owner))
        try:
            missing = pipeline.execute()
        except NoScriptError:
            self._client.script_load(layout.RENEW.source)
            return self._renew()
        return any(gone and lease in self._held for lease, gone in zip(held, missing, strict=True))
