"""The outbox table: written on the application's connection, and read on ours."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Collection, Sequence
from datetime import datetime
from typing import Any

import msgspec

from aqworker.drivers.broker import PAGE, PAGE_BYTES, Lane, Outgoing
from aqworker.drivers.history import Index, Listing
from aqworker.drivers.outbox import Backlog, Insert, Name, Outbox, OutboxRow, Reserved, Staged
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.postgres.floor import Floor
from aqworker.drivers.postgres.names import escaped, unescaped
from aqworker.drivers.postgres.outbox import requests
from aqworker.drivers.postgres.outbox.probe import Probe
from aqworker.drivers.store import Entry, Space
from aqworker.drivers.timetable import ScheduleChange
from aqworker.drivers.transaction import Transaction
from aqworker.errors import EnqueueFailed
from aqworker.runtime.batching import Batcher


class PostgresOutbox(Outbox):
    def __init__(self, connection: PostgresConnection, direct: bool) -> None:
        self._postgres = connection
        self._ns = connection.namespace
        tables = ["outbox", *(["messages", "entries"] if direct else ["outbox_entries"])]
        self._probe = Probe(connection, tables)
        self._finds: Batcher[bytes, list[bytes]] = Batcher(self._find_all)
        self._floor: Floor[datetime | None] = Floor(None)
        self._taken_up_to: datetime | None = None

    async def connect(self) -> None:
        await self._probe.learn()

    async def check(self, transaction: Transaction) -> None:
        await self._probe.check(transaction)

    async def reserve(self, transaction: Transaction, names: Sequence[Name]) -> Reserved:
        request = requests.for_reserve(self._ns, names)
        answer = await transaction.select("aqworker.reserve($1)", request)
        return msgspec.json.decode(answer, type=Reserved)

    async def insert(self, transaction: Transaction, insert: Insert) -> None:
        await self._stage(transaction, "enqueue", requests.for_enqueue(self._ns, insert))

    async def sequences_among(self, sequences: Collection[str]) -> set[str]:
        by_key = {requests.sequence_key(self._ns, each): each for each in sequences}
        query = "SELECT aqworker.outbox_sequences_among($1)"
        return {by_key[key] for key in await self._postgres.value(query, list(by_key))}

    async def append(self, jobs: Sequence[Staged]) -> None:
        request = requests.for_enqueue(self._ns, Insert(jobs, ()))
        await self._check(await self._postgres.value("SELECT aqworker.enqueue($1)", request))

    async def find(self, name: Name) -> list[bytes]:
        return await self._finds.submit(requests.key_of(name))

    async def take(self, seconds: float) -> list[OutboxRow]:
        statement = "SELECT * FROM aqworker.outbox_take($1, $2, $3, $4, $5)"
        while True:
            values = (self._ns, self._floor.start(), seconds, PAGE, PAGE_BYTES)
            [(ids, reached)] = await self._postgres.fetch(statement, *values)
            self._taken_up_to = reached or self._taken_up_to
            self._floor.advance(self._taken_up_to)
            if ids or not reached:
                return await self._read(ids) if ids else []

    async def pages(self, queue: str) -> AsyncGenerator[list[OutboxRow]]:
        after, last = 0, await self._postgres.value("SELECT max(id) FROM aqworker.outbox")
        query = "SELECT aqworker.outbox_page($1, $2, $3, $4, $5, $6)"
        place = (self._ns, escaped(queue))
        while ids := await self._postgres.value(query, *place, after, last, PAGE, PAGE_BYTES):
            after = max(ids)
            yield await self._read(ids)

    async def entries_of(self, rows: Sequence[OutboxRow]) -> list[Entry]:
        if not (sends := list({row.send for row in rows if row.send})):
            return []
        query = "SELECT * FROM aqworker.outbox_entries_of($1, $2, $3)"
        return list(map(_entry, await self._postgres.fetch(query, sends, PAGE, PAGE_BYTES)))

    async def remove_entries(self, entries: Sequence[Entry]) -> None:
        keys = list(map(requests.key_of, entries))
        await self._postgres.fetch("SELECT aqworker.outbox_remove_entries($1)", keys)

    async def postpone(self, rows: Sequence[OutboxRow], seconds: float) -> None:
        if ids := [row.receipt for row in rows]:
            statement = "SELECT aqworker.outbox_postpone($1, $2, $3)"
            await self._postgres.fetch(statement, self._ns, ids, seconds)

    async def remove(self, rows: Sequence[OutboxRow]) -> set[int]:
        ids, statement = [row.receipt for row in rows], "SELECT aqworker.outbox_remove($1, $2)"
        return set(ids and await self._postgres.value(statement, self._ns, ids))

    async def backlog(self) -> dict[str, Backlog]:
        query = """
            SELECT queue, count(*), extract(epoch FROM clock_timestamp() - min(written))::float8
            FROM aqworker.outbox WHERE ns = $1 GROUP BY queue
        """
        found = await self._postgres.fetch(query, self._ns)
        return {unescaped(queue): Backlog(depth, age) for queue, depth, age in found}

    async def insert_change(self, transaction: Transaction, change: ScheduleChange) -> None:
        request = requests.for_change(self._ns, change)
        await self._stage(transaction, "stage_schedule_change", request)

    async def changes(self) -> list[ScheduleChange]:
        query = "SELECT * FROM aqworker.staged_schedule_changes($1, $2, $3)"
        found = await self._postgres.fetch(query, self._ns, PAGE, PAGE_BYTES)
        return [ScheduleChange(name.decode(), *rest) for name, *rest in found]

    async def remove_changes(self, changes: Sequence[ScheduleChange]) -> None:
        statement = "SELECT aqworker.remove_schedule_changes($1, $2)"
        await self._postgres.fetch(statement, self._ns, [change.id for change in changes])

    async def close(self) -> None:
        await self._probe.close()
        await self._finds.close()

    async def _stage(self, transaction: Transaction, function: str, request: str) -> None:
        await self._check(await transaction.select(f"aqworker.{function}($1)", request))

    async def _check(self, answer: str) -> None:
        if answer != "ok":
            self._postgres.drop()
            await self.connect()  # which names both versions
            raise EnqueueFailed("aqworker's schema has just been migrated. Nothing was enqueued")

    async def _read(self, ids: list[int]) -> list[OutboxRow]:
        found = await self._postgres.fetch("SELECT * FROM aqworker.outbox_read($1)", ids)
        return list(map(_row, found))

    async def _find_all(self, keys: list[bytes]) -> list[list[bytes]]:
        query, records = "SELECT * FROM aqworker.outbox_find($1, $2)", defaultdict(list)
        for key, record in await self._postgres.fetch(query, self._ns, list(set(keys))):
            records[key].append(record)
        return [records[key] for key in keys]


def _row(found: Any) -> OutboxRow:
    lane = Lane(unescaped(found["queue"]), found["track"])
    outgoing = Outgoing(lane, found["body"], found["delay"])
    return OutboxRow(found["id"], outgoing, found["send"], found["takes"] > 1)


def _entry(found: Any) -> Entry:
    key = found["key"].decode()
    space = max((each for each in Space if key.startswith(each)), key=len)
    id = key.removeprefix(space)
    listing = None if found["sent"] is None else Listing(id, found["sent"], Index.UNFINISHED)
    fields = found["token"], found["step"], False, found["ttl"], found["body"]
    return Entry(id, *fields, space=space, listing=listing)
