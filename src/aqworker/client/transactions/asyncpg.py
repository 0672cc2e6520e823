"""asyncpg's connections, its own or from a pool."""

from collections.abc import Callable
from typing import Any

import asyncpg

from aqworker.client.transactions.adapter import AsyncAdapter, closed, statement, unsupported
from aqworker.drivers.transaction import Transaction


def adapt(value: object) -> Transaction:
    if not isinstance(value, asyncpg.Connection):  # a pool's proxy passes for one
        raise unsupported(
            value,
            "Pass the connection, as in `async with pool.acquire() as connection, "
            "connection.transaction():`",
        )
    try:
        is_closed = value.is_closed()
    except asyncpg.InterfaceError:  # it is back in its pool
        is_closed = True
    if is_closed:
        raise closed()
    return AsyncpgAdapter(value)


class AsyncpgAdapter(AsyncAdapter):
    source: Any

    def _watch_transaction(self) -> Callable[[], bool] | None:
        connection = self.source
        if not connection.is_in_transaction():
            return None
        block = _block_of(connection)
        return lambda: connection.is_in_transaction() and _block_of(connection) is block

    async def _select(self, expression: str, argument: str) -> str:
        value: str = await self.source.fetchval(statement(expression, "$1"), argument)
        return value


def _block_of(connection: object) -> object:
    """Tells one transaction from the next. It is private to asyncpg, so we can do without it."""
    return getattr(connection, "_top_xact", None)
