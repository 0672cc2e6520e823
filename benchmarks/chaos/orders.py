"""Reads the application's table of orders, to learn which transactions committed."""

import asyncio
import contextlib
import enum
import time
from pathlib import Path

import psycopg

from aqworker import BrokerUnavailable, JobState
from benchmarks.chaos import tasks
from benchmarks.chaos.evidence import Promise
from benchmarks.chaos.ledger import patiently
from tests.support.waiting import lines, until

SENDER = "sender"
"""The application_name of the senders' own connections."""

_TABLE = """
CREATE TABLE orders (number int8, job text, expected int8, due float8, seen bool DEFAULT false);
CREATE INDEX ON orders (number) WHERE NOT seen
"""
_NEW_ORDERS = "UPDATE orders SET seen = true WHERE NOT seen RETURNING job"
_IN_OUTBOX = "SELECT job, sequence, takes, available::text FROM aqworker.outbox ORDER BY id LIMIT 3"
_WATCHED_AT_ONCE = 100


class Mistake(enum.StrEnum):
    NO_TRANSACTION = "no-transaction"
    """The task is enqueued outside the order's transaction."""
    NO_TASK = "no-task"
    """The task is rolled back, and its order is not."""


def offers_beside(trace):
    """The file of the orders whose task was enqueued, whether or not they then committed."""
    return Path(trace).with_name("offers")


class OrderTable:
    def __init__(self, server, ledger):
        self._server, self._ledger = server, ledger
        self._orders = ledger.evidence.orders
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
        rows = await self._call("SELECT number, job, expected, due FROM orders")
        for order, job, expected, due in rows:
            self._orders.committed.setdefault(order, []).append(job)
            self._ledger.expect(Promise(job, expected, "in a transaction", due))
        offered = set(map(int, lines(offers_beside(self._ledger.trace.path))))
        self._orders.rolled_back = offered - self._orders.committed.keys()
        # A dead relay's rows are published again, and a second run must come before the count.
        deadline = time.monotonic() + patience + 60
        while (stuck := await self._call(_IN_OUTBOX)) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        self._ledger.evidence.leftovers += [f"still in the outbox: {row}" for row in stuck]
        for start in range(0, len(rows), _WATCHED_AT_ONCE):
            jobs = [row[1] for row in rows[start : start + _WATCHED_AT_ONCE]]
            await patiently(self._still_pending, jobs)

    async def _watch(self):
        jobs, connect = [], psycopg.AsyncConnection.connect
        while True:
            with contextlib.suppress(psycopg.Error, BrokerUnavailable):
                async with await connect(self._server.url, autocommit=True) as connection:
                    while True:
                        jobs += [job async for (job,) in await connection.execute(_NEW_ORDERS)]
                        jobs = await self._still_pending(jobs[-_WATCHED_AT_ONCE:])
                        await asyncio.sleep(0.05)
            await asyncio.sleep(0.2)

    async def _still_pending(self, jobs):
        reads = [asyncio.ensure_future(tasks.app.job(job).status()) for job in jobs]
        await asyncio.gather(*reads, return_exceptions=True)
        states = {job: read.result().state for job, read in zip(jobs, reads, strict=True)}
        self._orders.unknown |= {job for job, state in states.items() if state == JobState.UNKNOWN}
        return [job for job, state in states.items() if state == JobState.PENDING]

    def _call(self, statement):
        return asyncio.to_thread(self._server.call, statement)
