"""Publishing to Redis, and looking after its queues."""

import asyncio
import itertools
import math
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, cast

from aqworker.config import units
from aqworker.config.settings import Settings
from aqworker.drivers.broker import (
    LETTER_HEAD,
    PAGE,
    Broker,
    Buried,
    Consumer,
    DeadPage,
    Depth,
    Lane,
    Member,
    Outgoing,
    Roster,
)
from aqworker.drivers.redis.broker import layout
from aqworker.drivers.redis.broker.consumer import RedisConsumer
from aqworker.drivers.redis.broker.layout import LUA
from aqworker.drivers.redis.broker.sources import LaneSources
from aqworker.drivers.redis.connection import RedisConnection
from aqworker.drivers.redis.connection.leases import RedisLeases
from aqworker.drivers.redis.connection.renewal import LeaseSpec
from aqworker.drivers.redis.scripts import milliseconds
from aqworker.drivers.scans import Read
from aqworker.errors import AqworkerError
from aqworker.runtime.batching import MAX_ITEMS


class RedisBroker(Broker):
    max_delay = units.LONGEST
    pipelines = True

    def __init__(self, redis: RedisConnection, leases: RedisLeases, settings: Settings) -> None:
        super().__init__(settings, redis.subscriptions)
        self._redis = redis
        self._layout = layout.Layout(redis)
        self._leases = leases
        self.lease_health = leases.lease_health

    async def connect(self) -> None:
        await self._redis.call("PING")
        self.keeps_serials = not self._redis.sharded

    async def publish(self, batch: Sequence[Outgoing]) -> Sequence[AqworkerError | None]:
        if len(lanes := {message.lane for message in batch}) == 1:  # which spares the sorting
            self._layout.register([(lane := lanes.pop()).queue])
            request = self._add(lane, batch)
            self._redis.hurry()
            return [await _error_of(request)] * len(batch)
        by_lane: dict[Lane, list[Outgoing]] = defaultdict(list)
        for message in batch:
            by_lane[message.lane].append(message)
        self._layout.register({lane.queue for lane in lanes})
        requests = itertools.starmap(self._add, by_lane.items())
        errors = await asyncio.gather(*map(_error_of, requests))
        error_of = dict(zip(by_lane, errors, strict=True))
        return [error_of[message.lane] for message in batch]

    async def serial(self, key: str) -> int | None:
        serial = await self._redis.call("GET", self._layout.serial(key))
        return None if serial is None else int(serial)

    async def publish_once(
        self, key: str, serial: int, ttl: float, batch: Sequence[Outgoing]
    ) -> bool:
        keys = {self._layout.serial(key): 1}
        args = (serial, milliseconds(ttl), self._layout.pack(batch, keys))
        self._layout.register({message.lane.queue for message in batch})
        return bool(await self._redis.run(LUA["publish_once"], list(keys), args, replicated=True))

    def consume(self, on_lost: Callable[[], None]) -> Consumer:
        lifetime = milliseconds(self._settings.dead_letter_expires)
        return RedisConsumer(self._redis, self._layout, self._leases, self, lifetime, on_lost)

    async def bury(self, queue: str, letter: bytes) -> None:
        lifetime = milliseconds(self._settings.dead_letter_expires)
        await self._redis.run(LUA["bury"], [self._layout.dead(queue)], [lifetime, letter])

    async def broadcast(self, messages: Sequence[tuple[str, bytes]]) -> None:
        call, channel = self._redis.call, self._layout.channel
        await asyncio.gather(*(call("PUBLISH", channel(topic), body) for topic, body in messages))

    async def join(self, topic: str, member: Member) -> None:
        roster, entry = self._layout.roster(topic), f"{member.id} {member.name}"
        lease = LeaseSpec(layout.ROSTER, (roster,), entry, self._settings.worker_lease)
        await self._leases.acquire(lease)

    async def roster(self, topic: str) -> Roster:
        (_, listening), members = await asyncio.gather(
            self._redis.call("PUBSUB", "NUMSUB", self._layout.channel(topic)),
            self._redis.call("ZRANGE", self._layout.roster(topic), 0, -1),
        )
        return Roster(listening, dict(member.decode().split(" ", 1) for member in members))

    async def known_queues(self, tracks: Sequence[str]) -> set[str]:
        names = [name.decode() for name in await self._redis.call("SMEMBERS", self._layout.queues)]
        in_use = await asyncio.gather(*(self._is_in_use(name, tracks) for name in names))
        return set(itertools.compress(names, in_use))

    async def depth(self, queue: str, tracks: Sequence[str]) -> Depth:
        lanes = await asyncio.gather(*(self._lane_depth(Lane(queue, track)) for track in tracks))
        ready, unacked, delayed = map(sum, zip(*lanes, strict=True))
        return Depth(ready, unacked, delayed, (await self._trim_dead(queue, "count"))[0])

    async def heads(self, queue: str, tracks: Sequence[str]) -> list[bytes]:
        lanes = [self._layout.lane(Lane(queue, track)) for track in tracks]
        keys = [key for lane in lanes for key in (lane.stream, lane.delayed)]
        return list(await self._redis.run(LUA["heads"], keys, []))

    async def purge(self, lane: Lane) -> AsyncGenerator[list[bytes]]:
        keys = self._layout.lane(lane)
        ready, _, delayed = await self._lane_depth(lane)
        left, names = ready + delayed, [keys.stream, keys.delayed, keys.leases]
        while left > 0 and (page := await self._redis.run(LUA["purge"], names, [min(left, PAGE)])):
            left -= len(page)
            yield [layout.body_of(fields) for fields in page]

    async def dead(
        self, queue: str, start: Hashable = None, whole: float = math.inf
    ) -> AsyncGenerator[DeadPage]:
        key, first = self._layout.dead(queue), cast(bytes, start or b"-")

        def remove(letters: Sequence[Buried]) -> Awaitable[object]:
            return self._redis.call("XDEL", key, *(cast(bytes, each.receipt) for each in letters))

        _, last = await self._trim_dead(queue, "newest")
        while last:
            args = (first, last, PAGE, 0 if whole > 0 else LETTER_HEAD)
            if not (page := await self._redis.run(LUA["dead"], [key], args)):
                return
            letters = []
            for id, size, fields in page:
                letter = layout.body_of(fields)
                letters.append(Buried(id, size or len(letter), letter))
                first, whole = b"(" + id, whole - size
            yield DeadPage(letters, remove)

    async def newest_dead(self, queue: str, before: Hashable = None) -> Sequence[Buried]:
        last = b"(" + cast(bytes, before) if before else b"+"
        page = await self._redis.run(LUA["newest_dead"], [self._layout.dead(queue)], (last, PAGE))
        letters = [(id, layout.body_of(fields)) for id, fields in page]
        return [Buried(id, len(letter), letter) for id, letter in letters]

    async def clear_dead(self, queue: str) -> int:
        return int((await self._trim_dead(queue, "clear"))[0])

    async def _sources(self, lanes: Sequence[Lane], due: bool) -> Mapping[str, Read]:
        reads: dict[str, Read] = {}
        for lane in lanes:
            keys, sources = self._layout.lane(lane), LaneSources(self._redis, self._layout, lane)
            reads[keys.delayed] = sources.delayed_set
            if due:
                reads[keys.stream] = sources.stream
        exist = await asyncio.gather(*(self._redis.call("EXISTS", key) for key in reads))
        return dict(itertools.compress(reads.items(), exist))

    def _channel(self, topic: str) -> str:
        return self._layout.channel(topic)

    def _add(self, lane: Lane, messages: Sequence[Outgoing]) -> asyncio.Future[Any]:
        """Publish to one lane in one request, which takes all the messages or none."""
        redis, stream = self._redis, self._layout.lane(lane).stream
        plain = [each.body for each in messages if not (each.delay or each.even_if_full)]
        if redis.sharded or not len(plain) == len(messages) <= MAX_ITEMS:
            # As few messages in an argument as may be, since the server limits its size.
            keys: dict[str, int] = {}
            each = math.ceil(len(messages) / MAX_ITEMS)
            starts = range(0, len(messages), each)
            packed = [self._layout.pack(messages[at : at + each], keys) for at in starts]
            args: list[int | bytes] = [int(all(one.even_if_full for one in messages)), *packed]
            return redis.run(LUA["publish"], list(keys), args, replicated=True)
        if len(plain) > 1:
            return redis.run(LUA["append"], [stream], plain, replicated=True)
        return redis.call("XADD", stream, "*", "m", *plain, replicated=True)

    async def _is_in_use(self, queue: str, tracks: Sequence[str]) -> bool:
        lanes = [self._layout.lane(Lane(queue, track)) for track in tracks]
        keys = [key for lane in lanes for key in (lane.stream, lane.delayed, lane.leases)]
        if await self._redis.call("EXISTS", self._layout.dead(queue), *keys):
            return True
        await self._redis.call("SREM", self._layout.queues, queue)
        if revived := await self._redis.call("EXISTS", *keys):
            self._layout.register([queue])
        return bool(revived)

    def _lane_depth(self, lane: Lane) -> Awaitable[list[int]]:
        keys = self._layout.lane(lane)
        return self._redis.run(LUA["depth"], [keys.stream, keys.delayed], [])

    def _trim_dead(self, queue: str, then: Literal["count", "newest", "clear"]) -> Awaitable[Any]:
        return self._redis.run(LUA["trim_dead"], [self._layout.dead(queue)], [then])


async def _error_of(request: Awaitable[object]) -> AqworkerError | None:
    try:
        await request
    except AqworkerError as error:
        return error
    return None
