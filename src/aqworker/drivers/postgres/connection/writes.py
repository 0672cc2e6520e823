"""Records and messages that are written together, in one statement and so in one commit."""

import asyncio
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.runtime.batching import MAX_BYTES, SMALLEST_HALF, Batcher

Columns = Sequence[Sequence[object]]
"""Rows, as one list for each of a function's array parameters."""

_PUBLISH = "publish"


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
        statement = _statement(*[(function, len(each[0])) for function, each in parts.items()])
        arrays = [
            list(itertools.chain(*column))
            for each in parts.values()
            for column in zip(*each, strict=True)
        ]
        (row,) = await self._postgres.fetch(statement, self._postgres.namespace, *arrays)
        return [row[call.function] for call in calls]


@functools.cache
def _statement(*signatures: tuple[str, int]) -> str:
    places = (f"${number}" for number in itertools.count(2))
    return "SELECT " + ", ".join(
        f"aqworker.{function}($1, {', '.join(itertools.islice(places, arrays))})"
        for function, arrays in signatures
    )
