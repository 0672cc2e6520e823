"""Gates in PostgreSQL. 33_gates.sql and 34_paces.sql have their logic."""

import itertools
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from aqworker.drivers.gates import Gate, Gates, Ticket, Turn, Waiter
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.postgres.floor import Floor
from aqworker.drivers.postgres.leases import LeaseRow, PostgresLeases
from aqworker.drivers.postgres.store.calls import Calls
from aqworker.errors import BrokerUnavailable
from aqworker.runtime.batching import MAX_BYTES, MAX_ITEMS


class PostgresGates(Gates):
    def __init__(
        self, connection: PostgresConnection, calls: Calls, leases: PostgresLeases
    ) -> None:
        self.lease_health = leases.lease_health
        self._postgres = connection
        self._calls = calls
        self._leases = leases
        self._owner = leases.new_owner()
        self._due = Floor(datetime.fromtimestamp(0, UTC))

    async def take_lease(self, on_lost: Callable[[], None]) -> None:
        await self._leases.acquire(LeaseRow(self._owner), on_lost, for_permits=True)

    async def acquire(self, gate: Gate, holder: str, ticket: Ticket | None) -> bool:
        waiter = _columns(ticket) if ticket else (None, None)
        row = (*gate, self._owner, holder.encode(), *waiter)
        (granted,) = await self._calls.ask("acquire_permits", *row)
        if granted is None:
            raise BrokerUnavailable(f"this worker has no lease on {self._postgres.url}")
        return bool(granted)

    async def held(self) -> list[tuple[str, str]]:
        query = "SELECT key, holder FROM aqworker.permits WHERE owner = $1"
        rows = await self._postgres.fetch(query, self._owner)
        return [(key, holder.decode()) for key, holder in rows]

    async def release(self, key: str, holder: str | Ticket) -> None:
        if isinstance(holder, Ticket):
            queue, id = _columns(holder)
            await self._calls.tell("free_permits", key, "", id, queue)
        else:
            await self._calls.tell("free_permits", key, self._owner, holder.encode(), None)

    async def park(self, gate: Gate, ticket: Ticket, rank: float, payload: bytes) -> None:
        await self._calls.tell("park", *gate, *_columns(ticket), rank, payload, size=len(payload))

    async def wake(self, keys: Sequence[str] | None, lease: float) -> list[Waiter]:
        if keys is None:
            ((keys, reached),) = await self._calls.call("due_gates", self._due.start())
            self._due.advance(reached)
        waiters: list[Waiter] = []
        rows, has_more = [(key,) for key in keys or ()], True
        while has_more and _has_room(waiters):
            has_more = False
            for key, queue, id, payload in await self._calls.call_for("wake", rows, lease):
                ticket = Ticket(queue.decode(), id.decode())
                if payload is not None:
                    waiters.append(Waiter(key, ticket, payload))
                else:  # the reply was full
                    has_more, found = True, await self._calls.call("read_waiter", queue, id)
                    waiters += [Waiter(key, ticket, *row) for row in found]
        return waiters

    async def unpark(self, waiters: Sequence[Waiter]) -> None:
        await self._calls.call_for("unpark", [(w.key, *_columns(w.ticket)) for w in waiters])

    async def count(self, queue: str) -> int:
        query = "SELECT count(*) FROM aqworker.waiters WHERE ns = $1 AND queue = $2"
        return int(await self._postgres.value(query, self._postgres.namespace, queue.encode()))

    async def purge(self, queue: str) -> list[bytes]:
        while page := dict(await self._calls.call("some_waiters", queue.encode())):
            removed = await self._calls.call("purge_waiters", queue.encode(), list(page))
            if payloads := list(itertools.compress(page.values(), (row[0] for row in removed))):
                return payloads
        return []

    async def take_turn(self, key: str, interval: float, waited: bool, soon: float) -> Turn:
        return Turn(*await self._calls.ask("take_turns", key, interval, waited, soon))

    async def forget_turns(self, keys: Sequence[str]) -> None:
        await self._calls.call_for("forget_turns", [(key,) for key in keys])


def _has_room(waiters: Sequence[Waiter]) -> bool:
    return len(waiters) < MAX_ITEMS and sum(len(each.payload) for each in waiters) < MAX_BYTES


def _columns(ticket: Ticket) -> tuple[bytes, bytes]:
    return ticket.queue.encode(), ticket.id.encode()
