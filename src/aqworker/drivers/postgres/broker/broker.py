"""Publishing to PostgreSQL, and listing, counting and purging its queues."""

import functools
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Hashable, Mapping, Sequence
from datetime import datetime
from typing import cast

from aqworker.config import units
from aqworker.config.settings import Settings
from aqworker.drivers.broker import (
    LETTER_HEAD,
    PAGE,
    PAGE_BYTES,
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
from aqworker.drivers.postgres.broker import rows
from aqworker.drivers.postgres.broker.broadcasts import PostgresBroadcasts
from aqworker.drivers.postgres.broker.consumer import PostgresConsumer
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.postgres.connection.writes import Writes
from aqworker.drivers.postgres.leases import LeaseRow, PostgresLeases
from aqworker.drivers.postgres.names import escaped, unescaped
from aqworker.drivers.scans import Listed, MessageState, Read, ScanPosition, ScanRequest
from aqworker.errors import AqworkerError

COUNT_PAGE = 100_000
"""How many of a lane's messages one statement counts, so that no backlog makes it time out."""

_PUBLISH_ONCE = """
    SELECT aqworker.publish($1, $5, $6, $7, $8) WHERE aqworker.raise_serial($1, $2, $3, $4)
"""
_COUNT_WAITING = "SELECT * FROM aqworker.count_waiting($1, $2, $3, $4, $5)"
_COUNT_ALL = """
    SELECT *, (SELECT aqworker.count_dead($1, $2)) AS dead,
           (SELECT count(*) FROM aqworker.held_queues($1) AS queue WHERE queue = $2) AS unacked
    FROM aqworker.count_waiting($1, $2, $3, NULL, $4)
"""


class PostgresBroker(Broker):
    max_delay = units.LONGEST
    pipelines = True
    _broadcasts: PostgresBroadcasts

    def __init__(
        self,
        connection: PostgresConnection,
        writes: Writes,
        leases: PostgresLeases,
        settings: Settings,
    ) -> None:
        super().__init__(settings, PostgresBroadcasts(connection))
        self.lease_health = leases.lease_health
        self._postgres = connection
        self._ns = connection.namespace
        self._writes = writes
        self._leases = leases

    async def connect(self) -> None:
        await self._postgres.connect()

    async def publish(self, batch: Sequence[Outgoing]) -> Sequence[AqworkerError | None]:
        size = sum([len(message.body) for message in batch])
        await self._writes.publish(rows.columns(batch), size)
        rows.ring(self._postgres, [message.lane for message in batch])
        return [None] * len(batch)

    async def serial(self, key: str) -> int | None:
        query = "SELECT aqworker.read_serial($1, $2)"
        return cast(int | None, await self._postgres.value(query, self._ns, key.encode()))

    async def publish_once(
        self, key: str, serial: int, ttl: float, batch: Sequence[Outgoing]
    ) -> bool:
        values = (self._ns, key.encode(), serial, ttl, *rows.columns(batch))
        if published := bool(await self._postgres.fetch(_PUBLISH_ONCE, *values)):
            rows.ring(self._postgres, [message.lane for message in batch])
        return published

    def consume(self, on_lost: Callable[[], None]) -> Consumer:
        expires = self._settings.dead_letter_expires
        return PostgresConsumer(self._postgres, self._leases, expires, on_lost)

    async def bury(self, queue: str, letter: bytes) -> None:
        values = (self._ns, escaped(queue), letter, self._settings.dead_letter_expires)
        await self._postgres.fetch("SELECT aqworker.bury($1, $2, $3, $4)", *values)

    async def broadcast(self, messages: Sequence[tuple[str, bytes]]) -> None:
        await self._broadcasts.send([(self._channel(topic), body) for topic, body in messages])

    async def join(self, topic: str, member: Member) -> None:
        await self._leases.acquire(LeaseRow(member.id, self._channel(topic), escaped(member.name)))

    async def roster(self, topic: str) -> Roster:
        names = await self._leases.members(self._channel(topic))
        return Roster(len(names), {id: unescaped(name) for id, name in names.items()})

    async def known_queues(self, tracks: Sequence[str]) -> set[str]:
        found = await self._postgres.fetch("SELECT aqworker.known_queues($1)", self._ns)
        return {unescaped(queue) for (queue,) in found}

    async def depth(self, queue: str, tracks: Sequence[str]) -> Depth:
        here = (self._ns, escaped(queue))
        counts = page = await self._postgres.fetch(_COUNT_ALL, *here, tracks, COUNT_PAGE)
        while floors := {row["track"]: row["floor"] for row in page if row["floor"]}:
            rest = (list(floors), list(floors.values()), COUNT_PAGE)
            counts = counts + (page := await self._postgres.fetch(_COUNT_WAITING, *here, *rest))
        ready, delayed = (sum(row[kind] for row in counts) for kind in ("ready", "delayed"))
        return Depth(ready, counts[0]["unacked"], delayed, counts[0]["dead"])

    async def heads(self, queue: str, tracks: Sequence[str]) -> list[bytes]:
        query = "SELECT aqworker.lane_heads($1, $2, $3)"
        found = await self._postgres.fetch(query, self._ns, escaped(queue), tracks)
        return [body for (body,) in found]

    async def purge(self, lane: Lane) -> AsyncGenerator[list[bytes]]:
        query = "SELECT * FROM aqworker.read_waiting($1, $2, $3, $4, $5, $6, $7)"
        here = (self._ns, escaped(lane.queue), lane.track)
        last = await self._postgres.value("SELECT aqworker.last_message_id()")
        floor: datetime | None = None
        while page := await self._postgres.fetch(query, *here, floor, last, PAGE, PAGE_BYTES):
            floor, bodies = page[-1]["due"], {row["id"]: row["body"] for row in page}
            purged = await self._postgres.fetch("SELECT aqworker.purge($1)", list(bodies))
            if gone := {id for (id,) in purged}:
                yield [body for id, body in bodies.items() if id in gone]

    async def dead(
        self, queue: str, start: Hashable = None, whole: float = math.inf
    ) -> AsyncGenerator[DeadPage]:
        async for page in self._dead_pages(queue, cast(int, start or 0), whole, LETTER_HEAD):
            yield DeadPage(page, lambda letters: self._remove_dead(queue, letters))

    async def newest_dead(self, queue: str, before: Hashable = None) -> Sequence[Buried]:
        query = "SELECT * FROM aqworker.read_newest_dead($1, $2, $3, $4, $5)"
        values = (self._ns, escaped(queue), before or 2**63 - 1, PAGE, PAGE_BYTES)
        return [Buried(*row) for row in await self._postgres.fetch(query, *values)]

    async def clear_dead(self, queue: str) -> int:
        pages = self._dead_pages(queue, first=0, whole=0, head=0)
        return sum([await self._remove_dead(queue, page) async for page in pages])

    async def _sources(self, lanes: Sequence[Lane], due: bool) -> Mapping[str, Read]:
        query = "SELECT aqworker.occupied_lanes($1, $2, $3)"
        found = await self._postgres.fetch(query, self._ns, *rows.lane_columns(lanes))
        occupied = [lanes[number - 1] for (number,) in found]
        return {" ".join(lane): functools.partial(self._read, lane) for lane in occupied}

    async def _read(self, lane: Lane, span: ScanRequest) -> list[Listed]:
        function = "scan_due" if span.due else "scan_delayed"
        found = await self._postgres.fetch(
            f"SELECT * FROM aqworker.{function}($1, $2, $3, $4, $5, $6, $7)",
            *(self._ns, escaped(lane.queue), lane.track),
            *(span.time, span.serial_64, span.most, span.max_bytes),
        )
        return [
            Listed(ScanPosition(due, id), lane.queue, body, MessageState(standing))
            for due, id, body, standing in found
        ]

    def _channel(self, topic: str) -> str:
        return escaped(topic)

    async def _dead_pages(
        self, queue: str, first: int, whole: float, head: int
    ) -> AsyncIterator[list[Buried]]:
        """After `whole` bytes, each letter is cut to its first `head`."""
        here = (self._ns, escaped(queue))
        last = await self._postgres.value("SELECT aqworker.last_dead_id($1, $2)", *here)
        query = "SELECT * FROM aqworker.read_dead($1, $2, $3, $4, $5, $6, $7)"
        while found := await self._postgres.fetch(
            query, *here, first, last, None if whole > 0 else head, PAGE, PAGE_BYTES
        ):
            first, whole = found[-1]["id"] + 1, whole - sum(row["size"] for row in found)
            yield [Buried(*row) for row in found]

    async def _remove_dead(self, queue: str, letters: Sequence[Buried]) -> int:
        values = (self._ns, escaped(queue), [letter.receipt for letter in letters])
        return len(await self._postgres.fetch("SELECT aqworker.remove_dead($1, $2, $3)", *values))
