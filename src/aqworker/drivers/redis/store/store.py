"""The Redis store: one string per job, and a channel on which its changes are pushed."""

import asyncio
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from aqworker.config.names import slug
from aqworker.drivers.optional_writes import unless_refused
from aqworker.drivers.redis.connection import RedisConnection
from aqworker.drivers.redis.connection.leases import RedisLeases
from aqworker.drivers.redis.scripts import Word, chunks, load, load_folder, milliseconds
from aqworker.drivers.redis.store.history import RedisHistory, new_members
from aqworker.drivers.redis.store.journals import RedisJournals
from aqworker.drivers.redis.store.parked import RedisParkedJobs
from aqworker.drivers.redis.store.timetable import RedisTimetable
from aqworker.drivers.redis.store.waitlists import RedisWaitlists
from aqworker.drivers.store import Entry, JoinCount, JoinTerms, Space, Store, token_and_id
from aqworker.drivers.subscriptions import Listener, Unsubscribe
from aqworker.runtime.batching import MAX_ITEMS
from aqworker.runtime.timing import spawn

T = TypeVar("T")
_LUA = load_folder("store/lua") | {
    "write": load("store/lua/common", "store/lua/history/common", "store/lua/write")
}


class RedisStore(Store):
    history: RedisHistory

    def __init__(
        self, redis: RedisConnection, leases: RedisLeases, durable: bool, successes: int
    ) -> None:
        self._redis = redis
        self._durable = durable
        self._prefix = f"{redis.namespace}:job:"
        self._joins = f"{redis.namespace}:join:"
        self._claims = f"{redis.namespace}:claims:"
        self._revoked = f"{redis.namespace}:revoked"
        self._paused = f"{redis.namespace}:paused"
        # A job's channel is named as its key, and so has the same slot. Pub/sub ignores databases.
        self._channel_suffix = f"\0{redis.db}" if redis.db else ""
        self.journals = RedisJournals(redis, self._channel_suffix)
        self.waitlists = RedisWaitlists(redis, leases, self._channel_suffix)
        self.timetable = RedisTimetable(redis)
        self.history = RedisHistory(redis, self._prefix, successes)
        self.parked = RedisParkedJobs(redis)

    @property
    def writes_in_order(self) -> bool:
        return not self._redis.sharded

    async def connect(self) -> None:
        await self._redis.call("PING")

    async def claim(self, entry: Entry) -> int | None:
        key = self._prefix + entry.space + entry.id
        step: int | None = await self._run("claim", [key], [_value(entry), milliseconds(entry.ttl)])
        return step

    def _write(self, entries: Sequence[Entry]) -> asyncio.Future[Any]:
        writes = list(map(self._write_part, self._per_request(entries)))
        if self._redis.sharded and any(entry.listing for entry in entries):
            return spawn(self._list_after(asyncio.gather(*writes), entries))
        if listing := self.history.update(entries):
            writes.append(spawn(unless_refused(asyncio.gather(*listing))))
        return writes[0] if len(writes) == 1 else asyncio.gather(*writes)

    def _write_part(self, entries: Sequence[Entry]) -> asyncio.Future[Any]:
        prefix, sharded = self._prefix, self._redis.sharded
        keys = [prefix + entry.space + entry.id for entry in entries]
        if new := b"" if sharded else new_members(entries):
            keys.append(self.history.unfinished)
        args: list[Word] = [self._channel_suffix, b"%d" % sharded, new, *map(_value, entries)]
        return self._run("write", keys, args + _lifetimes(entries))

    async def _list_after(self, writing: asyncio.Future[Any], entries: Sequence[Entry]) -> None:
        """A reader drops a member whose record it does not find, so the record must come first."""
        await writing
        listing = (*self.history.list_new(entries), *self.history.update(entries))
        await unless_refused(asyncio.gather(*listing))

    async def expire(self, jobs: Sequence[tuple[str, str]], ttl: float) -> None:
        def expire(part: Sequence[tuple[str, str]]) -> asyncio.Future[Any]:
            keys, tokens = [self._prefix + id for _, id in part], [token for token, _ in part]
            return self._redis.run(_LUA["expire"], keys, [milliseconds(ttl), *tokens])

        await asyncio.gather(*map(expire, self._per_request(jobs)))

    async def prolong(
        self, ttl: float, entries: Sequence[tuple[Space, str]], joins: Sequence[str] = ()
    ) -> None:
        def prolong(keys: list[str], are_joins: bool) -> list[asyncio.Future[Any]]:
            args: list[Word] = [milliseconds(ttl), int(are_joins)]
            return [self._run("prolong", list(part), args) for part in self._per_request(keys)]

        await asyncio.gather(
            *prolong([self._prefix + space + id for space, id in entries], are_joins=False),
            *prolong([self._joins + key for key in joins], are_joins=True),
        )

    async def overwrite(self, jobs: Sequence[tuple[str, str, bytes]]) -> None:
        def overwrite(part: Sequence[tuple[str, str, bytes]]) -> asyncio.Future[Any]:
            args: list[Word] = [word for token, _, body in part for word in (token, body)]
            return self._run("overwrite", [self._prefix + id for _, id, _ in part], args)

        await asyncio.gather(*map(overwrite, self._per_request(jobs)))

    async def read(self, id: str, space: Space = Space.JOB) -> bytes | None:
        value: bytes | None = await self._redis.call("GET", self._prefix + space + id)
        return value and value.partition(b"\n")[2]

    async def time_left(self, id: str) -> float:
        return max(0, int(await self._redis.call("PTTL", self._prefix + id))) / 1000

    async def list_claim(self, queue: str, entry: Entry) -> None:
        await self._set_lifetimes(self._claims + slug(queue), "at least", {entry.name: entry.ttl})

    async def unlist_claim(self, queue: str, entry: Entry) -> None:
        await self._redis.call("ZREM", self._claims + slug(queue), entry.name)

    async def claims(self, queue: str) -> list[tuple[str, str]]:
        names, cursor = set[bytes](), None
        while cursor != b"0":
            page = ("ZSCAN", self._claims + slug(queue), cursor or 0, "COUNT", MAX_ITEMS)
            cursor, found = await self._redis.call(*page)
            names.update(found[::2])
        return [token_and_id(name.decode()) for name in names]

    def follow(self, id: str, listener: Listener) -> Unsubscribe:
        return self._redis.subscriptions.add(self._prefix + id + self._channel_suffix, listener)

    async def revoke(self, lifetimes: Mapping[str, float]) -> None:
        await self._set_lifetimes(self._revoked, "at least", lifetimes)

    async def let_lapse(self, keys: Sequence[str], within: float) -> None:
        await self._set_lifetimes(self._revoked, "at most", dict.fromkeys(keys, within))

    async def revocations(self, limit: int) -> dict[str, float]:
        now = await self._now_ms()
        live = ("ZREVRANGEBYSCORE", self._revoked, "+inf", f"({now}")
        found = await self._redis.call(*live, "WITHSCORES", "LIMIT", 0, limit)
        pairs = zip(found[::2], found[1::2], strict=True)
        return {key.decode(): (float(expires) - now) / 1000 for key, expires in pairs}

    async def revoked_among(self, keys: Sequence[str]) -> set[str]:
        reads = (self._redis.call("ZMSCORE", self._revoked, *part) for part in chunks(keys))
        now, *pages = await asyncio.gather(self._now_ms(), *reads)
        expiries = itertools.chain(*pages)
        return {key for key, end in zip(keys, expiries, strict=True) if float(end or 0) > now}

    async def set_paused(self, queue: str, paused: bool) -> bool:
        command = "SADD" if paused else "SREM"
        return bool(await self._redis.call(command, self._paused, queue, replicated=True))

    async def paused_queues(self) -> set[str]:
        return {queue.decode() for queue in await self._redis.call("SMEMBERS", self._paused)}

    async def join(self, key: str, member: str, result: bytes, terms: JoinTerms) -> JoinCount:
        lifetimes = map(milliseconds, (terms.open_ttl, terms.closed_ttl))
        args: list[Word] = [member, result, terms.expected, terms.max_bytes, *lifetimes]
        closed, count, size, left = await self._run("join", [self._joins + key], args)
        return JoinCount(bool(closed), count, size, left / 1000)

    async def joined(self, key: str) -> dict[str, bytes]:
        fields = await self._redis.call("HGETALL", self._joins + key)
        pairs = zip(fields[::2], fields[1::2], strict=True)
        return {name[1:].decode(): result for name, result in pairs if name.startswith(b"=")}

    async def close(self) -> None:
        await self.history.close()

    async def _set_lifetimes(self, set_key: str, rule: str, lifetimes: Mapping[str, float]) -> None:
        pairs: list[Sequence[Word]] = [(key, milliseconds(ttl)) for key, ttl in lifetimes.items()]
        for part in chunks(pairs, 2):
            await self._run("set_lifetimes", [set_key], [rule, *itertools.chain(*part)])

    def _per_request(self, jobs: Sequence[T]) -> list[Sequence[T]]:
        """On a sharded server, each job's key has a slot of its own."""
        return [[job] for job in jobs] if self._redis.sharded else chunks(jobs, 3)

    def _run(self, script: str, keys: list[str], args: list[Word]) -> asyncio.Future[Any]:
        """A failover must not forget a record whose message has been acked. Even on one server it
        could, since the ack may go to the new primary. So writes wait for replicas, as a publish
        does. Only a sender's need not, where they leave together with its publish.
        """
        if self._durable or self._redis.sharded:
            return self._redis.run(_LUA[script], keys, args, replicated=True)
        return self._redis.run_with_next(_LUA[script], keys, args)

    async def _now_ms(self) -> int:
        seconds, microseconds = await self._redis.call("TIME")
        return int(seconds) * 1000 + int(microseconds) // 1000


def _lifetimes(entries: Sequence[Entry]) -> list[Word]:
    """They are nearly always equal, and each argument of a request takes time at both ends."""
    ttls = [entry.ttl for entry in entries]
    if ttls.count(ttls[0]) == len(ttls):
        return [milliseconds(ttls[0])]
    return list(map(milliseconds, (max(ttls), *ttls)))


def _value(entry: Entry) -> bytes:
    return _head(entry.final, entry.step, entry.token) + entry.body


@functools.lru_cache(maxsize=16)  # most jobs have no token, and so share a few heads
def _head(final: bool, step: int, token: str) -> bytes:
    return b"%d %d %b\n" % (final, step, token.encode())
