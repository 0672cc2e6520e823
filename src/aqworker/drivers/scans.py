"""Reading waiting messages in order of time, a page at a time, without changing anything.

A scan merges its sources, such as the lanes of many queues. It is no snapshot: a message that stays
where it is appears once, and one that moves meanwhile may appear twice or not at all.
"""

import asyncio
import bisect
import contextlib
import heapq
import math
import zlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple, Self

from msgspec import Struct

from aqworker.errors import InvalidArgument

SCAN_PAGE = 500
SCAN_BYTES = 2**20
"""A request reads up to SCAN_PAGE messages, and stops at the one that takes it past this size."""
MAX_SERIAL = 2**96 - 1
END_OF_TIME = 2.0**33

_AT_ONCE = 32
"""How many sources are asked together for their first pages."""


class ScanPosition(NamedTuple):
    """Where a message stands in every scan. A position from one source is valid in all."""

    time: float
    """When it is due, or became due, in Unix seconds by its server's clock."""
    serial: int = 0
    """Orders the messages of one source that have the same time."""
    source: int = 0

    def __str__(self) -> str:
        return f"{self.time!r}_{self.serial:x}_{self.source:x}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read what `str` has written."""
        with contextlib.suppress(ValueError):
            time, serial, source = text.split("_")
            position = cls(float(time), int(serial, 16), int(source, 16))
            if 0 <= position.time <= END_OF_TIME and 0 <= position.serial <= MAX_SERIAL:
                return position
        raise InvalidArgument(f"{text[:100]!r} is not a position that an earlier page gave")


class MessageState(StrEnum):
    READY = "ready"
    HELD = "held"
    """A worker runs it, or has prefetched it."""
    DELAYED = "delayed"
    BEHIND = "behind"
    """It is due, and an earlier job with its key has not ended."""


class Listed(Struct, gc=False):
    position: ScanPosition
    queue: str
    body: bytes
    standing: MessageState
    merged_into: str = ""
    """For a burst of debounced calls, the job whose id the body should have."""


class ScanRequest(NamedTuple):
    """A request for one page of a source. It starts at `time` and `serial`, inclusively."""

    due: bool
    """Whether it goes back in time through what is due, or else forward through what is not."""
    time: float
    serial: int
    most: int
    max_bytes: int

    @property
    def serial_64(self) -> int:
        """The serial as an SQL database can take it."""
        return min(self.serial, 2**63 - 1)

    def in_ticks(self, per_second: int) -> tuple[int, int]:
        """Return the start for a source whose times are whole ticks."""
        if (tick := round(self.time * per_second)) / per_second == self.time:
            return tick, self.serial
        exact = self.time * per_second
        return (math.floor(exact), MAX_SERIAL) if self.due else (math.ceil(exact), 0)

    def is_filled_by(self, page: Sequence[Listed]) -> bool:
        return len(page) >= self.most or sum(len(each.body) for each in page) >= self.max_bytes


Read = Callable[[ScanRequest], Awaitable[list[Listed]]]
"""Returns a page that fills the span, unless the source ends there."""
Scan = AsyncGenerator[list[Listed]]
"""Yields pages, none of them empty. Close it if you stop early."""


def in_memory(delayed: Iterable[Listed]) -> Read:
    """Make a source of delayed messages that have been read already."""
    ordered = sorted(delayed, key=lambda each: each.position)

    async def read(span: ScanRequest) -> list[Listed]:
        at = bisect.bisect_left(ordered, (span.time, span.serial), key=lambda x: x.position[:2])
        return ordered[at : at + span.most]

    return read


async def scan(sources: Mapping[str, Read], start: ScanPosition | None, *, due: bool) -> Scan:
    """Yield what comes after `start`. The sources share one page's worth of memory."""
    sign = -1 if due else 1
    start = start or ScanPosition(END_OF_TIME if due else 0)
    heap: list[tuple[tuple[float, ...], str, Listed, ScanRequest | None]] = []

    def rank(position: ScanPosition) -> tuple[float, ...]:
        return sign * position.time, sign * position.serial, sign * position.source

    async def read(name: str, span: ScanRequest) -> None:
        """The last message of a full page carries the request for the next page."""
        page, number = await sources[name](span), zlib.crc32(name.encode())
        for each in page:
            time, serial, _ = each.position
            each.position, rest = ScanPosition(time, serial, number), None
            if each is page[-1] and span.is_filled_by(page):
                # A source that the merge keeps coming back to earns longer pages.
                most = min(2 * span.most, SCAN_PAGE)
                rest = ScanRequest(due, time, serial + sign, most, span.max_bytes)
            heapq.heappush(heap, (rank(each.position), name, each, rest))

    names, shares = list(sources), max(1, len(sources))
    most, max_bytes = math.ceil(SCAN_PAGE / shares), min(SCAN_BYTES, 8 * SCAN_BYTES // shares + 1)
    first = ScanRequest(due, start.time, start.serial, most, max_bytes)
    for at in range(0, len(names), _AT_ONCE):
        await asyncio.gather(*(read(name, first) for name in names[at : at + _AT_ONCE]))

    ready: list[Listed] = []
    size, passed = 0, rank(start)
    while heap:
        order, name, listed, rest = heapq.heappop(heap)
        if order > passed:
            ready.append(listed)
            size += len(listed.body)
        if ready and (len(ready) >= SCAN_PAGE or size >= SCAN_BYTES):
            yield ready
            ready, size = [], 0
        if rest is not None:
            await read(name, _within_range(rest))
    if ready:
        yield ready


def _within_range(span: ScanRequest) -> ScanRequest:
    if span.serial >= 0:
        return span
    return span._replace(time=span.time - 1e-6, serial=MAX_SERIAL)


async def merged(first: Scan, second: Scan, *, due: bool) -> Scan:
    """Merge two scans that go the same way."""
    async with contextlib.aclosing(first), contextlib.aclosing(second):
        left: list[Listed] = await anext(first, [])
        right: list[Listed] = await anext(second, [])
        while left and right:
            end = (max if due else min)(left[-1].position, right[-1].position)
            both = sorted(left + right, key=lambda each: each.position, reverse=due)
            yield [each for each in both if not _is_beyond(each, end, due)]
            left = [each for each in left if _is_beyond(each, end, due)] or await anext(first, [])
            right = [each for each in right if _is_beyond(each, end, due)] or await anext(
                second, []
            )
        if left or right:
            yield left or right
            async for page in first if left else second:
                yield page


def _is_beyond(listed: Listed, end: ScanPosition, due: bool) -> bool:
    return listed.position < end if due else listed.position > end
