"""Journals in PostgreSQL. 35_journals.sql and 36_suspensions.sql have their logic."""

import asyncio
import hashlib
import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from aqworker.drivers.journals import (
    NO_QUEUE,
    EncodedEntry,
    Head,
    Journals,
    JournalWriter,
    Ownership,
    PostResult,
    PostTerms,
    Suspension,
    Woken,
)
from aqworker.drivers.polled_followers import PolledFollowers
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.postgres.floor import Floor
from aqworker.drivers.postgres.store.calls import Calls, Row
from aqworker.drivers.subscriptions import Listener, Unsubscribe
from aqworker.runtime.batching import MAX_ITEMS
from aqworker.runtime.timing import wait_for_event


class PostgresJournals(Journals):
    def __init__(self, connection: PostgresConnection, calls: Calls) -> None:
        self._postgres = connection
        self._calls = calls
        self._followers = _Followers(connection, calls)
        self._due = Floor(datetime.fromtimestamp(0, UTC))

    async def open(
        self, key: str, holder: JournalWriter, ttl: float, create: bool
    ) -> tuple[Ownership, Head | None]:
        row = (*_columns(key, holder), ttl, create)
        standing, entries, items, item_bytes = await self._calls.ask("open_journals", *row)
        if standing != Ownership.HELD:
            return Ownership(standing), None
        return Ownership.HELD, Head(holder.job, entries, items, item_bytes, ended=False)

    async def append(
        self, key: str, holder: JournalWriter, lines: Sequence[EncodedEntry]
    ) -> tuple[Ownership, int]:
        packed = _packed(part for line in lines for part in (line.id.encode(), line.body))
        row = (*_columns(key, holder), packed)
        standing, entries = await self._calls.ask("append_lines", *row, size=len(packed))
        return Ownership(standing), entries

    async def emit(
        self, key: str, holder: JournalWriter, start: int, items: Sequence[bytes]
    ) -> Ownership:
        row = (*_columns(key, holder), start, packed := _packed(items))
        (standing,) = await self._calls.ask("emit_items", *row, size=len(packed))
        self._postgres.ring(_topic(key))
        return Ownership(standing)

    async def suspend(
        self, key: str, holder: JournalWriter, seen: int, suspension: Suspension, ttl: float
    ) -> Ownership:
        queue, payload, delay, tags = suspension
        message = (queue.encode(), payload, max(delay, 0), _packed(self._digests(tags)))
        row = (*_columns(key, holder), seen, *message, ttl)
        (standing,) = await self._calls.ask("suspend", *row, size=len(payload))
        return Ownership(standing)

    async def post(
        self, key: str, line: EncodedEntry, terms: PostTerms, lease: float
    ) -> tuple[PostResult, Woken | None]:
        row = (key.encode(), line.id.encode(), line.body, *terms, lease)
        receipt, leased = await self._calls.ask("post_lines", *row, size=len(line.body))
        self._postgres.ring(_topic(key))
        if leased is None:
            return PostResult(receipt), None
        found = await self._calls.ask("read_leased", key.encode(), leased)
        return PostResult(receipt), None if found["key"] is None else _woken(found)

    async def head(self, key: str) -> Head | None:
        job, entries, items, item_bytes, ended, _ = await self._calls.ask(
            "read_heads", key.encode()
        )
        return None if job is None else Head(job.decode(), entries, items, item_bytes, ended)

    async def entries(self, key: str, start: int) -> list[bytes]:
        return [body for (body,) in await self._calls.call("read_lines", key.encode(), start)]

    async def items(self, key: str, start: int) -> list[bytes]:
        return [body for (body,) in await self._calls.call("read_items", key.encode(), start)]

    def follow(self, key: str, listener: Listener) -> Unsubscribe:
        return self._followers.add(key, listener)

    async def end(self, key: str, job: str, ttl: float, keep_entries: bool) -> None:
        await self._calls.tell("end_journals", key.encode(), job.encode(), ttl, keep_entries)

    async def forget_items(self, key: str, job: str) -> None:
        await self._calls.tell("forget_items", key.encode(), job.encode())

    async def hand_over(self, key: str, old: str, new: str, ttl: float) -> bool:
        values = (key.encode(), old.encode(), new.encode(), ttl)
        ((is_handed_over,),) = await self._calls.call("hand_over_journal", *values)
        return bool(is_handed_over)

    async def remind(self, reminder: Woken, delay: float) -> None:
        key, job, turn, queue, payload = reminder
        row = (key.encode(), job.encode(), turn, queue.encode(), payload, delay)
        await self._calls.tell("remind", *row, size=len(payload))

    async def take_due(self, lease: float) -> tuple[list[Woken], float]:
        rows = await self._calls.call("take_due", self._due.start(), lease)
        ((leased, lapses, reached, wait),) = rows
        self._due.advance(reached)
        taken = [] if leased is None else await self._calls.call("read_taken", leased, lapses)
        return [_woken(row) for row in taken], math.inf if wait is None else max(wait, 0)

    async def dismiss(self, woken: Sequence[Woken]) -> None:
        rows = [(each.key.encode(), each.job.encode(), each.turn) for each in woken]
        await asyncio.gather(*(self._calls.tell("dismiss", *row) for row in rows))

    async def wake(self, tags: Sequence[str]) -> None:
        digests, done, after = self._digests(tags), 0, None
        while page := digests[done : done + MAX_ITEMS]:
            ((finished, after),) = await self._calls.call("wake_tagged", page, after or b"")
            done += finished

    async def count(self, queue: str) -> int:
        query = "SELECT count(*) FROM aqworker.suspensions WHERE ns = $1 AND queue = $2"
        return int(await self._postgres.value(query, self._postgres.namespace, queue.encode()))

    async def queues(self) -> set[str]:
        rows = await self._calls.call("suspended_queues")
        return {queue.decode() for (queue,) in rows} - {NO_QUEUE}

    async def suspended(self, queue: str) -> list[Woken]:
        return [_woken(row) for row in await self._calls.call("read_suspended", queue.encode())]

    async def close(self) -> None:
        await self._followers.close()

    def _digests(self, tags: Sequence[str]) -> list[bytes]:
        texts = {f"{self._postgres.namespace}:{tag}".encode(errors="surrogatepass") for tag in tags}
        return [hashlib.blake2b(text, digest_size=16).digest() for text in texts]


def _columns(key: str, holder: JournalWriter) -> Row:
    return key.encode(), holder.job.encode(), holder.turn, holder.crashes, holder.run.encode()


def _packed(values: Iterable[bytes]) -> bytes:
    """Return a list as one value of a row, for `aqworker.unpacked`."""
    return b"".join([part for value in values for part in (len(value).to_bytes(4), value)])


def _woken(row: Any) -> Woken:
    key, job, turn, queue, payload = row
    return Woken(key.decode(), job.decode(), turn, queue.decode(), payload)


def _topic(key: str) -> str:
    return f"journal:{key}"


class _Followers(PolledFollowers):
    """Each journal has its own bell, so one job's tokens wake only the processes that read them."""

    def __init__(self, connection: PostgresConnection, calls: Calls) -> None:
        super().__init__()
        self._postgres = connection
        self._calls = calls
        self._watches: dict[str, Unsubscribe] = {}

    def _watch(self, event: asyncio.Event) -> Unsubscribe:
        def unwatch_all() -> None:
            while self._watches:
                self._watches.popitem()[1]()

        return unwatch_all

    def _take_changes(self) -> tuple[set[str], set[str]]:
        added, removed = super()._take_changes()
        for key in removed:
            self._watches.pop(key)()
        for key in added:
            self._watches[key] = self._postgres.watch(_topic(key), self._changed)
        return added, removed

    async def _until_changed(self) -> None:
        await wait_for_event(self._changed, self._postgres.poll_interval)

    async def _expiries(self, ids: list[str]) -> list[float | None]:
        heads = await self._calls.call_for("read_heads", [(key.encode(),) for key in ids])
        return [head["news"] for head in heads]
