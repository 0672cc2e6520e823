"""Sending broadcasts through a table, and following what commits to it."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple, NoReturn

from aqworker.drivers.broker import PAGE, PAGE_BYTES
from aqworker.drivers.postgres.broker import rows
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.subscriptions import Subscriptions
from aqworker.errors import BrokerUnavailable
from aqworker.runtime.timing import wait_for_event

LIFETIME = timedelta(seconds=60)
_SURELY_KEPT = timedelta(seconds=45)
"""Less than the lifetime, which counts from a broadcast's insert and not from its commit."""
_SHORTEST_POLL = 0.1

_INSERT = """
    INSERT INTO aqworker.broadcasts (ns, expires, topic, body)
    SELECT $1, clock_timestamp() + $2, unnest($3::text[]), unnest($4::bytea[])
"""
_READ = "SELECT * FROM aqworker.read_broadcasts($1, $2, $3, $4, $5, $6, $7, $8)"


class _Position(NamedTuple):
    """Every broadcast that shows in this snapshot has been delivered."""

    snapshot: str
    taken_at: datetime

    @property
    def next_xid(self) -> int:
        return int(self.snapshot.split(":")[1])


class PostgresBroadcasts(Subscriptions):
    """Its topics are escaped already."""

    def __init__(self, connection: PostgresConnection) -> None:
        super().__init__()
        self._postgres = connection

    async def send(self, messages: Sequence[tuple[str, bytes]]) -> None:
        for page in rows.pages(messages, lambda message: len(message[1])):
            topics, bodies = zip(*page, strict=True)
            await self._postgres.fetch(_INSERT, self._postgres.namespace, LIFETIME, topics, bodies)
            for topic in set(topics):
                self._postgres.ring(_bell(topic))

    async def _serve(self) -> NoReturn:
        watches: dict[str, Callable[[], None]] = {}
        position = None
        try:
            while True:
                added, removed = self._take_changes()
                for topic in removed:
                    watches.pop(topic)()
                for topic in added:
                    watches[topic] = self._postgres.watch(_bell(topic), self._changed)
                if watches:
                    position = await self._deliver_since(position if self._confirmed else None)
                for topic in added:
                    self._confirm(topic)
                self._end_round()
                pause = max(self._postgres.poll_interval, _SHORTEST_POLL)
                await wait_for_event(self._changed, pause if watches else None)
        finally:
            for unwatch in watches.values():
                unwatch()

    async def _deliver_since(self, since: _Position | None) -> _Position:
        request = (list(self._confirmed), PAGE, PAGE_BYTES, since and since.snapshot)
        position, resume = None, (None, None, None)
        while True:
            (page,) = await self._postgres.fetch(_READ, self._postgres.namespace, *request, *resume)
            position = position or _Position(page["upto"], page["read_at"])
            if since and page["read_at"] - since.taken_at > _SURELY_KEPT:
                raise BrokerUnavailable("broadcasts may have expired before this process read them")
            if since and position.next_xid < since.next_xid:
                raise BrokerUnavailable("the server has lost its last commits, as in a failover")
            for topic, body in zip(page["topics"], page["bodies"], strict=True):
                self._deliver(topic, body)
            if not page["has_more"]:
                return position
            resume = page["upto"], page["after_xid"], page["after_id"]
            del page  # or two pages would be in memory at once


def _bell(topic: str) -> str:
    return f"broadcast:{topic}"
