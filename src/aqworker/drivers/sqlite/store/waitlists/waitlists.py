"""The SQLite waitlists as the event loop sees them. Each operation is one transaction."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from sqlite3 import Connection
from typing import TypeVar

from aqworker.drivers.scans import Listed, ScanRequest
from aqworker.drivers.sqlite.connection import steady_clock
from aqworker.drivers.sqlite.connection.connection import SqliteConnection
from aqworker.drivers.sqlite.connection.leases import LeaseRow, SqliteLeases, new_owner
from aqworker.drivers.sqlite.store.waitlists.census import Census
from aqworker.drivers.sqlite.store.waitlists.gates import Gate, gate_name
from aqworker.drivers.sqlite.store.waitlists.jobs import Jobs
from aqworker.drivers.sqlite.store.waitlists.rows import Stage
from aqworker.drivers.sqlite.store.waitlists.taking import Taking
from aqworker.drivers.subscriptions import Unsubscribe
from aqworker.drivers.waitlists import (
    Counts,
    Hold,
    Holdups,
    Sampled,
    Settlement,
    Stored,
    TakeReply,
    TakeRequest,
    Waiter,
    Waitlists,
)
from aqworker.errors import BrokerUnavailable

T = TypeVar("T")


class SqliteWaitlists(Waitlists):
    def __init__(self, connection: SqliteConnection, leases: SqliteLeases, namespace: str) -> None:
        super().__init__()
        self._sqlite = connection
        self._leases = leases
        self._ns = namespace
        self._owner = new_owner()

    async def put(self, waiters: Sequence[Waiter]) -> list[str]:
        return await self._write(lambda jobs: [jobs.put(waiter) for waiter in waiters])

    async def take_lease(self, on_lost: Callable[[], None]) -> None:
        await self._leases.acquire(LeaseRow(self._owner), on_lost)

    async def take(self, request: TakeRequest) -> TakeReply:
        def look(jobs: Jobs) -> TakeReply | None:
            return Taking(jobs, request, self._owner).look() if has_lease(jobs) else None

        def take(jobs: Jobs) -> TakeReply | None:
            return Taking(jobs, request, self._owner).take() if has_lease(jobs) else None

        def has_lease(jobs: Jobs) -> bool:
            query = "SELECT 1 FROM leases WHERE owner = ?"
            return jobs.lines.db.execute(query, [self._owner]).fetchone() is not None

        # Look first, so that idle workers do not queue for the write lock.
        if (reply := await self._look(look) or await self._write(take)) is None:
            raise BrokerUnavailable(f"this worker has no lease in {self._sqlite.url}")
        return reply

    async def held(self) -> list[Hold]:
        query = """
            SELECT job, hold_turn, hold_number FROM keyed_jobs
            WHERE stage = 'held' AND owner = ? AND ns = ?
        """
        # As a write, so that it runs after a `take` whose caller was cancelled.
        return await self._sqlite.write(
            lambda db: [Hold(*row) for row in db.execute(query, (self._owner, self._ns))]
        )

    async def mark_started(self, hold: Hold) -> bool:
        return await self._write(lambda jobs: jobs.mark_started(hold, self._owner))

    async def settle(self, settlements: Sequence[Settlement]) -> list[bool]:
        return await self._write(
            lambda jobs: [jobs.settle(each, self._owner) for each in settlements]
        )

    async def hold_back(self, limit: str, limit_key: str, seconds: float) -> None:
        name = gate_name(self._ns, limit, limit_key)
        await self._write(lambda jobs: Gate(jobs.lines, name).hold_back(seconds))

    async def book_start(self, limit: str, limit_key: str, interval: float) -> float | None:
        name = gate_name(self._ns, limit, limit_key)
        return await self._write(lambda jobs: Gate(jobs.lines, name).book_start(interval))

    async def hurry(self, jobs: Sequence[str]) -> None:
        def hurry(stored: Jobs) -> None:
            for job in jobs:
                stored.hurry(job)

        await self._write(hurry)

    async def hurry_tagged(self, tags: Sequence[str]) -> None:
        while await self._write(lambda jobs: jobs.hurry_tagged(tags)):
            pass

    def watch(self, queue: str, on_change: Callable[[], None]) -> Unsubscribe:
        return self._sqlite.call_on_change(on_change)

    async def count(self, queue: str) -> Counts:
        query = "SELECT stage, jobs FROM keyed_counts WHERE ns = ? AND queue = ?"
        at = Counter[str](dict(await self._sqlite.select(query, (self._ns, queue))))
        return Counts(at[Stage.READY], at[Stage.HELD], at[Stage.DELAYED] + at[Stage.BEHIND])

    async def queues(self) -> set[str]:
        query = "SELECT queue FROM keyed_counts WHERE ns = ?"
        return {queue for (queue,) in await self._sqlite.select(query, [self._ns])}

    async def holdups(self, queue: str) -> Holdups:
        return await self._look(lambda jobs: self._census(jobs, queue).holdups())

    async def sample(self, queue: str, one_in: int) -> list[Sampled]:
        return await self._look(lambda jobs: self._census(jobs, queue).sample(one_in))

    async def purge(self, queue: str) -> list[Stored]:
        while (page := await self._write(lambda jobs: jobs.purge(queue))) is not None:
            if page:
                return page
        return []

    async def _read(self, queue: str, span: ScanRequest) -> list[Listed]:
        return await self._look(lambda jobs: self._census(jobs, queue).read(span))

    def _census(self, jobs: Jobs, queue: str) -> Census:
        return Census(jobs.lines.db, self._ns, queue)

    def _look(self, work: Callable[[Jobs], T]) -> asyncio.Future[T]:
        def read(db: Connection) -> T:
            with db:
                db.execute("BEGIN")  # so that every query sees the same state
                return work(Jobs(db, self._ns, steady_clock.read(db)))

        return self._sqlite.read(read)

    def _write(self, work: Callable[[Jobs], T]) -> asyncio.Future[T]:
        def write(db: Connection) -> T:
            jobs = Jobs(db, self._ns, steady_clock.advance(db))
            jobs.put_back_abandoned()
            return work(jobs)

        return self._sqlite.write(write)
