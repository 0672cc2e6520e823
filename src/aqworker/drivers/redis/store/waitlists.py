"""Waitlists in Redis. All their keys share one slot, and docs/formats.md says what each holds."""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct, msgpack

from aqworker.config import units
from aqworker.config.names import slug
from aqworker.drivers.broker import PAGE, PAGE_BYTES
from aqworker.drivers.liveness.leases import Dependent
from aqworker.drivers.liveness.renewal import PERMIT_LEASES
from aqworker.drivers.redis.connection import RedisConnection
from aqworker.drivers.redis.connection.leases import RedisLeases
from aqworker.drivers.redis.connection.renewal import LeaseSpec
from aqworker.drivers.redis.scripts import Word, chunks, load
from aqworker.drivers.scans import Listed, MessageState, ScanPosition, ScanRequest
from aqworker.drivers.subscriptions import OnNews, Unsubscribe
from aqworker.drivers.waitlists import (
    HORIZON,
    LONGEST_REST,
    PATIENCE,
    SAMPLE,
    Counts,
    Hold,
    Holdups,
    Sampled,
    Settlement,
    Stored,
    Taken,
    TakeReply,
    TakeRequest,
    Waiter,
    Waitlists,
)
from aqworker.errors import BrokerUnavailable

_KEYS = (
    *("owners", "paces", "bodies", "jobs", "tails", "lines", "rounds", "gates", "queues"),
    *("all", "ready", "timers", "holds", "turns", "naps", "tags", "dues"),
)
_SCRIPTS = (
    *("put", "take", "settle", "hold_back", "book_start", "hurry", "hurry_tagged"),
    *("mark_started", "scan", "holdups", "sample", "purge"),
)
_DIGITS = 14
"""The width of a number in a member of a sorted set."""


def _files(script: str) -> tuple[str, ...]:
    return tuple(f"store/lua/waitlists/{name}" for name in ("cached", "lines", "jobs", script))


_LUA = {script: load(*_files(script)) for script in _SCRIPTS}


class _Waiter(Struct, omit_defaults=True, gc=False):
    """A waiter as the scripts get it. Its body travels apart."""

    job: str
    turn: int
    queue: str
    queue_name: str
    line: str
    """The line's name, less the queue's slug with which that begins."""
    priority: int
    fair_key: str | None = None
    sequence: str | None = None
    delay: int | None = None
    max_delay: int | None = None
    tags: tuple[str, ...] | None = None


class _Counts(Struct):
    name: str
    line: int = 0
    held: int = 0
    timer: int = 0
    behind: int = 0


_pack = msgpack.Encoder().encode
_read_taken = msgpack.Decoder(list[tuple[str, bool, str, int, int, bool, int]]).decode
_read_listed = msgpack.Decoder(list[tuple[int, int, MessageState, str]]).decode
_read_sampled = msgpack.Decoder(list[Sampled]).decode
_read_counts = msgpack.Decoder(_Counts).decode


class RedisWaitlists(Waitlists):
    def __init__(self, redis: RedisConnection, leases: RedisLeases, channel_suffix: str) -> None:
        self.lease_health = leases.lease_health
        self._redis = redis
        self._leases = leases
        self._owner = leases.new_holder()
        self._prefix = f"{redis.namespace}:waitlists:{{all}}:"
        self._keys = tuple(self._prefix + name for name in _KEYS)
        self._channels = f"{self._prefix}news{channel_suffix}:"

    async def put(self, waiters: Sequence[Waiter]) -> list[str]:
        kept_in: list[str] = []
        for part in chunks(waiters):
            even_if_full = int(all(each.even_if_full for each in part))
            args = _pack(list(map(_for_script, part))), *(each.body for each in part)
            kept_in += msgpack.decode(await self._run("put", even_if_full, *args, replicated=True))
        return kept_in

    async def take_lease(self, on_lost: Callable[[], None]) -> None:
        duration = PERMIT_LEASES * self._leases.terms.lease
        lease = LeaseSpec(_files("lease"), self._keys, self._owner, duration, self._channels)
        await self._leases.acquire(lease, Dependent(on_lost, on_doubt=on_lost))

    async def take(self, request: TakeRequest) -> TakeReply:
        queues = {slug(queue): queue for queue in request.queues}
        terms = {
            task: each._asdict() | {"interval": _microseconds(each.interval)}
            for task, each in request.terms.items()
        }
        seconds = {"horizon": HORIZON, "patience": PATIENCE, "longest_rest": LONGEST_REST}
        times = {name: _microseconds(each) for name, each in seconds.items()}
        packed = _pack(request._asdict() | times | {"queues": list(queues), "terms": terms})
        if (reply := await self._run("take", self._owner, packed)) is None:
            raise BrokerUnavailable(f"this worker has no lease on {self._redis.url}")
        found, bodies, next_due = reply
        taken = [
            Taken(job, queues[queue], body, merged, turn, crashes, started, _start_in(start_in))
            for (job, merged, queue, turn, crashes, started, start_in), body in zip(
                _read_taken(found), bodies, strict=True
            )
        ]
        return TakeReply(taken, math.inf if next_due is None else next_due / 1e6)

    async def held(self) -> list[Hold]:
        mine = f"[{self._owner} ", f"({self._owner}!", "BYLEX"
        members = await self._redis.call("ZRANGE", self._prefix + "holds", *mine)
        holds = (member.decode().partition(" ")[2] for member in members)
        return [
            Hold(each[2 * _DIGITS :], int(each[_DIGITS : 2 * _DIGITS], 16), int(each[:_DIGITS], 16))
            for each in holds
        ]

    async def mark_started(self, hold: Hold) -> bool:
        args = self._owner, hold.job, hold.turn, hold.number
        return bool(await self._run("mark_started", *args, replicated=True))

    async def settle(self, settlements: Sequence[Settlement]) -> list[bool]:
        applied: list[bool] = []
        for part in chunks(settlements):
            packed = _pack(list(map(_settlement_for_script, part)))
            bodies = [each.successor.body for each in part if each.successor]
            applied += map(bool, await self._run("settle", self._owner, packed, *bodies))
        return applied

    async def hold_back(self, limit: str, limit_key: str, seconds: float) -> None:
        await self._run("hold_back", f"{limit} {limit_key}", _microseconds(seconds))

    async def book_start(self, limit: str, limit_key: str, interval: float) -> float | None:
        times = map(_microseconds, (interval, HORIZON))
        wait = await self._run("book_start", f"{limit} {limit_key}", *times)
        return None if wait is None else float(wait) / 1e6

    async def hurry(self, jobs: Sequence[str]) -> None:
        await asyncio.gather(*(self._run("hurry", *part) for part in chunks(jobs)))

    async def hurry_tagged(self, tags: Sequence[str]) -> None:
        for part in chunks(tags):
            while await self._run("hurry_tagged", PAGE, *part):
                pass

    def watch(self, queue: str, on_change: Callable[[], None]) -> Unsubscribe:
        return self._redis.subscriptions.add(self._channels + slug(queue), OnNews(on_change))

    async def count(self, queue: str) -> Counts:
        found = await self._redis.call("HGET", self._prefix + "queues", slug(queue))
        counts = _read_counts(found) if found else _Counts(queue)
        return Counts(counts.line, counts.held, counts.timer + counts.behind)

    async def queues(self) -> set[str]:
        found = await self._redis.call("HGETALL", self._prefix + "queues")
        pairs = zip(found[::2], found[1::2], strict=True)
        return {_read_counts(counts).name for queue, counts in pairs if queue}

    async def holdups(self, queue: str) -> Holdups:
        fell_due, behind, limited, age = await self._run("holdups", slug(queue))
        return Holdups(fell_due, behind, limited, age / 10**6)

    async def sample(self, queue: str, one_in: int) -> list[Sampled]:
        parts = [await self._run("sample", slug(queue), SAMPLE, each) for each in (0, one_in)]
        found = (job for part in parts for job in _read_sampled(part))
        return [job._replace(time=job.time / 10**6) for job in found]

    async def purge(self, queue: str) -> list[Stored]:
        skip = 0
        while True:
            found, bodies, held = await self._run("purge", slug(queue), PAGE, PAGE_BYTES, skip)
            if bodies or held is None:
                return _stored(queue, found, bodies)
            skip += held

    async def _read(self, queue: str, span: ScanRequest) -> list[Listed]:
        time, serial = span.in_ticks(10**6)
        args = (int(span.due), max(0, time), min(serial, 2**52), span.most, span.max_bytes)
        return _listed(queue, *await self._run("scan", slug(queue), *args))

    def _run(self, script: str, *args: Word, replicated: bool = False) -> asyncio.Future[Any]:
        return self._redis.run(_LUA[script], self._keys, (self._channels, *args), replicated)


def _microseconds(seconds: float) -> int:
    return math.ceil(min(seconds, units.LONGEST) * 1e6)  # rounded up, so that nothing is early


def _start_in(microseconds: int) -> float:
    return math.inf if microseconds < 0 else microseconds / 1e6


def _for_script(waiter: Waiter) -> _Waiter:
    queue, track = waiter.lane
    queue_slug = slug(queue)
    return _Waiter(
        waiter.job,
        waiter.turn,
        queue_slug,
        queue,
        f" {track} {waiter.task} {waiter.limit_key} ",
        waiter.priority,
        waiter.fair_key or None,
        f"{queue_slug} {waiter.sequence}" if waiter.sequence else None,
        _microseconds(waiter.delay) if waiter.delay else None,
        None if waiter.max_delay is None else _microseconds(waiter.max_delay),
        waiter.tags or None,
    )


def _settlement_for_script(each: Settlement) -> tuple[object, ...]:
    hold, successor = each.hold, each.successor and _for_script(each.successor)
    return hold.job, hold.turn, hold.number, each.change, each.began, each.ahead, successor


def _stored(queue: str, found: bytes, bodies: Sequence[bytes]) -> list[Stored]:
    pairs = zip(msgpack.decode(found), bodies, strict=True)
    return [Stored(job, queue, body, merged) for (job, merged), body in pairs]


def _listed(queue: str, found: bytes, bodies: Sequence[bytes]) -> list[Listed]:
    return [
        Listed(ScanPosition(since / 10**6, serial), queue, body, standing, merged_into)
        for (since, serial, standing, merged_into), body in zip(
            _read_listed(found), bodies, strict=True
        )
    ]
