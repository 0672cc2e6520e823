"""Listing jobs, newest first. tests/drivers/test_history_contract.py holds each driver to it.

A job's record is its history, so whatever ends, expires or forgets a record does the same to its
place in the list. A store only adds indexes. They may be out of date, because every job that an
index names is checked against its record.
"""

import contextlib
import itertools
from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from aqworker.errors import AqworkerError
from aqworker.formats.message import Undecodable, encode
from aqworker.formats.records import JobState, Record, decode_record
from aqworker.runtime.timing import together

ARGUMENTS_BUDGET = 64 * 2**20
"""How many bytes of large arguments are kept for jobs that have ended without a dead letter."""
SCAN_BYTES = 2**20
"""A request stops at the record or search text that takes it past this size."""

_FEW, _MANY = 100, 500
_MOST_WORDS = 8
_LATEST = 2**56 - 1


class Index(StrEnum):
    """One of the ordered sets in which a store lists jobs."""

    UNFINISHED = "unfinished"
    """Every PENDING job. A store may keep the other unfinished jobs here too."""
    STARTED = "started"
    RETRY = "retry"
    WAITING = "waiting"
    SUCCEEDED = "succeeded"
    REVOKED = "revoked"
    FAILED = "failed"
    """Failures and jobs with a dead letter. Only this index holds search texts."""


INDEX_OF = {
    JobState.PENDING: Index.UNFINISHED,
    JobState.STARTED: Index.STARTED,
    JobState.RETRY: Index.RETRY,
    JobState.WAITING: Index.WAITING,
    JobState.SUCCESS: Index.SUCCEEDED,
    JobState.REVOKED: Index.REVOKED,
    JobState.FAILURE: Index.FAILED,
}
OF_UNFINISHED = (Index.UNFINISHED, Index.STARTED, Index.RETRY, Index.WAITING)


class Position(NamedTuple):
    """A job's place in the list, in which the greatest comes first."""

    at: int
    """When the job was enqueued, in Unix microseconds."""
    id: str


END_OF_TIME = Position(_LATEST, "")


def microseconds(seconds: float) -> int:
    """Another program's message may carry any time, which must still fit in an index."""
    return int(seconds * 1e6) if 0 < seconds < _LATEST // 10**6 else 0


def position_of(record: Record) -> Position:
    """A record from the first release has only the time of its last change."""
    return Position(microseconds(record.sent or record.at), record.id)


class Listing(Struct, frozen=True, gc=False):
    """Where the write of a record puts its job in the list."""

    id: str
    at: int
    index: Index | None
    """None takes the job out of the list, as another entry stands for it from now on."""
    key: str = ""
    """In the index of failures, the space and the id of the entry that has the record."""
    text: bytes = b""
    """There too, the job's `labels` and folded search text. If empty, any search may match."""


class Arguments(Struct, frozen=True, gc=False):
    """A job's arguments, where they are too large for its record and are kept beside it."""

    name: str
    size: int
    """If 0, none may be kept."""
    body: bytes = b""
    """Empty if the store should have them already."""


class Query(NamedTuple):
    states: Collection[JobState] = ()
    """Empty means any."""
    task: str | None = None
    queue: str | None = None
    since: float | None = None
    """The earliest time of enqueue, in Unix seconds."""
    words: Sequence[str] = ()
    """Folded words. They only narrow the scan, so the caller must check each record."""

    def admits(self, record: Record) -> bool:
        return (
            (not self.states or record.state in self.states)
            and self.task in (None, record.task)
            and self.queue in (None, record.sent_to)
        )


class HistoryPage(NamedTuple):
    records: list[Record]
    """Newest first. There may be none although the scan has not ended."""
    reached: Position | None
    """The `before` of the next scan, or None at the end of the list."""


class IndexQuery(Struct, frozen=True):
    """What to look for in one index."""

    index: Index
    before: Position
    since: int
    most: int
    labels: list[bytes]
    """Each is in the body of every wanted record, and in its search text."""
    words: list[bytes]


class Mark(Struct, frozen=True, gc=False):
    """An index's mention of a job."""

    position: Position
    index: Index
    key: str
    """The space and the id of the entry that has the job's record."""


class Stretch(NamedTuple):
    marks: list[Mark]
    """Newest first."""
    reached: Position | None
    """The last position that was looked at, or None if the index has no more."""


def labels(*names: str | None) -> list[bytes]:
    """Return how a record's JSON spells its state, task or queue."""
    return [encode(name) for name in names if name is not None]


class History:
    """As it stands, this serves a store that keeps no records."""

    async def scan(self, query: Query, before: Position | None, limit: int) -> HistoryPage:
        """Return up to `limit` of the next jobs. Each request takes the server a few ms."""
        state = next(iter(query.states)) if len(query.states) == 1 else None
        wanted = labels(state, query.task, query.queue)
        words = [word.encode(errors="replace") for word in query.words]
        words = sorted(words, key=len, reverse=True)[:_MOST_WORDS]
        most = _MANY if words or query.task or query.queue else min(max(limit, _FEW), _MANY)
        bounds = before or END_OF_TIME, microseconds(query.since or 0), most
        stretches = await together(
            [
                self._walk(IndexQuery(index, *bounds, wanted, words))
                for index in _indexes(query.states)
            ]
        )
        # Beyond the index that has come least far, jobs would be out of order.
        reached = max(filter(None, (each.reached for each in stretches)), default=None)
        marks = [mark for each in stretches for mark in each.marks]
        marks.sort(key=lambda mark: mark.position, reverse=True)
        if reached is not None:
            marks = [mark for mark in marks if mark.position >= reached]
        checked, _ = await self.check(marks[:most], wanted)
        if len(checked) < len(marks):
            # A job may have further marks, of which only one need lead to its record.
            reached, rest = marks[len(checked) - 1].position, marks[len(checked) :]
            for mark in itertools.takewhile(lambda mark: mark.position == reached, rest):
                checked += (await self.check([mark], wanted))[0]
        found: dict[Position, Record] = {}
        for mark, record in zip(marks, checked, strict=False):
            if record and query.admits(record):
                if len(found) == limit and mark.position not in found:
                    return HistoryPage(list(found.values()), next(reversed(found)))
                found[mark.position] = record
        return HistoryPage(list(found.values()), reached)

    async def check(
        self, marks: Sequence[Mark], wanted: Sequence[bytes] = ()
    ) -> tuple[list[Record | None], int]:
        """Return the records of the first marks, and how many stale marks were dropped."""
        bodies = await self._read([mark.key for mark in marks], wanted) if marks else []
        records: list[Record | None] = []
        stale = []
        for mark, body in zip(marks, bodies, strict=False):
            record = None
            with contextlib.suppress(Undecodable):
                record = decode_record(body) if body else None
            if body is None or (body and _is_stale(mark, body, record)):
                stale.append(mark)
            # A job that has just ended may have been missed in its new index.
            records.append(record if record and position_of(record) == mark.position else None)
        if stale:
            with contextlib.suppress(AqworkerError):  # a monitor may have no right to write
                await self.drop(stale)
        return records, len(stale)

    async def drop(self, marks: Sequence[Mark]) -> None:
        """Take jobs out of the indexes, with their search texts."""

    async def retire(self, arguments: Sequence[tuple[str, int]], ttl: float) -> list[str]:
        """Count ended jobs' arguments, by name and size, against ARGUMENTS_BUDGET.

        Return the names of the oldest, which no longer fit. None is kept longer than `ttl`.
        """
        return []

    async def unlisted(self, cursor: str) -> tuple[list[str], str]:
        """Return some ids whose records may be in no index, and a cursor to go on from.

        The first cursor and the last are empty. Raises AqworkerError if the server will not tell.
        """
        return [], ""

    async def add(self, listings: Sequence[Listing], ttl: float) -> None:
        """List records that the store has already, and keeps for at most `ttl` seconds."""

    async def _walk(self, span: IndexQuery) -> Stretch:
        """Read on in an index. Leave out a job whose search text lacks a label or a word."""
        return Stretch([], None)

    async def _read(self, keys: list[str], wanted: Sequence[bytes]) -> list[bytes | None]:
        """Return the bodies of the first entries, at least one. None is for a missing entry.

        A body that lacks one of `wanted` may be returned empty.
        """
        return [None] * len(keys)


def _indexes(states: Collection[JobState]) -> list[Index]:
    wanted = {INDEX_OF[state] for state in states or INDEX_OF if state in INDEX_OF}
    # A job that has expired is REVOKED, and has a dead letter.
    return list(wanted | {Index.FAILED} if Index.REVOKED in wanted else wanted)


def _is_stale(mark: Mark, body: bytes, record: Record | None) -> bool:
    """An unfinished job may yet come back to an index, so only its end makes a mark stale."""
    if record is None:
        return not body.startswith(b"{")  # forgotten, rather than written by a later release
    if position_of(record) != mark.position:
        return True
    return record.state.final and mark.index not in (INDEX_OF[record.state], Index.FAILED)
