"""The Redis store: one string per job, and a channel on which its changes are pushed."""

from collections.abc import Sequence

from aqworker.connections.redis import RedisConnection, Script, Word, milliseconds
from aqworker.connections.subscriptions import Listener, Unsubscribe
from aqworker.stores.base import Entry, Store

_CLAIM = Script(__package__, "head.lua", "claim.lua")
_WRITE = Script(__package__, "head.lua", "write.lua")


class RedisStore(Store):
    def __init__(self, connection: RedisConnection, namespace: str) -> None:
        self._redis = connection
        self._prefix = f"{namespace}:job:"
        self._channel_prefix = f"{connection.db}:"  # pub/sub knows no database numbers

    async def connect(self) -> None:
        await self._redis.call("PING")

    async def claim(self, entry: Entry) -> int | None:
        step: int | None = await self._redis.run(
            _CLAIM, [self._prefix + entry.id], [_value(entry), milliseconds(entry.ttl)]
        )
        return step

    async def write(self, entries: Sequence[Entry]) -> None:
        args: list[Word] = [self._channel_prefix]
        for entry in entries:
            args += (_value(entry), milliseconds(entry.ttl))
        await self._redis.run(_WRITE, [self._prefix + entry.id for entry in entries], args)

    async def read(self, id: str) -> bytes | None:
        value: bytes | None = await self._redis.call("GET", self._prefix + id)
        return value and value.partition(b"\n")[2]

    def follow(self, id: str, listener: Listener) -> Unsubscribe:
        return self._redis.subscriptions.add(self._channel_prefix + self._prefix + id, listener)


def _value(entry: Entry) -> bytes:
    return b"%d %d %b\n%b" % (entry.final, entry.step, entry.token.encode(), entry.body)
