"""psycopg2's connections."""

from typing import Any

from psycopg2 import extensions  # type: ignore[import-untyped]

from aqworker.client.transactions.adapter import (
    SyncAdapter,
    as_text,
    closed,
    statement,
    unsupported,
)
from aqworker.drivers.transaction import Transaction


def adapt(value: object) -> Transaction:
    if not isinstance(value, extensions.connection):
        raise unsupported(value, "Pass `cursor.connection`, or what `pool.getconn()` returned")
    if value.closed:
        raise closed()
    if value.async_:
        raise ValueError("cannot be in psycopg2's asynchronous mode. Use asyncpg or psycopg 3")
    return Psycopg2Adapter(value)


class Psycopg2Adapter(SyncAdapter):
    source: Any

    def _select(self, expression: str, argument: str) -> str:
        # A plain cursor, since the connection's own kind may return rows as dicts.
        with self.source.cursor(cursor_factory=extensions.cursor) as cursor:
            cursor.execute(statement(expression, "%s"), [argument])
            return as_text(cursor.fetchone()[0])
