"""Merging sources of jobs into a page, within a time and a size."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from aqworker.client.statuses import JobStatus, as_datetime, status_of
from aqworker.drivers.history import END_OF_TIME, Position
from aqworker.formats import records
from aqworker.formats.message import encode
from aqworker.formats.records import NO_RESULT, Record
from aqworker.formats.redaction import redacted
from aqworker.history.cursors import Bookmark, Cursor

LAST = Position(0, "")
"""The bound of a source whose remaining jobs come after those of all others."""

_PAGE_BYTES = 32 * 2**20
_TIME_TO_FIND_MORE = 0.1
"""How many seconds a full page spends on finding out whether any job is left."""


class JobPage(list[JobStatus]):
    """A list of statuses, newest first, that also says what it leaves out."""

    next: str | None = None
    """Pass this as `before`, with the same filters, for the next page. None at the end."""
    notes: tuple[str, ...] = ()
    """Sentences on the jobs that could not be listed, and on why a page is short."""
    timed_out: bool = False
    """Whether the time ran out before the page was full. The last note then says so."""
    searched_to: datetime | None = None
    """If the time ran out, how far back the search had got."""


class Row(NamedTuple):
    position: Position
    record: Record


class Source(ABC):
    """Jobs from one place, newest first. The merge always steps the source that is most behind."""

    name: str
    bound: Position | None
    """No job that is still to come is above this. None once there is none."""

    def __init__(self, mark: Bookmark) -> None:
        self.bound = self.below = Position(*mark.below)
        self.notes: list[str] = []

    @abstractmethod
    async def step(self) -> Row | None:
        """Return the job at `bound`, or else do a small piece of work that lowers `bound`."""

    def mark(self) -> Bookmark:
        return Bookmark(self.below)

    async def close(self) -> None:  # noqa: B027 (most hold nothing)
        pass


class Snapshot(Source):
    """A source that cannot be read in order, so it finds all the rows for a page at once."""

    def __init__(self, mark: Bookmark) -> None:
        super().__init__(mark)
        self._rows: list[Row] | None = None

    async def step(self) -> Row | None:
        row = None
        if self._rows is None:
            self._rows = sorted(await self._find(), key=lambda each: each.position)
        else:
            self.below = (row := self._rows.pop()).position
        self.bound = self._rows[-1].position if self._rows else None
        return row

    @abstractmethod
    async def _find(self) -> list[Row]:
        """Return the first rows under `below`: more than a page of them, unless there are fewer."""


class Merge:
    def __init__(self, sources: Sequence[Source], start: Cursor, hides: Callable[[Record], bool]):
        self._sources = sources
        self._start = start
        self._hides = hides
        self._rows: dict[tuple[str, str], Row] = {}
        self._size = 0
        self._last = Position(*start.reached or start.ceiling)

    async def page(self, limit: int, seconds: float) -> JobPage:
        page, deadline, first = JobPage(), time.monotonic() + seconds, self._cursor()
        has_moved = False
        while len(self._rows) < limit and self._size < _PAGE_BYTES and (source := self._next()):
            if row := await source.step():
                self._add(row)
            # A page that ended where it began would never get further, so that much is owed.
            if not has_moved and (has_moved := self._cursor() != first):
                deadline = max(deadline, time.monotonic() + seconds / 2)
            elif has_moved and time.monotonic() > deadline:
                page.timed_out = len(self._rows) < limit and self._next() is not None
                break
        cursor, source = self._cursor(), self._next()
        cursor.reached = (
            min(self._last, _bound_of(source)) if page.timed_out and source else self._last
        )
        if page.timed_out or await self._has_more():
            page.next = str(cursor)
        rows = sorted(self._rows.values(), key=lambda row: row.position, reverse=True)
        page += [status_of(row.record) for row in rows]
        page.notes = tuple(dict.fromkeys(note for each in self._sources for note in each.notes))
        if page.next and len(page) < limit:
            self._explain(page, seconds)
        return page

    def _next(self) -> Source | None:
        return max((s for s in self._sources if s.bound), key=_bound_of, default=None)

    def _add(self, row: Row) -> None:
        """A job that moves meanwhile can turn up in two sources."""
        record = redacted(row.record, self._hides(row.record))
        record = replace(records.abridged(record), result=NO_RESULT, safe_failure=None)
        # Decoded anew, since a part of a large body would keep all of it in memory.
        body = encode(record)
        self._size += len(body)
        self._rows.setdefault(
            (record.id, record.token), Row(row.position, records.decode_record(body))
        )
        self._last = min(self._last, row.position)

    async def _has_more(self) -> bool:
        deadline = time.monotonic() + _TIME_TO_FIND_MORE
        while source := self._next():
            if time.monotonic() > deadline or await source.step():
                return True
        return False

    def _cursor(self) -> Cursor:
        marks, listed = dict(self._start.marks), {row.position for row in self._rows.values()}
        for source in self._sources:
            marks[source.name] = mark = source.mark() if source.bound else None
            # Or the next page would have a job enqueued later, or repeat one that two sources have.
            if mark and (LAST < _bound_of(source) < self._last or source.bound in listed):
                mark.below = min(mark.below, self._last)
        return Cursor(self._start.ceiling, marks)

    def _explain(self, page: JobPage, seconds: float) -> None:
        if not page.timed_out:
            page.notes += ("This page is short because its jobs are large. More follow.",)
            return
        if (source := self._next()) and LAST < (bound := _bound_of(source)) < END_OF_TIME:
            page.searched_to = as_datetime(bound.at / 1e6)
        where = f" at {page.searched_to:%Y-%m-%d %H:%M:%S}Z" if page.searched_to else ""
        page.notes += (f"The search stopped{where}, after {seconds:g} s. Older jobs may match.",)


def _bound_of(source: Source) -> Position:
    return source.bound or LAST
