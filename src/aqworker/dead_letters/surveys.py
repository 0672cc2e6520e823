"""One pass over the dead letters, which yields a page of the matches, their count and their groups.

Nothing is indexed, so only a pass can count. Its memory does not grow with the number of letters,
and its findings can be shown at any point on the way.
"""

import asyncio
import bisect
import heapq
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

from aqworker.dead_letters.filters import Filter
from aqworker.dead_letters.groups import Groups, LetterGroup
from aqworker.dead_letters.letter import DeadLetter, key_of, lightened
from aqworker.dead_letters.source import LetterBatch, LetterSource
from aqworker.errors import InvalidArgument

MAX_PAGE = 1000

_CURSOR = re.compile(r"(\d{1,17})-(dl-[0-9a-f]{16})")


@dataclass(frozen=True, slots=True)
class Watermark:
    """Where a queue's dead letters ended when they were looked at."""

    key: str
    """The key of the letter that had been stored last."""
    died: float
    """The latest time of death, in Unix seconds. It stands in for that letter once it is gone."""


@dataclass(frozen=True, slots=True)
class LetterSearch:
    """What `app.dead_letters.search` has found."""

    letters: list[DeadLetter]
    """One page of the matches. A message over 16 KiB is left out: see `has_body`."""
    offset: int
    """How many matches come before this page."""
    next: str | None
    """The `after` of the next page, or None if this is the last."""
    previous: str | None
    """The `after` of the page before, or None if this is the first."""
    matched: int
    """How many letters match, on all pages."""
    scanned: int
    """How many letters were looked at."""
    groups: list[LetterGroup]
    """The 100 largest groups of the matches, largest first."""
    ungrouped: int
    """How many matches are in none of `groups`."""
    as_of: Mapping[str, Watermark]
    """Give it to `replay_all` or `discard_all` to spare the letters that have arrived since."""


class _Rank(NamedTuple):
    """The least comes first. It outlives its letter, so a cursor survives a discard."""

    time: int
    key: str

    def as_cursor(self) -> str:
        return f"{abs(self.time)}-{self.key}"


class _Entry(NamedTuple):
    rank: _Rank
    letter: DeadLetter
    receipt: Hashable


class Page:
    """Picks one page out of letters that come in any order. Raises InvalidArgument."""

    def __init__(self, limit: int, after: str | None = None, newest_first: bool = True) -> None:
        if not (isinstance(limit, int) and 1 <= limit <= MAX_PAGE):
            raise InvalidArgument(f"limit must be from 1 to {MAX_PAGE:,}, not {limit!r}")
        self.newest_first = newest_first
        self.entries: list[_Entry] = []
        self.offset = 0
        self._limit, self._sign = limit, -1 if newest_first else 1
        self._after = self._rank_at(after) if after else None
        self._just_before: list[_Rank] = []
        self._has_more = False

    def add(self, letter: DeadLetter, receipt: Hashable) -> None:
        rank = _Rank(self._sign * round(letter.died.timestamp() * 1e6), letter.key)
        if self._after and rank <= self._after:
            self.offset += 1
            heapq.heappush(self._just_before, rank)
            if len(self._just_before) > self._limit + 1:
                heapq.heappop(self._just_before)
            return
        if len(self.entries) == self._limit:
            self._has_more = True
            if rank >= self.entries[-1].rank:
                return
            self.entries.pop()
        entry = _Entry(rank, lightened(letter), receipt)
        bisect.insort(self.entries, entry, key=lambda each: each.rank)

    @property
    def next(self) -> str | None:
        return self.entries[-1].rank.as_cursor() if self._has_more else None

    @property
    def previous(self) -> str | None:
        if self.offset > self._limit:
            return self._just_before[0].as_cursor()
        return "" if self.offset else None

    def _rank_at(self, cursor: str) -> _Rank:
        if not (match := _CURSOR.fullmatch(str(cursor).strip())):
            raise InvalidArgument(f"after must be the `next` of a page, not {cursor!r:.80}")
        return _Rank(self._sign * int(match[1]), match[2])


class Survey:
    def __init__(
        self, source: LetterSource, queues: Sequence[str], wanted: Filter, page: Page
    ) -> None:
        self._source, self._queues, self._wanted, self._page = source, queues, wanted, page
        self._groups = Groups()
        self._marks: dict[str, Watermark] = {}
        self._scanned = self._matched = 0
        self._is_stopped = False

    async def run(self) -> None:
        batches = self._source.batches(self._queues, self._page.newest_first)
        async with aclosing(batches):
            async for batch in batches:
                self._take_in(batch)
                await asyncio.sleep(0)
                if self._is_stopped:
                    break

    def stop(self) -> None:
        """End after this page. On RabbitMQ a cancelled reading would leave the next out of step."""
        self._is_stopped = True

    def findings(self) -> LetterSearch:
        """Return what has been found so far."""
        page, groups = self._page, self._groups.largest()
        for _, letter, receipt in page.entries:
            self._source.remember(letter, receipt)
        return LetterSearch(
            letters=[entry.letter for entry in page.entries],
            offset=page.offset,
            next=page.next,
            previous=page.previous,
            matched=self._matched,
            scanned=self._scanned,
            groups=groups,
            ungrouped=self._matched - sum(group.count for group in groups),
            as_of=dict(self._marks),
        )

    def _take_in(self, batch: LetterBatch) -> None:
        queue, letters, latest = batch
        mark = self._marks.get(queue, Watermark("", 0))
        newest = mark.died
        for buried in letters:
            letter = self._source.read(queue, buried)
            newest = max(newest, letter.died.timestamp())
            if seen := self._wanted.admit(letter):
                self._matched += 1
                self._groups.add(letter.task, seen.error, letter.died)
                self._page.add(letter, buried.receipt)
        self._scanned += len(letters)
        key = key_of(queue, latest.letter, latest.size) if latest else mark.key
        self._marks[queue] = Watermark(key, newest)
