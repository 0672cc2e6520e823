"""Following rows of the SQLite file."""

import asyncio

from aqworker.drivers.polled_followers import PolledFollowers
from aqworker.drivers.sqlite.connection.connection import SqliteConnection
from aqworker.drivers.subscriptions import Unsubscribe


class RowFollowers(PolledFollowers):
    """`query` takes a namespace and an id, and selects a number that changes with the row."""

    def __init__(self, connection: SqliteConnection, namespace: str, query: str) -> None:
        super().__init__()
        self._sqlite = connection
        self._ns = namespace
        self._query = query

    def _watch(self, event: asyncio.Event) -> Unsubscribe:
        return self._sqlite.watch(event)

    async def _expiries(self, ids: list[str]) -> list[float | None]:
        query, ns = self._query, self._ns
        return await self._sqlite.read(
            lambda db: [(db.execute(query, (ns, id)).fetchone() or [None])[0] for id in ids]
        )
