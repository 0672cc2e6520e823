"""Records and messages that are written together, in one statement and so in one commit."""

import asyncio
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.runtime.batching import MAX_BYTES, SMALLEST_HALF, Batcher

Columns = Sequence[Sequence[object]]
"""Rows, as one list for each of a function's array parameters."""

_PUBLISH = "publish"
_WORTH_FILLING = 20
_SQL_TYPES = {bool: "boolean", bytes: "bytea", float: "float8", int: "bigint", str: "text"}


class _Call(NamedTuple):
    function: str
    columns: Columns


class Writes:
    """Sends one statement at a time, with every call that was made while the last one ran.

    Calls to one function are joined in order, so that it can take all their locks in one order.
    """

    def __init__(self, connection: PostgresConnection) -> None:
        self._postgres = connection
        self._batcher: Batcher[_Call, Any] = Batcher(self._send)

    def submit(self, function: str, columns: Columns, size: int) -> asyncio.Future[Any]:
        """Queue `aqworker.<function>(ns, *columns)`, for rows of about `size` bytes in all.

        The future gives the function's value, which may cover other callers' rows too.
        """
        if function == _PUBLISH and len(columns[0]) >= SMALLEST_HALF:
            # It fills the statement, so that its callers can go on while the next one runs.
            size = MAX_BYTES
        return self._batcher.submit(_Call(function, columns), size)

    async def close(self) -> None:
        await self._batcher.close()

    async def _send(self, calls: list[_Call]) -> list[Any]:
        parts: dict[str, list[Columns]] = {}
        # Messages go last, because a record may have to wait for a lock.
        for function, columns in sorted(calls, key=lambda call: call.function == _PUBLISH):
            parts.setdefault(function, []).append(columns)
        values: list[object] = [self._postgres.namespace]
        selected = []
        for function, each in parts.items():
            arrays = ", ".join([_bind(column, values) for column in _joined(each)])
            selected.append(f"aqworker.{function}($1, {arrays})")
        (row,) = await self._postgres.fetch(f"SELECT {', '.join(selected)}", *values)
        return [row[call.function] for call in calls]


def _joined(parts: list[Columns]) -> Columns:
    if len(parts) == 1:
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
