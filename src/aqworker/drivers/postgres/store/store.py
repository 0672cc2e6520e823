"""The PostgreSQL store. 30_store.sql and 32_joins.sql have its logic."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from aqworker.drivers.polled_followers import PolledFollowers
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.postgres.connection.writes import Columns, Writes
from aqworker.drivers.postgres.leases import PostgresLeases
from aqworker.drivers.postgres.store.calls import Calls
from aqworker.drivers.postgres.store.history import PostgresHistory, columns_of, failure_columns
from aqworker.drivers.postgres.store.journals import PostgresJournals
from aqworker.drivers.postgres.store.timetable import PostgresTimetable
from aqworker.drivers.postgres.store.waitlists import PostgresWaitlists
from aqworker.drivers.store import Entry, JoinCount, JoinTerms, Space, Store, token_and_id
from aqworker.drivers.subscriptions import Listener, Unsubscribe
from aqworker.formats.records import ENQUEUED_STEP
from aqworker.runtime.timing import wait_for_event

_TOPIC = "records"


class PostgresStore(Store):
    def __init__(
        self, connection: PostgresConnection, writes: Writes, leases: PostgresLeases
    ) -> None:
        self._postgres = connection
        self._ns = connection.namespace
        self._writes = writes
        self._calls = Calls(connection)
        self._followers = _Followers(connection, self._calls)
        self.waitlists: PostgresWaitlists = PostgresWaitlists(connection, self._calls, leases)
        self.journals: PostgresJournals = PostgresJournals(connection, self._calls)
        self.history = PostgresHistory(self._calls)
        self.timetable = PostgresTimetable(self._calls)

    async def connect(self) -> None:
        await self._postgres.connect()

    async def claim(self, entry: Entry) -> int | None:
        row = [value for (value,) in _columns([entry])]
        step: int | None = (await self._calls.ask("claim_entries", *row, size=len(entry.body)))[0]
        return step

    def _write(self, entries: Sequence[Entry]) -> asyncio.Future[Any]:
        size = sum([len(entry.body) for entry in entries])
        failures = [(e.listing, e.ttl) for e in entries if e.listing and e.listing.key]
        writing = self._writes.write(_columns(entries), size, failure_columns(failures))
        # A new job has no followers yet, so an enqueue rings no bell.
        if any(entry.final or entry.step > ENQUEUED_STEP for entry in entries):
            writing.add_done_callback(lambda _: self._postgres.ring(_TOPIC))
        return writing

    async def expire(self, jobs: Sequence[tuple[str, str]], ttl: float) -> None:
        rows = [(id.encode(), token) for token, id in jobs]
        await self._calls.call_for("expire_entries", rows, ttl)

    async def prolong(
        self, ttl: float, entries: Sequence[tuple[Space, str]], joins: Sequence[str] = ()
    ) -> None:
        rows = [((space + id).encode(),) for space, id in entries]
        await self._calls.call_for("prolong_entries", rows, ttl)
        await self._calls.call_for("prolong_joins", [(key.encode(),) for key in joins], ttl)

    async def overwrite(self, jobs: Sequence[tuple[str, str, bytes]]) -> None:
        rows = [(id.encode(), token, body) for token, id, body in jobs]
        await self._calls.call_for("overwrite_entries", rows)

    async def read(self, id: str, space: Space = Space.JOB) -> bytes | None:
        body: bytes | None = (await self._calls.ask("read_entries", (space + id).encode()))[0]
        return body

    async def time_left(self, id: str) -> float:
        (seconds,) = await self._calls.ask("time_left", id.encode())
        return float(seconds)

    async def list_claim(self, queue: str, entry: Entry) -> None:
        await self._change_listing(queue, entry, is_listed=True)

    async def unlist_claim(self, queue: str, entry: Entry) -> None:
        await self._change_listing(queue, entry, is_listed=False)

    async def claims(self, queue: str) -> list[tuple[str, str]]:
        query = "SELECT name FROM aqworker.listed_claims WHERE ns = $1 AND queue = $2"
        rows = await self._postgres.fetch(query, self._ns, queue.encode())
        return [token_and_id(name.decode()) for (name,) in rows]

    def follow(self, id: str, listener: Listener) -> Unsubscribe:
        return self._followers.add(id, listener)

    async def revoke(self, lifetimes: Mapping[str, float]) -> None:
        rows = [(key.encode(), lifetime) for key, lifetime in lifetimes.items()]
        await self._calls.call_for("revoke", rows)

    async def let_lapse(self, keys: Sequence[str], within: float) -> None:
        await self._calls.call_for("let_lapse", [(key.encode(),) for key in keys], within)

    async def revocations(self, limit: int) -> dict[str, float]:
        query = """
            SELECT key, date_part('epoch', expires - now()) FROM aqworker.revocations
            WHERE ns = $1 AND expires > now() ORDER BY expires DESC LIMIT $2
        """
        rows = await self._postgres.fetch(query, self._ns, limit)
        return {key.decode(): seconds for key, seconds in rows}

    async def revoked_among(self, keys: Sequence[str]) -> set[str]:
        rows = await self._calls.call_for("revoked_among", [(key.encode(),) for key in keys])
        return {key.decode() for (key,) in rows}

    async def set_paused(self, queue: str, paused: bool) -> bool:
        pause = "INSERT INTO aqworker.paused_queues VALUES ($1, $2) ON CONFLICT DO NOTHING"
        resume = "DELETE FROM aqworker.paused_queues WHERE ns = $1 AND queue = $2"
        statement = f"{pause if paused else resume} RETURNING true"
        return bool(await self._postgres.fetch(statement, self._ns, queue.encode()))

    async def paused_queues(self) -> set[str]:
        query = "SELECT queue FROM aqworker.paused_queues WHERE ns = $1"
        return {queue.decode() for (queue,) in await self._postgres.fetch(query, self._ns)}

    async def join(self, key: str, member: str, result: bytes, terms: JoinTerms) -> JoinCount:
        row = (key.encode(), member.encode(), result, *terms)
        return JoinCount(*await self._calls.ask("join_results", *row, size=len(result)))

    async def joined(self, key: str) -> dict[str, bytes]:
        rows = await self._calls.call("joined", key.encode())
        return {member.decode(): result for member, result in rows}

    async def close(self) -> None:
        await self._followers.close()
        await self.journals.close()
        await self.waitlists.close()
        await self._calls.close()

    async def _change_listing(self, queue: str, entry: Entry, is_listed: bool) -> None:
        row = (queue.encode(), entry.name.encode(), entry.ttl, is_listed)
        await self._calls.tell("change_listings", *row)


def _columns(entries: Sequence[Entry]) -> Columns:
    rows = [
        ((e.space + e.id).encode(), e.token, e.step, e.final, e.ttl, e.body, *columns_of(e.listing))
        for e in entries
    ]
    return list(zip(*rows, strict=True))


class _Followers(PolledFollowers):
    def __init__(self, connection: PostgresConnection, calls: Calls) -> None:
        super().__init__()
        self._postgres = connection
        self._calls = calls

    def _watch(self, event: asyncio.Event) -> Unsubscribe:
        return self._postgres.watch(_TOPIC, event)

    async def _until_changed(self) -> None:
        await wait_for_event(self._changed, self._postgres.poll_interval)

    async def _expiries(self, ids: list[str]) -> list[float | None]:
        pages = await self._calls.call_for("entry_expiries", [(id.encode(),) for id in ids])
        return [expires for (page,) in pages for expires in page]
