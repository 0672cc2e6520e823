"""Calls to the store's SQL functions, which take the namespace and an array for each column.

Ids and the names of queues go as bytes, since they may have a zero byte and text may not.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.errors import PermanentRefusal
from aqworker.runtime.batching import Batcher, in_batches

Row = tuple[object, ...]


class Calls:
    def __init__(self, connection: PostgresConnection) -> None:
        self._postgres = connection
        self._batchers: dict[str, Batcher[Row, Any]] = {}

    async def call(self, function: str, *values: object) -> list[Any]:
        """Return the rows of `aqworker.<function>(namespace, *values)`."""
        places = "".join(f", ${number + 2}" for number in range(len(values)))
        statement = f"SELECT * FROM aqworker.{function}($1{places})"
        return await self._postgres.fetch(statement, self._postgres.namespace, *values)

    async def call_for(self, function: str, rows: Sequence[Row], *values: object) -> list[Any]:
        """Like `call`, with the columns of any number of rows before `values`."""
        found = []
        for batch in in_batches(rows):
            columns = zip(*batch, strict=True)
            found += await self.call(function, *columns, *values)
        return found

    def ask(self, function: str, *row: object, size: int = 0) -> asyncio.Future[Any]:
        """Return a function's answer for one row. Concurrent callers share a statement.

        The function returns a row for each of its first rows, and is called again for the rest.
        """
        return self._submit(function, row, size, has_answers=True)

    def tell(self, function: str, *row: object, size: int = 0) -> asyncio.Future[Any]:
        """Like `ask`, for a function that returns nothing."""
        return self._submit(function, row, size, has_answers=False)

    async def close(self) -> None:
        for batcher in list(self._batchers.values()):
            await batcher.close()

    def _submit(self, function: str, row: Row, size: int, has_answers: bool) -> asyncio.Future[Any]:
        if function not in self._batchers:
            self._batchers[function] = Batcher(lambda rows: self._send(function, rows, has_answers))
        return self._batchers[function].submit(row, size)

    async def _send(self, function: str, rows: list[Row], has_answers: bool) -> list[Any]:
        answers: list[Any] = []
        most = len(rows)
        while part := rows[len(answers) : len(answers) + most]:
            try:
                found = await self.call_for(function, part)
            except PermanentRefusal as refusal:
                if len(part) == 1:
                    answers.append(refusal)
                most = 1  # so that one caller's row does not fail the others
            else:
                answers += found if has_answers else [None] * len(part)
        return answers
