"""A process's leases in PostgreSQL, as the worker sees them. renewal.py renews them."""

import asyncio
import contextlib
import functools
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import NamedTuple

from aqworker.drivers.liveness.leases import Dependent, RenewedLeases
from aqworker.drivers.liveness.login import Access
from aqworker.drivers.liveness.renewal import PERMIT_LEASES, RenewalReport, RenewalSettings
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.postgres.renewal import LeaseSpec, PostgresRenewer, serve
from aqworker.errors import AqworkerError
from aqworker.runtime.timing import Backoff, spawn, stop


class LeaseRow(NamedTuple):
    owner: str
    topic: str | None = None
    name: str | None = None


class PostgresLeases(RenewedLeases[LeaseSpec]):
    """A lease that has lapsed is taken again, but only after its `on_lost` has been called."""

    _service = f"{serve.__module__}:serve"
    _report_type = RenewalReport[LeaseSpec]
    _own: PostgresRenewer

    def __init__(self, connection: PostgresConnection, duration: float) -> None:
        terms = RenewalSettings.new(connection.url, connection.namespace, duration)
        super().__init__(PostgresRenewer(terms, connection), Access())
        self._postgres = connection
        self._key = (terms.namespace, terms.process)
        self._serials = itertools.count()
        self._taken: dict[LeaseRow, LeaseSpec] = {}
        self._retrying: dict[LeaseRow, asyncio.Task[None]] = {}

    def new_owner(self) -> str:
        return secrets.token_hex(8)

    async def acquire(
        self, row: LeaseRow, on_lost: Callable[[], None] | None = None, for_permits: bool = False
    ) -> None:
        """Safe to repeat. A lease `for_permits` also calls `on_lost` when it may soon end."""
        if row in self._taken:
            return
        await stop(self._retrying.pop(row, None))
        if on_lost and self.terms.provider and not self._access.asked_at:
            await self._ask_provider()
        dependent = on_lost and (Dependent(on_lost, on_lost) if for_permits else Dependent(on_lost))
        await self._take(row, self.terms.lease * (PERMIT_LEASES if for_permits else 1), dependent)

    async def release(self, row: LeaseRow) -> None:
        """The lease's messages go back to their queues, with no crash counted. Does not raise."""
        await stop(self._retrying.pop(row, None))
        if lease := self._taken.pop(row, None):
            self.forget(lease)
        end = functools.partial(self._end, row)
        try:
            await end()
        except AqworkerError:  # it would not run out, since one pulse renews all our leases
            self._retrying[row] = spawn(self._retry(row, end))

    async def members(self, topic: str) -> dict[str, str]:
        query = "SELECT * FROM aqworker.members($1, $2)"
        return dict(await self._postgres.fetch(query, self.terms.namespace, topic))

    async def close(self) -> None:
        self._taken.clear()
        await stop(*self._retrying.values())
        await super().close()
        await self._own.pause()

    async def _take(self, row: LeaseRow, duration: float, dependent: Dependent | None) -> None:
        # A little short, so that jitter does not cost the judge a whole further tick.
        grace = timedelta(seconds=self.terms.grace - self.terms.tick / 4)
        statement = "SELECT aqworker.take_lease($1, $2, $3, $4, $5, $6, $7)"
        await self._postgres.fetch(statement, *self._key, grace, *row, timedelta(seconds=duration))
        if lapsed := self._taken.get(row):
            self._held.pop(lapsed, None)
        self._taken[row] = lease = LeaseSpec(row.owner, duration, next(self._serials))
        await self.keep(lease, dependent)

    async def _end(self, row: LeaseRow) -> None:
        statement = "SELECT aqworker.end_leases($1, $2, $3, false)"
        await self._postgres.fetch(statement, *self._key, [row.owner])

    def _on_report(self, report: RenewalReport[LeaseSpec]) -> None:
        if report.is_crowded_out:
            self._postgres.make_room()
        super()._on_report(report)

    def _on_lapses(self, leases: list[LeaseSpec]) -> None:
        lapsed = {
            row: lease
            for row, lease in self._taken.items()
            if lease in leases and row not in self._retrying
        }
        leases.clear()
        super()._on_lapses(list(lapsed.values()))
        for row, lease in lapsed.items():
            take = functools.partial(self._take, row, lease.duration, self._held[lease])
            self._retrying[row] = spawn(self._retry(row, take))

    async def _retry(self, row: LeaseRow, change: Callable[[], Awaitable[None]]) -> None:
        async for _ in Backoff(self.terms.interval):
            with contextlib.suppress(AqworkerError):
                await change()
                break
        self._retrying.pop(row, None)

    async def _refresh_login(self) -> None:
        asked_at, login = time.monotonic(), await self._postgres.url.login()
        self._access.update(Access(login, asked_at))
