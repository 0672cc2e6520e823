"""The indexes of jobs on Redis: sorted sets, which are written after the records that they name.

A member is the time of enqueue in 14 hex digits, and then the id. In the index of failures there
follow a zero byte, the byte 0xFE, the entry's key, the byte 0xFF and the search text. UTF-8 has
neither of those two bytes.

The writer of an index does not know whether the store has ignored its record for a later one. So
only a job's end takes it out of the indexes, except that a worker's verdict ends STARTED.
"""

import asyncio
import contextlib
import itertools
import math
import random
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from aqworker.drivers import history
from aqworker.drivers.history import (
    OF_UNFINISHED,
    SCAN_BYTES,
    History,
    Index,
    IndexQuery,
    Listing,
    Mark,
    Position,
    Stretch,
)
from aqworker.drivers.redis.connection import RedisConnection
from aqworker.drivers.redis.scripts import Word, chunks, load_folder, milliseconds
from aqworker.drivers.store import Entry
from aqworker.errors import AqworkerError
from aqworker.formats.records import ENQUEUED_STEP
from aqworker.runtime.timing import mark_retrieved, spawn, stop

LUA = load_folder("store/lua/history")

TIDY_INTERVAL = 10.0
_SAMPLE = 100
_REST = 0.005
_GETS_AT_ONCE = 25
_SCAN_COUNT = 500
_SHARE_OF_MEMORY = 0.05
"""The arguments of ended jobs must not fill a small Redis, which would then refuse new jobs."""
_BEFORE_KEY = b"\0\xfe"

_Requests = list[asyncio.Future[Any]]


class RedisHistory(History):
    def __init__(self, redis: RedisConnection, entry_prefix: str, successes: int) -> None:
        self._redis = redis
        self._entry_prefix = entry_prefix
        self._successes = successes
        prefix = f"{redis.namespace}:history:{{all}}:"
        self._keys = {index: prefix + index for index in Index}
        self.unfinished = self._keys[Index.UNFINISHED]
        self._of_unfinished = [self._keys[index] for index in OF_UNFINISHED]
        self._sets = {index: [key] for index, key in self._keys.items()}
        self._sets[Index.SUCCEEDED] = [f"{self._keys[Index.SUCCEEDED]}:{half}" for half in (1, 2)]
        self._arguments = f"{prefix}arguments"
        self._tidy_at = time.monotonic() + TIDY_INTERVAL
        self._tidying: asyncio.Task[None] | None = None

    def list_new(self, entries: Sequence[Entry]) -> _Requests:
        """On a sharded server, follow a write of new jobs. On any other, the write lists them."""
        ttl = milliseconds(max(entry.ttl for entry in entries))
        parts = filter(None, map(new_members, chunks(entries)))
        return [self._redis.run(LUA["enqueue"], [self.unfinished], [ttl, part]) for part in parts]

    def update(self, entries: Sequence[Entry]) -> _Requests:
        """Follow a write of jobs that are not new, with one request for each kind of change.

        Return the requests to wait for. Those of successes are not among them: they cannot be
        refused, and they share the round trip of the records.
        """
        if time.monotonic() > self._tidy_at and any(entry.listing for entry in entries):
            self._tidy_at, self._tidying = math.inf, spawn(self._tidy())
        # As `Entry.is_new` would say, which takes several times as long.
        moved = [e.listing for e in entries if (e.final or e.step > ENQUEUED_STEP) and e.listing]
        if not moved:
            return []
        return self._move(moved, max([e.ttl for e in entries if e.listing]), just_now=True)

    async def add(self, listings: Sequence[Listing], ttl: float) -> None:
        await asyncio.gather(*self._move(listings, ttl, just_now=False))

    async def drop(self, marks: Sequence[Mark]) -> None:
        requests = []
        for index in {mark.index for mark in marks}:
            parts = chunks([_head(mark) for mark in marks if mark.index is index])
            for key, part in itertools.product(self._sets[index], parts):
                if index is Index.FAILED:
                    requests.append(self._redis.run(LUA["drop_failures"], [key], part))
                else:
                    requests.append(self._redis.call("ZREM", key, *part))
        await asyncio.gather(*requests)

    async def retire(self, arguments: Sequence[tuple[str, int]], ttl: float) -> list[str]:
        evicted = []
        budget = int(min(history.ARGUMENTS_BUDGET, self._redis.max_memory * _SHARE_OF_MEMORY))
        for part in chunks(arguments, 2):
            args: list[Word] = [budget, milliseconds(ttl)]
            args += [word for pair in part for word in pair]
            evicted += await self._redis.run(LUA["retire"], [self._arguments], args)
        return [name.decode() for name in evicted]

    async def unlisted(self, cursor: str) -> tuple[list[str], str]:
        node, place = map(int, (cursor or "0 0").split())
        pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", self._entry_prefix) + "*"
        scan = ("SCAN", place, "MATCH", pattern, "COUNT", _SCAN_COUNT)
        (place, keys), is_last = await self._redis.call_primary(node, *scan)
        ids = [key.decode().removeprefix(self._entry_prefix) for key in keys]
        after = f"{node} {int(place)}" if int(place) else "" if is_last else f"{node + 1} 0"
        return [id for id in ids if not id.startswith("\0")], after

    async def close(self) -> None:
        await stop(self._tidying)

    def _move(self, listings: Sequence[Listing], ttl: float, just_now: bool) -> _Requests:
        by_index = defaultdict(list)
        for listing in listings:
            by_index[listing.index].append(listing)
        requests = []
        for index, group in by_index.items():
            for part in chunks(group):
                requests += self._move_to(index, part, milliseconds(ttl), just_now)
        return requests

    def _move_to(
        self, index: Index | None, listings: Sequence[Listing], ttl: int, just_now: bool
    ) -> _Requests:
        def move(leave: list[str], enter: list[str], members: list[bytes]) -> asyncio.Future[Any]:
            return self._redis.run(LUA["move"], [*leave, *enter], [len(leave), ttl, *members])

        members, open_keys = _members(listings), self._of_unfinished
        match index:
            case Index.SUCCEEDED:
                keys = [*self._sets[index], self._keys[index], *open_keys]
                args: list[Word] = [self._successes, ttl, int(just_now), _packed(members)]
                listing = self._redis.run(LUA["succeed"], keys, args)
                return self._unawaited(listing) if just_now else [listing]
            case Index.FAILED:
                whole = [
                    b"%b%b%b\xff%b" % (member, _BEFORE_KEY, each.key.encode(), each.text)
                    for member, each in zip(members, listings, strict=True)
                ]
                return [move([], [self._keys[index]], whole), move(open_keys, [], members)]
            case Index.REVOKED | None:
                return [move(open_keys, [self._keys[index]] if index else [], members)]
        entered = list(dict.fromkeys([open_keys[0], self._keys[index]]))
        return [
            move([] if index is Index.STARTED else [self._keys[Index.STARTED]], entered, members)
        ]

    def _unawaited(self, request: asyncio.Future[Any]) -> _Requests:
        """Waiting for a second reply takes a turn of the loop, which stalls a busy worker."""
        if self._redis.sharded:  # where the records have gone to other servers
            return [request]
        request.add_done_callback(mark_retrieved)
        return []

    async def _walk(self, span: IndexQuery) -> Stretch:
        keys = self._sets[span.index]
        bounds = b"(%b" % _member(span.before), b"[%014x" % span.since
        if span.index is Index.FAILED:
            args: list[Word] = [*bounds, span.most, SCAN_BYTES, *span.labels, *span.words]
            last, *heads = await self._redis.run(LUA["search"], keys, args)
        else:
            page = ("BYLEX", "REV", "LIMIT", 0, span.most)
            reads = (self._redis.call("ZRANGE", key, *bounds, *page) for key in keys)
            heads = sorted(set().union(*await asyncio.gather(*reads)), reverse=True)[: span.most]
            last = heads[-1] if len(heads) == span.most else None
        marks = [_mark(span.index, head) for head in heads]
        return Stretch(marks, _mark(span.index, last).position if last else None)

    async def _read(self, keys: list[str], wanted: Sequence[bytes]) -> list[bytes | None]:
        keys = [self._entry_prefix + key for key in keys]
        if self._redis.sharded:
            values, room = list[bytes | None](), SCAN_BYTES
            while room > 0 and (part := keys[len(values) : len(values) + _GETS_AT_ONCE]):
                found = await asyncio.gather(*(self._redis.call("GET", key) for key in part))
                values += found
                room -= sum(len(value) for value in found if value)
        else:
            values = await self._redis.run(LUA["read"], keys, [SCAN_BYTES, *wanted])
        return [value and value.partition(b"\n")[2] for value in values]

    async def _tidy(self) -> None:
        """Drop the members whose records have gone, as Redis itself finds expired keys.

        It samples each index until few stale ones turn up. Most of them are among the oldest.
        """
        with contextlib.suppress(AqworkerError):
            for index, keys in self._sets.items():
                for key, is_random in itertools.product(keys, (False, True)):
                    while size := await self._redis.call("ZCARD", key):
                        start = random.randrange(max(1, size - _SAMPLE)) if is_random else 0
                        members = await self._redis.call("ZRANGE", key, start, start + _SAMPLE - 1)
                        heads = [member.partition(b"\xff")[0] for member in members]
                        checked, stale = await self.check([_mark(index, each) for each in heads])
                        if stale * 4 <= len(checked):
                            break
                        await asyncio.sleep(_REST)
        self._tidy_at = time.monotonic() + TIDY_INTERVAL


def new_members(entries: Sequence[Entry]) -> bytes:
    """Return the members of the new jobs among entries, as `list_new` in common.lua takes them."""
    new = [e.listing for e in entries if e.step <= ENQUEUED_STEP and e.listing and not e.final]
    return _packed(_members(new))


def _packed(members: list[bytes]) -> bytes:
    return b"\xff".join(members)


def _members(listings: Sequence[Listing]) -> list[bytes]:
    return [b"%014x%b" % (each.at, each.id.encode()) for each in listings]


def _member(position: Position) -> bytes:
    return b"%014x%b" % (position.at, position.id.encode())


def _head(mark: Mark) -> bytes:
    """Return a mark's member, without any search text."""
    key = _BEFORE_KEY + mark.key.encode() if mark.index is Index.FAILED else b""
    return _member(mark.position) + key


def _mark(index: Index, head: bytes) -> Mark:
    id, _, key = head[14:].partition(_BEFORE_KEY)
    return Mark(Position(int(head[:14], 16), id.decode()), index, (key or id).decode())
