"""A pool of connections, on which every statement is a transaction of its own."""

import asyncio
from collections.abc import Callable
from typing import Any

import asyncpg

from aqworker.config.urls import Url
from aqworker.drivers.postgres.schema.migrations import migrate
from aqworker.errors import BrokerUnavailable
from aqworker.runtime.timing import Deadline


class PostgresConnection:
    """No transaction spans two round trips, so a blocked event loop never holds a lock."""

    def __init__(self, url: Url, namespace: str, timeout: float) -> None:
        self.url = url
        self.namespace = namespace
        self._timeout = timeout
        self._idle: list[asyncpg.Connection] = []
        self._room = asyncio.Semaphore(4)
        self._watchers: dict[str, set[asyncio.Event]] = {}

    async def connect(self) -> None:
        """Reach the server now, and create or check the schema."""
        await self.fetch("SELECT 1")

    async def fetch(self, statement: str, *values: object) -> list[Any]:
        """Run one statement and return its rows. Raises only aqworker's own errors."""
        try:
            async with Deadline(self._timeout), self._room:
                connection = self._idle.pop() if self._idle else await self._open()
                try:
                    rows = await connection.fetch(statement, *values)
                except BaseException:
                    connection.terminate()
                    raise
                self._idle.append(connection)
                return rows
        except (OSError, asyncpg.PostgresConnectionError, asyncpg.InterfaceError) as error:
            raise BrokerUnavailable(f"{self.url}: {error}", outcome_unknown=True) from None

    async def value(self, statement: str, *values: object) -> Any:
        """Like `fetch`, for the first column of the first row, or None."""
        rows = await self.fetch(statement, *values)
        return rows[0][0] if rows else None

    def ring(self, topic: str) -> None:
        """Wake a topic's watchers in every process, soon. Call it after a change has committed."""
        for event in self._watchers.get(topic, ()):
            event.set()

    def watch(self, topic: str, event: asyncio.Event) -> Callable[[], None]:
        """Set `event` when a topic is rung, until the returned function is called.

        A ring can be lost, so a watcher also looks every `poll_interval` seconds.
        """
        self._watchers.setdefault(topic, set()).add(event)
        return lambda: self._watchers[topic].discard(event)

    @property
    def poll_interval(self) -> float:
        """Short while rings cannot be heard, as behind a pooler, and longer while they can."""
        return 0.05

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().terminate()

    async def _open(self) -> asyncpg.Connection:
        connection: asyncpg.Connection = await asyncpg.connect(self.url.address)
        await migrate(connection)
        return connection
