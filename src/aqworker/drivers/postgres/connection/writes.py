"""Records and messages that are written together, in one statement and so in one commit."""

import asyncio
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.runtime.batching import MAX_BYTES, SMALLEST_HALF, Batcher

Columns = Sequence[Sequence[object]]
"""Rows, as one list for each of a function's array parameters."""

_FUNCTIONS = ("write", "add_failures", "publish")
"""Messages go last, because a record may have to wait for a lock."""
_WORTH_FILLING = 20
_SQL_TYPES = {bool: "boolean", bytes: "bytea", float: "float8", int: "bigint", str: "text"}
_ENQUEUE_ONE = """
    WITH record AS (
        INSERT INTO aqworker.entries
            (ns, key, token, step, final, expires, sweep_at, body, sent, listed)
        VALUES ($1, $2, $3, $4, $5, aqworker.expiry(now(), $6), aqworker.sweep_time(now(), $6), $7,
                nullif($8::bigint, -1), nullif($9::text, ''))
        ON CONFLICT DO NOTHING RETURNING 1
    )
    INSERT INTO aqworker.messages (ns, queue, track, due, body)
    SELECT $1, $10, $11, clock_timestamp() + $12 * interval '1 second', $13 FROM record RETURNING 1
"""
"""A lone enqueue, without the cost of arrays and functions. It does nothing if its id is known."""


class _Rows(NamedTuple):
    """The arguments of each of _FUNCTIONS."""

    entries: Columns = ()
    failures: Columns = ()
    messages: Columns = ()


class Writes:
    """Sends one statement at a time, with all the rows that came while the last one ran."""

    def __init__(self, connection: PostgresConnection) -> None:
        self._postgres = connection
        self._batcher: Batcher[_Rows, None] = Batcher(self._send)

    def write(self, entries: Columns, size: int, failures: Columns = ()) -> asyncio.Future[None]:
        """Queue the arguments of `write` and `add_failures`, which have about `size` bytes."""
        return self._batcher.submit(_Rows(entries, failures), size)

    def publish(self, messages: Columns, size: int) -> asyncio.Future[None]:
        """Like `write`, for `aqworker.publish`."""
        # Many messages fill the statement, so that their callers can go on while the next one runs.
        is_full = len(messages[0]) >= SMALLEST_HALF
        return self._batcher.submit(_Rows((), (), messages), MAX_BYTES if is_full else size)

    async def close(self) -> None:
        await self._batcher.close()

    async def _send(self, batch: list[_Rows]) -> list[None]:
        entries, failures, messages = map(_joined, zip(*batch, strict=True))
        values: list[object] = [self._postgres.namespace]
        if entries and messages and len(entries[0]) == len(messages[0]) == 1 and not failures:
            row = itertools.chain(values, *entries, *messages)
            if await self._postgres.fetch(_ENQUEUE_ONE, *row):
                return [None] * len(batch)
        calls = [
            f"aqworker.{function}($1, {', '.join([_bind(each, values) for each in columns])})"
            for function, columns in zip(_FUNCTIONS, (entries, failures, messages), strict=True)
            if columns
        ]
        await self._postgres.fetch(f"SELECT {', '.join(calls)}", *values)
        return [None] * len(batch)


def _joined(parts: Sequence[Columns]) -> Columns:
    if len(parts := list(filter(None, parts))) == 1:
        return parts[0]
    return [list(itertools.chain(*column)) for column in zip(*parts, strict=True)]


def _bind(column: Sequence[object], values: list[object]) -> str:
    """Add an array to a statement's values, and return the SQL that stands for it.

    asyncpg is slow to encode arrays, and most columns of a batch repeat one value.
    """
    place, size = len(values) + 1, len(column)
    kind = size and _SQL_TYPES.get(type(column[0]))
    if kind and size == 1:
        values.append(column[0])
        return f"ARRAY[${place}::{kind}]"
    if kind and size >= _WORTH_FILLING and column.count(column[0]) == size:
        values += column[0], size
        return f"array_fill(${place}::{kind}, ARRAY[${place + 1}::integer])"
    values.append(column)
    return f"${place}"
