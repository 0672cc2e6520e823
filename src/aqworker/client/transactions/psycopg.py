"""psycopg 3's connections.

The cursors are made here, since a connection's own factories may change placeholders and rows.
Nothing is prepared, since a pooler may give the next transaction another server connection.
"""

from collections.abc import Callable
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from aqworker.client.transactions.adapter import (
    AsyncAdapter,
    SyncAdapter,
    as_text,
    closed,
    statement,
    unsupported,
)
from aqworker.drivers.transaction import Transaction


def adapt(value: object) -> Transaction:
    if not isinstance(value, psycopg.Connection | psycopg.AsyncConnection):
        raise unsupported(value, "A cursor or a transaction has it as `.connection`")
    if value.closed:
        raise closed()
    is_sync = isinstance(value, psycopg.Connection)
    return PsycopgAdapter(value) if is_sync else AsyncPsycopgAdapter(value)


class PsycopgAdapter(SyncAdapter):
    source: psycopg.Connection[Any]

    def _select(self, expression: str, argument: str) -> str:
        with psycopg.Cursor(self.source, row_factory=tuple_row) as cursor:
            cursor.execute(statement(expression, "%s"), [argument], prepare=False)
            return as_text(cursor.fetchall()[0][0])


class AsyncPsycopgAdapter(AsyncAdapter):
    source: psycopg.AsyncConnection[Any]

    def _watch_transaction(self) -> Callable[[], bool] | None:
        connection, status = self.source, self.source.info.transaction_status
        depth = _open_blocks(connection)
        is_lone_statement = status is TransactionStatus.ACTIVE and connection.autocommit
        if not depth and (status is TransactionStatus.IDLE or is_lone_statement):
            return None
        return lambda: (
            _open_blocks(connection) >= depth
            and connection.info.transaction_status is not TransactionStatus.IDLE
        )

    async def _select(self, expression: str, argument: str) -> str:
        async with self.source.lock:  # a rollback may be next in psycopg's own line
            self._require_open()
        async with psycopg.AsyncCursor(self.source, row_factory=tuple_row) as cursor:
            await cursor.execute(statement(expression, "%s"), [argument], prepare=False)
            return as_text((await cursor.fetchall())[0][0])


def _open_blocks(connection: object) -> int:
    """Count the `transaction()` blocks. That is private to psycopg, so we can do without it."""
    return getattr(connection, "_num_transactions", 0)
