"""Publishing to the SQLite file, and listing, counting and purging its queues."""

import functools
import math
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Hashable,
    Mapping,
    Sequence,
)
from sqlite3 import Connection
from typing import Any, cast

from aqworker.config import units
from aqworker.config.settings import Settings
from aqworker.drivers.broker import (
    LETTER_HEAD,
    Broker,
    Buried,
    Consumer,
    DeadPage,
    Depth,
    Lane,
    Member,
    Outgoing,
    Roster,
)
from aqworker.drivers.scans import Listed, Read, ScanRequest
from aqworker.drivers.sqlite.broker import rows, scans
from aqworker.drivers.sqlite.broker.broadcasts import SqliteBroadcasts
from aqworker.drivers.sqlite.broker.consumer import SqliteConsumer
from aqworker.drivers.sqlite.connection.connection import SqliteConnection
from aqworker.drivers.sqlite.connection.leases import LeaseRow, SqliteLeases
from aqworker.errors import AqworkerError

_BROADCAST_LIFETIME = 60.0


class SqliteBroker(Broker):
    max_delay = units.LONGEST

    def __init__(self, sqlite: SqliteConnection, leases: SqliteLeases, settings: Settings) -> None:
        super().__init__(settings, SqliteBroadcasts(sqlite))
        self._sqlite = sqlite
        self._ns = settings.namespace
        self._leases = leases

    async def connect(self) -> None:
        await self._sqlite.read(lambda db: None)

    async def publish(self, batch: Sequence[Outgoing]) -> Sequence[AqworkerError | None]:
        await self._sqlite.write(lambda db: rows.insert(db, self._ns, batch))
        return [None] * len(batch)

    async def serial(self, key: str) -> int | None:
        query = "SELECT serial FROM serials WHERE ns = ? AND key = ?"
        found = await self._sqlite.select(query, (self._ns, key))
        return int(found[0][0]) if found else None

    async def publish_once(
        self, key: str, serial: int, ttl: float, batch: Sequence[Outgoing]
    ) -> bool:
        def publish(db: Connection) -> bool:
            statement = """
                INSERT INTO serials (ns, key, serial, expires) VALUES (?, ?, ?, ?)
                ON CONFLICT (ns, key) DO UPDATE
                SET serial = excluded.serial, expires = excluded.expires
                WHERE excluded.serial > serial
            """
            if raised := db.execute(statement, (self._ns, key, serial, time.time() + ttl)).rowcount:
                rows.insert(db, self._ns, batch)
            return bool(raised)

        return await self._sqlite.write(publish)

    def consume(self, on_lost: Callable[[], None]) -> Consumer:
        expires = self._settings.dead_letter_expires
        return SqliteConsumer(self._sqlite, self._leases, self._ns, expires, on_lost)

    async def bury(self, queue: str, letter: bytes) -> None:
        lifetime = self._settings.dead_letter_expires
        await self._sqlite.write(lambda db: rows.bury(db, self._ns, queue, letter, lifetime))

    async def broadcast(self, messages: Sequence[tuple[str, bytes]]) -> None:
        expires = time.time() + _BROADCAST_LIFETIME
        values = [(self._channel(topic), expires, body) for topic, body in messages]
        insert = "INSERT INTO broadcasts (topic, expires, body) VALUES (?, ?, ?)"
        await self._sqlite.execute(insert, *values)

    async def join(self, topic: str, member: Member) -> None:
        await self._leases.acquire(LeaseRow(member.id, self._channel(topic), member.name))

    async def roster(self, topic: str) -> Roster:
        names = await self._sqlite.read(lambda db: self._leases.members(self._channel(topic), db))
        return Roster(len(names), names)

    async def known_queues(self, tracks: Sequence[str]) -> set[str]:
        query = """
            SELECT queue FROM messages WHERE ns = :ns AND owner IS NULL
            UNION SELECT queue FROM messages WHERE ns = :ns AND owner IS NOT NULL
            UNION SELECT queue FROM dead WHERE ns = :ns
        """
        return {queue for (queue,) in await self._sqlite.select(query, {"ns": self._ns})}

    async def depth(self, queue: str, tracks: Sequence[str]) -> Depth:
        query = """
            WITH here AS NOT MATERIALIZED
                (SELECT * FROM messages WHERE ns = :ns AND queue = :queue)
            SELECT (SELECT count(*) FROM here WHERE owner IS NULL AND due <= :now),
                   (SELECT count(*) FROM here WHERE owner IS NOT NULL),
                   (SELECT count(*) FROM here WHERE owner IS NULL AND due > :now),
                   (SELECT count(*) FROM dead WHERE ns = :ns AND queue = :queue AND expires > :now)
        """
        values = {"ns": self._ns, "queue": queue, "now": time.time()}
        return Depth(*(await self._sqlite.select(query, values))[0])

    async def heads(self, queue: str, tracks: Sequence[str]) -> list[bytes]:
        lanes = [Lane(queue, track) for track in tracks]
        return await self._sqlite.read(lambda db: scans.heads(db, self._ns, lanes))

    async def purge(self, lane: Lane) -> AsyncGenerator[list[bytes]]:
        query = """
            SELECT id, length(body), CAST(body AS BLOB) FROM messages
            WHERE ns = ? AND queue = ? AND track = ? AND owner IS NULL AND +id <= ?
        """
        async for page in self._remove_pages("messages", query, self._ns, *lane):
            yield [body for _, _, body in page]

    async def dead(
        self, queue: str, start: Hashable = None, whole: float = math.inf
    ) -> AsyncGenerator[DeadPage]:
        first = cast(int, start or 0)
        last = await self._sqlite.read(lambda db: rows.last_id(db, "dead"))

        def next_page(db: Connection) -> list[Buried]:
            letter = "letter" if whole > 0 else f"substr(letter, 1, {LETTER_HEAD})"
            query = f"""
                SELECT id, length(letter), {letter} FROM dead
                WHERE ns = ? AND queue = ? AND id BETWEEN ? AND ? AND expires > ? ORDER BY id
            """
            found = db.execute(query, (self._ns, queue, first, last, time.time()))
            return [Buried(*row) for row in rows.page(found)]

        async def remove(letters: Sequence[Buried]) -> None:
            ids = [(letter.receipt,) for letter in letters]
            await self._sqlite.execute("DELETE FROM dead WHERE id = ?", *ids)

        while page := await self._sqlite.read(next_page):
            first, whole = cast(int, page[-1].receipt) + 1, whole - sum(x.size for x in page)
            yield DeadPage(page, remove)

    async def newest_dead(self, queue: str, before: Hashable = None) -> Sequence[Buried]:
        query = """
            SELECT id, length(letter), letter FROM dead
            WHERE ns = ? AND queue = ? AND id < ? AND expires > ? ORDER BY id DESC
        """
        values = (self._ns, queue, before or math.inf, time.time())
        page = await self._sqlite.read(lambda db: rows.page(db.execute(query, values)))
        return [Buried(*row) for row in page]

    async def clear_dead(self, queue: str) -> int:
        query = """
            SELECT id, length(letter) FROM dead
            WHERE ns = ? AND queue = ? AND expires > ? AND id <= ? ORDER BY id
        """
        pages = self._remove_pages("dead", query, self._ns, queue, time.time())
        return sum([len(page) async for page in pages])

    async def _sources(self, lanes: Sequence[Lane], due: bool) -> Mapping[str, Read]:
        def read(lane: Lane, span: ScanRequest) -> Awaitable[list[Listed]]:
            return self._sqlite.read(lambda db: scans.read(db, self._ns, lane, span))

        occupied = await self._sqlite.read(lambda db: scans.occupied(db, self._ns, lanes))
        return {" ".join(lane): functools.partial(read, lane) for lane in occupied}

    def _channel(self, topic: str) -> str:
        return f"{self._ns}:{topic}"

    async def _remove_pages(self, table: str, query: str, *values: Any) -> AsyncIterator[list[Any]]:
        """Delete and yield what `query` finds. Its last parameter keeps later rows out."""
        last = await self._sqlite.read(lambda db: rows.last_id(db, table))

        def remove_page(db: Connection) -> list[Any]:
            page = rows.page(db.execute(query, (*values, last)))
            db.executemany(f"DELETE FROM {table} WHERE id = ?", [row[:1] for row in page])
            return page

        while page := await self._sqlite.write(remove_page):
            yield page
