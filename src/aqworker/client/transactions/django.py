"""Django's connections: `django.db.connection`, `connections[alias]`, or an alias."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from django import db
from django.db.backends.base.base import BaseDatabaseWrapper

from aqworker.client.portal import waiting_caller
from aqworker.client.transactions.adapter import (
    SyncAdapter,
    as_text,
    invalid,
    not_postgres,
    statement,
    unsupported,
)
from aqworker.drivers.transaction import Transaction

T = TypeVar("T")


def adapt(value: object) -> Transaction:
    if value is db.connection:
        return DjangoAdapter(sys.intern(db.DEFAULT_DB_ALIAS))  # the settings may not be there yet
    if isinstance(value, str):
        if value not in db.connections:
            aliases = ", ".join(map(repr, db.connections))
            raise ValueError(f"is text that names none of Django's DATABASES. Pass {aliases}")
        return DjangoAdapter(sys.intern(value.encode().decode()))  # equal aliases are one source
    if not isinstance(value, BaseDatabaseWrapper):
        raise unsupported(value, "Pass `django.db.connection`, inside `transaction.atomic()`")
    return DjangoAdapter(value)


class DjangoAdapter(SyncAdapter):
    @property
    def connection(self) -> Any:
        """An alias means another connection in each thread, so read this only inside `run`."""
        return db.connections[self.source] if isinstance(self.source, str) else self.source

    async def run(self, function: Callable[[], T]) -> T:
        if waiting_caller.get() is None:
            raise invalid(
                "is Django's connection, which has no transactions in async code. Put "
                "`transaction.atomic()` and `enqueue_sync()` in a plain function, and await that "
                "through `sync_to_async`"
            )
        return await super().run(function)

    def _select(self, expression: str, argument: str) -> str:
        connection = self.connection
        if connection.vendor != "postgresql":
            raise not_postgres(connection.vendor)
        with connection.cursor() as cursor:
            cursor.execute(statement(expression, "%s"), [argument])
            return as_text(cursor.fetchone()[0])
