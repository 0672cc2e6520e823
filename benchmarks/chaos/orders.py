"""The application's table, which alone says whether a sender's transaction committed."""

import asyncio
import contextlib
import enum
from dataclasses import dataclass

import psycopg

from aqworker import BrokerUnavailable, JobState
from benchmarks.chaos import tasks
from tests.support.waiting import lines, until

SENDER = "sender"
"""The application_name of the senders' own connections."""

_TABLE = """
CREATE TABLE orders (number bigint, job text, expected bigint, seen boolean DEFAULT false);
CREATE INDEX ON orders (number) WHERE NOT seen
"""
_WATCHED_AT_ONCE = 100


class Mistake(enum.StrEnum):
    NO_TRANSACTION = "no-transaction"
    """The task is enqueued outside the order's transaction."""
    NO_TASK = "no-task"
    """The task is rolled back, and its order is not."""


@dataclass
class OrderFindings:
    committed: int
    rolled_back: int
    ghosts: list[int]
    """Orders that were rolled back, and whose task ran."""
    unknown: list[str]
    """Jobs that read as UNKNOWN after their order had committed."""

    @property
    def sound(self):
        return not self.ghosts and not self.unknown


class Orders:
    def __init__(self, server, ledger):
        self._server, self._ledger = server, ledger
        self._unknown = set()
        server.call(_TABLE)

    @contextlib.asynccontextmanager
    async def watched(self):
        """Read each job from its commit until it starts, which takes in its move to the broker."""
        watching = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            watching.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await watching

    async def close(self, patience):
        """Once the senders are dead, hand the ledger the job of every committed order."""
        # A dead sender's COMMIT may still be on its way.
        sessions = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
        await until(
            lambda: not self._server.call(f"{sessions} WHERE application_name = %s", SENDER)
        )
        rows = self._server.call("SELECT job, expected FROM orders")
        for job, expected in rows:
            self._ledger.expect(job, expected)
        # A dead relay's rows are published again, and a second run must come before the count.
        async with asyncio.timeout(patience + 60):
            while await self._call("SELECT 1 FROM aqworker.outbox LIMIT 1"):
                await asyncio.sleep(0.2)
        for start in range(0, len(rows), _WATCHED_AT_ONCE):
            await self._still_pending([job for job, _ in rows[start : start + _WATCHED_AT_ONCE]])

    def check(self):
        committed = {number for (number,) in self._server.call("SELECT number FROM orders")}
        offered = set(map(int, lines(tasks.offers_beside(self._ledger.journal))))
        shipped = {start.order for start in self._ledger.starts() if start.order}
        ghosts, unknown = sorted(shipped - committed), sorted(self._unknown)
        return OrderFindings(len(committed), len(offered - committed), ghosts, unknown)

    async def _watch(self):
        jobs = []
        while True:
            with contextlib.suppress(psycopg.Error, BrokerUnavailable):
                rows = await self._call(
                    "UPDATE orders SET seen = true WHERE NOT seen RETURNING job"
                )
                jobs += [job for (job,) in rows]
                jobs = await self._still_pending(jobs[-_WATCHED_AT_ONCE:])
            await asyncio.sleep(0.03)

    async def _still_pending(self, jobs):
        reads = [asyncio.ensure_future(tasks.app.job(job).status()) for job in jobs]
        await asyncio.gather(*reads, return_exceptions=True)
        states = {job: read.result().state for job, read in zip(jobs, reads, strict=True)}
        self._unknown |= {job for job, state in states.items() if state == JobState.UNKNOWN}
        return [job for job, state in states.items() if state == JobState.PENDING]

    def _call(self, statement):
        return asyncio.to_thread(self._server.call, statement)
