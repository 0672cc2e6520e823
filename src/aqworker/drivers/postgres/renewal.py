"""Renewing a process's leases in PostgreSQL, and evicting the processes that have died.

The session that carries the pulses shows that the process is connected. A pooler hides the end of
a session, so behind one a lease ends only when it is given up or runs out.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Collection
from datetime import timedelta

from msgspec import Struct

from aqworker.drivers.liveness.login import Access
from aqworker.drivers.liveness.renewal import (
    PERMIT_LEASES,
    Orders,
    RenewalSettings,
    Renewer,
    is_idle,
    renew_for_worker,
)
from aqworker.drivers.postgres.connection.dialer import Dialer
from aqworker.drivers.postgres.connection.pool import Pool
from aqworker.errors import AqworkerError, ServerDown, TooManyConnections
from aqworker.runtime.timing import Deadline, spawn, stop

_JUDGES = 8
"""About how many processes check on the others at each tick, however many there are."""

_PULSE = "SELECT aqworker.pulse($1, $2, $3, $4, $5)"
_PULSE_AND_JUDGE = f"""
    {_PULSE},
    ARRAY(SELECT DISTINCT process FROM aqworker.troubled_leases($1, $2, $5)),
    (SELECT count(DISTINCT process) FROM aqworker.leases WHERE ns = $1)
"""


class LeaseSpec(Struct, frozen=True):
    owner: str
    duration: float
    serial: int
    """Raised each time that the lease is taken, so that old news of a lapse is not news again."""


class PostgresRenewer(Renewer[LeaseSpec]):
    """With a `session` of its own, it also lets the server see when this process ends."""

    def __init__(self, terms: RenewalSettings, spare: Pool, session: Pool | None = None) -> None:
        super().__init__(terms)
        self.report.connected = False
        self._spare = spare
        self._session = session
        self._shows_session = False
        self._key = (terms.namespace, terms.process)
        self._steady = timedelta(seconds=terms.steady)
        self._processes = 1
        self._pulsing: asyncio.Task[None] | None = None
        self._evicting: asyncio.Task[None] | None = None

    async def tick(self) -> None:
        """A slow pulse is left to wait, while a spare connection tries too.

        To hang up would make an outage look like a death, and would lose our place in the queue of
        a busy pooler. But if the spare gets through first, the network has lost the slow one.
        """
        if self._pulsing is None or self._pulsing.done():
            self._pulsing = spawn(self._pulse_on_session())
            await asyncio.wait([self._pulsing], timeout=self.terms.timeout)
        if not self._pulsing.done() and await self._pulse_on_spare():
            await stop(self._pulsing)

    async def leave(self, leases: Collection[LeaseSpec]) -> None:
        with contextlib.suppress(AqworkerError, TimeoutError):
            async with Deadline(self.terms.timeout):
                await self.pause()
                statement = "SELECT aqworker.end_process($1, $2)"
                await (self._session or self._spare).fetch(statement, *self._key)

    async def pause(self) -> None:
        await stop(self._pulsing, self._evicting)

    async def close(self) -> None:
        await self._spare.close()
        if self._session is not None:
            await self._session.close()

    async def _pulse_on_session(self) -> None:
        is_confirmed = False
        try:
            if self._session is not None and not self.report.connected:
                await self._session.connect()
                self._shows_session = self._session.is_direct
            await self._pulse(self._session or self._spare, self._shows_session)
            is_confirmed, self.report.is_crowded_out = True, False
        except AqworkerError as error:
            self.report.is_crowded_out = isinstance(error, TooManyConnections)
            self._note(error)
        finally:
            if is_confirmed or self._shows_session:
                self.report.connected = is_confirmed

    async def _pulse_on_spare(self) -> bool:
        if self._session is not None:
            self._spare.drop()  # whatever has silenced the session has silenced an idle spare too
        try:
            async with Deadline(self.terms.timeout):
                await self._pulse(self._spare, shows_session=False)
        except TimeoutError:
            self.report.error = f"{self.terms.url}: no answer within {self.terms.timeout:g} s"
        except AqworkerError as error:
            self._note(error)
        else:
            return True
        return False

    async def _pulse(self, postgres: Pool, shows_session: bool) -> None:
        began, leases, report = time.monotonic(), self.leases, self.report
        is_due, is_judge = self.is_due(began), random.random() * self._processes < _JUDGES
        statement = _PULSE_AND_JUDGE if is_judge else _PULSE
        (row,) = await postgres.fetch(statement, *self._key, is_due, shows_session, self._steady)
        report.error, report.pulsed_at = None, max(began, report.pulsed_at)
        if is_due:
            report.renewed_at = max(began, report.renewed_at)
        report.lapsed += [
            each for each in leases if each.owner not in row[0] and each not in report.lapsed
        ]
        if is_judge:
            _, troubled, self._processes = row
            if troubled and is_idle(self._evicting):
                self._evicting = spawn(self._evict(troubled))

    async def _evict(self, processes: list[str]) -> None:
        """Apart from the pulses, which must not wait while many messages are released."""
        statement = "SELECT aqworker.evict($1, $2, $3, $4)"
        for process in processes:
            with contextlib.suppress(AqworkerError):  # the next pulse names it again
                values = (*self._key, self._steady, process)
                try:
                    await self._spare.fetch(statement, *values)
                except TooManyConnections:
                    await (self._session or self._spare).fetch(statement, *values)

    def _note(self, error: AqworkerError) -> None:
        self.report.error = str(error)
        if isinstance(error, ServerDown):
            self.report.down_at = time.monotonic()


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, request: bytes) -> None:
    def make_renewer(terms: RenewalSettings, access: Access) -> PostgresRenewer:
        dialer = Dialer(terms.url_with(access), timeout=PERMIT_LEASES * terms.lease)
        return PostgresRenewer(terms, spare=Pool(dialer), session=Pool(dialer))

    await renew_for_worker(reader, writer, request, Orders[LeaseSpec], make_renewer)
