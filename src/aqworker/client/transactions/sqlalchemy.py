"""SQLAlchemy's sessions and connections.

A statement always goes through SQLAlchemy's `Connection`. The driver's connection beneath it may
not have begun the transaction yet, and would commit the statement at once.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import Connection, table, text, update
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, scoped_session

from aqworker.client.transactions.adapter import (
    AsyncAdapter,
    SyncAdapter,
    as_text,
    closed,
    invalid,
    not_postgres,
    statement,
    unsupported,
)
from aqworker.drivers.transaction import Transaction

T = TypeVar("T")

_A_WRITE = update(table("aqworker"))
"""Never run. A session that sends reads to a replica sees this, and chooses the primary."""


def adapt(value: Any) -> Transaction:
    if isinstance(value, Connection) and value.closed:
        raise closed()
    if isinstance(value, Connection | Session | scoped_session):
        return SqlalchemyAdapter(value)
    if aio := sys.modules.get("sqlalchemy.ext.asyncio"):  # importing it would need greenlet
        if isinstance(value, aio.AsyncConnection) and (not value.sync_connection or value.closed):
            raise closed()
        if isinstance(value, aio.AsyncConnection | aio.AsyncSession | aio.async_scoped_session):
            return AsyncSqlalchemyAdapter(value)
    raise unsupported(
        value,
        "Pass the one that writes your data, as in `with Session(engine) as session, "
        "session.begin():` or `with engine.begin() as connection:`",
    )


class SqlalchemyAdapter(SyncAdapter):
    source: Connection | Session | scoped_session[Session]

    async def apply(self, function: Callable[[Connection | Session], T]) -> T:
        """Call `function` with the session or connection, where it may use that."""
        return await self.run(lambda: function(self._target()))

    def _target(self) -> Connection | Session:
        """A scoped session is another session in each thread."""
        return self.source() if isinstance(self.source, scoped_session) else self.source

    def _select(self, expression: str, argument: str) -> str:
        return _select(self._target(), expression, argument)


class AsyncSqlalchemyAdapter(AsyncAdapter):
    source: Any

    async def apply(self, function: Callable[[Connection | Session], T]) -> T:
        """Call `function` with the blocking session or connection that the async one wraps."""
        self._require_open()
        result: T = await self._target().run_sync(function)
        return result

    def _target(self) -> Any:
        if (registry := getattr(self.source, "registry", None)) is None:
            return self.source
        if not registry.has():  # nothing would ever commit a session that was made for us
            raise invalid(
                "is an async_scoped_session that has no session in this asyncio task. "
                "Pass the session itself, which you get by calling the async_scoped_session"
            )
        return registry()

    def _watch_transaction(self) -> Callable[[], bool] | None:
        target = self._target()
        inner = target.sync_session if hasattr(target, "sync_session") else target.sync_connection
        block = inner.get_nested_transaction() or inner.get_transaction()
        # One that has failed is left to SQLAlchemy, whose error says why.
        return (lambda: block.is_active) if block is not None and block.is_active else None

    async def _select(self, expression: str, argument: str) -> str:
        value: str = await self._target().run_sync(_select, expression, argument)
        return value


def connection_of(target: Connection | Session) -> Connection:
    """Return the connection to write on. Unlike `Session.execute`, this flushes nothing."""
    if isinstance(target, Connection):
        return target
    try:
        bind = target.get_bind(mapper=None, clause=_A_WRITE)
    except UnboundExecutionError:
        raise invalid(
            "is a session with no default bind. Pass the connection that writes your data: "
            "`session.connection(bind_arguments={'mapper': YourModel})`"
        ) from None
    connection = target.connection(bind_arguments={"bind": bind})
    # zope.sqlalchemy, which Pyramid uses, rolls back a session in which it has seen no write.
    zope = sys.modules.get("zope.sqlalchemy.datamanager")
    if zope and target in getattr(zope, "_SESSION_STATE", ()):
        zope.mark_changed(target)
    return connection


def _select(target: Connection | Session, expression: str, argument: str) -> str:
    connection = connection_of(target)
    if connection.dialect.name != "postgresql":
        raise not_postgres(connection.dialect.name)
    query = text(statement(expression, ":argument"))
    return as_text(connection.execute(query, {"argument": argument}).scalar_one())
