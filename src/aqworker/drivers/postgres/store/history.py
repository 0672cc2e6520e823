"""The indexes of jobs in PostgreSQL. 33_history.sql has the logic."""

import re
from collections.abc import Sequence

from aqworker.drivers import history
from aqworker.drivers.history import History, Index, IndexQuery, Listing, Mark, Position, Stretch
from aqworker.drivers.postgres.connection.writes import Columns
from aqworker.drivers.postgres.store.calls import Calls

REACH = 4000
"""How many rows of an index one request looks at."""

_NOT_LISTED = (-1, "")
_LISTED = dict.fromkeys([Index.UNFINISHED, Index.SUCCEEDED], "") | {
    index: index.value for index in (Index.STARTED, Index.RETRY, Index.WAITING, Index.REVOKED)
}


def columns_of(listing: Listing | None) -> tuple[int, str]:
    """Return an entry's `sent` and `listed`. For NULL they are -1 and '', which travel faster."""
    if listing is None or listing.index not in _LISTED:
        return _NOT_LISTED
    return listing.at, _LISTED[listing.index]


def failure_columns(failures: Sequence[tuple[Listing, float]]) -> Columns:
    rows = [(e.at, e.id.encode(), e.key.encode(), e.text, ttl) for e, ttl in failures]
    return list(zip(*rows, strict=True))


class PostgresHistory(History):
    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    async def add(self, listings: Sequence[Listing], ttl: float) -> None:
        """Only failures need adding. The other indexes are columns of the records' own rows."""
        if failures := [(each, ttl) for each in listings if each.index is Index.FAILED]:
            await self._calls.call("add_failures", *failure_columns(failures))

    async def drop(self, marks: Sequence[Mark]) -> None:
        failures = [mark for mark in marks if mark.index is Index.FAILED]
        rows = [(m.position.at, m.position.id.encode(), m.key.encode()) for m in failures]
        await self._calls.call_for("drop_failures", rows)

    async def retire(self, arguments: Sequence[tuple[str, int]], ttl: float) -> list[str]:
        rows = [(name.encode(), size) for name, size in arguments]
        found = await self._calls.call_for("retire_arguments", rows, ttl, history.ARGUMENTS_BUDGET)
        return [name.decode() for (name,) in found]

    async def _walk(self, span: IndexQuery) -> Stretch:
        wanted = [*span.words, *span.labels] if span.index is Index.FAILED else span.labels
        patterns = [b"%%%b%%" % re.sub(rb"[\\%_]", rb"\\\g<0>", each) for each in wanted]
        bounds = span.before.at, span.before.id.encode(), span.since
        rows = await self._calls.call(
            "walk_history", span.index.value, *bounds, patterns, span.most, REACH
        )
        marks = [
            Mark(Position(row["sent"], row["id"].decode()), span.index, row["key"].decode())
            for row in rows
        ]
        has_more = len(rows) == span.most or (rows and rows[-1]["is_last"])
        matching = [mark for mark, row in zip(marks, rows, strict=True) if row["matches"]]
        return Stretch(matching, marks[-1].position if has_more else None)

    async def _read(self, keys: list[str], wanted: Sequence[bytes]) -> list[bytes | None]:
        rows = await self._calls.call("read_entries", [key.encode() for key in keys])
        return [body for (body,) in rows]
