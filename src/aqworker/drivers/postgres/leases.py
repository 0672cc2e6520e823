"""A process's leases in PostgreSQL."""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from aqworker.drivers.broker import LeaseHealth
from aqworker.drivers.postgres.connection.connection import PostgresConnection


class LeaseRow(NamedTuple):
    owner: str
    topic: str | None = None
    name: str | None = None


class PostgresLeases:
    def __init__(self, connection: PostgresConnection, duration: float) -> None:
        self.lease_health = LeaseHealth()
        self._postgres = connection
        self._duration = duration

    def new_owner(self) -> str:
        return secrets.token_hex(8)

    async def acquire(self, lease: LeaseRow, on_lost: Callable[[], None] | None = None) -> None:
        statement = """
            INSERT INTO aqworker.leases (ns, owner, topic, name, expires)
            VALUES ($1, $2, $3, $4, 'infinity') ON CONFLICT DO NOTHING
        """
        await self._postgres.fetch(statement, self._postgres.namespace, *lease)

    async def release(self, lease: LeaseRow) -> None:
        """The lease's messages go back to their queues, with no crash counted."""
        await self._postgres.fetch("DELETE FROM aqworker.leases WHERE owner = $1", lease.owner)

    async def members(self, topic: str) -> dict[str, str]:
        query = "SELECT owner, name FROM aqworker.leases WHERE ns = $1 AND topic = $2"
        return dict(await self._postgres.fetch(query, self._postgres.namespace, topic))

    async def close(self) -> None:
        pass
