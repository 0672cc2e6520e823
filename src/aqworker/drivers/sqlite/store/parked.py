"""The table `waiters`, in which jobs used to wait under a Limit."""

from collections.abc import Sequence

from aqworker.drivers.parked import PARKED_PAGE, ParkedJob, ParkedJobs
from aqworker.drivers.sqlite.connection.connection import SqliteConnection


class SqliteParkedJobs(ParkedJobs):
    def __init__(self, connection: SqliteConnection, namespace: str) -> None:
        self._sqlite = connection
        self._ns = namespace

    async def exist(self) -> bool:
        query = "SELECT 1 FROM waiters WHERE ns = ? LIMIT 1"
        return bool(await self._sqlite.select(query, [self._ns]))

    async def count(self, queue: str) -> int:
        query = "SELECT count(*) FROM waiters WHERE ns = ? AND queue = ?"
        return int((await self._sqlite.select(query, (self._ns, queue)))[0][0])

    async def first(self) -> list[ParkedJob]:
        query = """
            SELECT key, ticket, queue, payload FROM waiters
            WHERE ns = ? ORDER BY key, rank, rowid LIMIT ?
        """
        rows = await self._sqlite.select(query, (self._ns, PARKED_PAGE))
        return [ParkedJob(*row) for row in rows]

    async def remove(self, jobs: Sequence[ParkedJob]) -> None:
        statement = "DELETE FROM waiters WHERE ns = ? AND ticket = ?"
        await self._sqlite.execute(statement, *[(self._ns, job.ticket) for job in jobs])
