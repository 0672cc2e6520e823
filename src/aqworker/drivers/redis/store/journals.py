"""Journals in Redis. All their keys share one slot, and docs/formats.md says what each holds."""

import asyncio
import hashlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from aqworker.drivers.broker import PAGE
from aqworker.drivers.journals import (
    NO_QUEUE,
    EncodedEntry,
    Head,
    Journals,
    JournalWriter,
    Ownership,
    PostResult,
    PostTerms,
    Suspension,
    Woken,
)
from aqworker.drivers.redis.connection import RedisConnection
from aqworker.drivers.redis.scripts import Word, chunks, load_folder, milliseconds
from aqworker.drivers.subscriptions import Listener, Unsubscribe

_LUA = load_folder("store/lua/journals")
_SHARED_KEYS = ("messages", "due", "leased", "labels", "queues")


class RedisJournals(Journals):
    def __init__(self, redis: RedisConnection, channel_suffix: str) -> None:
        self._redis = redis
        self._prefix = f"{redis.namespace}:journals:{{all}}:"
        self._shared_keys = [self._prefix + name for name in _SHARED_KEYS]
        self._channel_suffix = channel_suffix

    async def open(
        self, key: str, holder: JournalWriter, ttl: float, create: bool
    ) -> tuple[Ownership, Head | None]:
        args = (*holder, key, milliseconds(ttl), int(create))
        standing, *head = await self._write("open", key, *args)
        return Ownership(standing), _head(*head[0]) if head else None

    async def append(
        self, key: str, holder: JournalWriter, lines: Sequence[EncodedEntry]
    ) -> tuple[Ownership, int]:
        packed = _pack(part for id, body in lines for part in (id.encode(), body))
        standing, length = await self._write("append", key, *holder, packed)
        return Ownership(standing), length

    async def emit(
        self, key: str, holder: JournalWriter, start: int, items: Sequence[bytes]
    ) -> Ownership:
        args = (*holder, self._channel(key), start, _pack(items))
        return Ownership(await self._write("emit", key, *args))

    async def suspend(
        self, key: str, holder: JournalWriter, seen: int, suspension: Suspension, ttl: float
    ) -> Ownership:
        queue, payload, delay, tags = suspension
        labels = b"".join({_label("queue", queue), *(_label("tag", tag) for tag in tags)})
        message = _stamp(holder.job, holder.turn + 1) + _pack([queue.encode(), labels, payload])
        args = (*holder, key, seen, message, milliseconds(delay), milliseconds(ttl))
        return Ownership(await self._write("suspend", key, *args))

    async def post(
        self, key: str, line: EncodedEntry, terms: PostTerms, lease: float
    ) -> tuple[PostResult, Woken | None]:
        args: list[Word] = [key, self._channel(key), *line, terms.max_entries, terms.max_bytes]
        args += (milliseconds(seconds) for seconds in (lease, terms.ttl) if seconds is not None)
        receipt, *message = await self._write("post", key, *args)
        return PostResult(receipt), _woken(key.encode(), *message) if message else None

    async def head(self, key: str) -> Head | None:
        found = await self._run("head", key)
        return _head(*found) if found else None

    async def entries(self, key: str, start: int) -> list[bytes]:
        return list(await self._run("read", key, "entries", start))

    async def items(self, key: str, start: int) -> list[bytes]:
        return list(await self._run("read", key, "items", start))

    def follow(self, key: str, listener: Listener) -> Unsubscribe:
        return self._redis.subscriptions.add(self._channel(key), listener)

    async def end(self, key: str, job: str, ttl: float, keep_entries: bool) -> None:
        await self._write("end", key, key, job, milliseconds(ttl), int(keep_entries))

    async def forget_items(self, key: str, job: str) -> None:
        await self._write("forget_items", key, job)

    async def hand_over(self, key: str, old: str, new: str, ttl: float) -> bool:
        return bool(await self._write("hand_over", key, old, new, milliseconds(ttl)))

    async def remind(self, reminder: Woken, delay: float) -> None:
        key, job, turn, queue, payload = reminder
        message = _stamp(job, turn) + _pack([queue.encode(), b"", payload])
        await self._write("remind", None, key, message, milliseconds(delay))

    async def take_due(self, lease: float) -> tuple[list[Woken], float]:
        # No replica is waited for. If a failover loses a lease, the job is only due sooner.
        page, *wait = await self._run("take_due", None, milliseconds(lease), PAGE)
        return [_woken(*each) for each in page], wait[0] / 1000 if wait else math.inf

    async def dismiss(self, woken: Sequence[Woken]) -> None:
        pairs: list[Sequence[Word]] = [(each.key, _stamp(each.job, each.turn)) for each in woken]
        for part in chunks(pairs, 2):
            await self._write("dismiss", None, *itertools.chain(*part))

    async def wake(self, tags: Sequence[str]) -> None:
        async def wake(tag: str) -> None:
            cursor: bytes | None = b""
            while cursor is not None:
                cursor = await self._write("wake", None, _label("tag", tag), cursor, PAGE)

        for part in chunks(tags, 10):
            await asyncio.gather(*map(wake, part))

    async def count(self, queue: str) -> int:
        return int(await self._redis.call("HGET", f"{self._prefix}queues", queue) or 0)

    async def queues(self) -> set[str]:
        names = await self._redis.call("HKEYS", f"{self._prefix}queues")
        return {name.decode() for name in names} - {NO_QUEUE}

    async def suspended(self, queue: str) -> list[Woken]:
        page = await self._run("suspended", None, _label("queue", queue), PAGE)
        return [_woken(*each) for each in page]

    def _channel(self, key: str) -> str:
        return f"{self._prefix}journal:{key}{self._channel_suffix}"

    def _write(self, script: str, key: str | None, *args: Word) -> asyncio.Future[Any]:
        return self._run(script, key, *args, replicated=True)

    def _run(
        self, script: str, key: str | None, *args: Word, replicated: bool = False
    ) -> asyncio.Future[Any]:
        own = [] if key is None else [f"{self._prefix}journal:{key}", f"{self._prefix}stream:{key}"]
        return self._redis.run(_LUA[script], self._shared_keys + own, args, replicated)


def _pack(parts: Iterable[bytes]) -> bytes:
    """Make one argument of any number of parts, each after its length."""
    return b"".join(len(part).to_bytes(4) + part for part in parts)


def _unpack(packed: bytes) -> list[bytes]:
    parts, end = [], 0
    while end < len(packed):
        start = end + 4
        end = start + int.from_bytes(packed[end:start])
        parts.append(packed[start:end])
    return parts


def _label(kind: str, name: str) -> bytes:
    """A script must declare its keys, so one index finds suspended jobs by tag and by queue."""
    return hashlib.sha256(f"{kind}:{name}".encode()).digest()[:16]


def _stamp(job: str, turn: int) -> bytes:
    """Return how a suspended message begins."""
    return _pack([job.encode(), b"%d" % turn])


def _woken(key: bytes, message: bytes) -> Woken:
    job, turn, queue, _, payload = _unpack(message)
    return Woken(key.decode(), job.decode(), int(turn), queue.decode(), payload)


def _head(job: bytes, entries: int, items: int, item_bytes: int, state: int) -> Head:
    return Head(job.decode(), entries, items, item_bytes, ended=bool(state))
