"""Taking messages from PostgreSQL, and settling them."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from aqworker.drivers.broker import (
    STARTED_MARK,
    Ack,
    Action,
    Bury,
    Consumer,
    Delivery,
    Lane,
    Outgoing,
    Release,
    Replace,
    read_count,
)
from aqworker.drivers.postgres.broker import rows
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.postgres.floor import Floor
from aqworker.drivers.postgres.leases import LeaseRow, PostgresLeases
from aqworker.drivers.round_robin import RoundRobin
from aqworker.runtime.batching import MAX_BYTES
from aqworker.runtime.timing import wait_for_event

_FIRST_POLL, _IDLE_POLL = 0.02, 0.15
"""An application's transaction rings no bell, so a consumer polls even while bells are heard."""

_CLAIM = "SELECT * FROM aqworker.claim_messages($1, $2, $3, $4, $5, $6, $7, $8)"
_MOVE = "SELECT aqworker.move_messages($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)"


@dataclass(eq=False)
class PostgresConsumer(Consumer):
    _postgres: PostgresConnection
    _leases: PostgresLeases
    _dead_letter_expires: float
    _on_lost: Callable[[], None]

    def __post_init__(self) -> None:
        self._ns = self._postgres.namespace
        self._owner = self._leases.new_owner()
        self._lanes = RoundRobin()
        self._floor: Floor[dict[Lane, datetime]] = Floor({})
        self._rung = asyncio.Event()
        self._watches = contextlib.ExitStack()
        self._claim_numbers = itertools.count(1)
        self._unanswered_claim: int | None = None

    async def assign(self, lanes: Sequence[Lane], window: int) -> None:
        await self._leases.acquire(LeaseRow(self._owner), self._on_lost)
        await self._abandon_unanswered_claim()
        self._lanes = RoundRobin(lanes)
        self._watches.close()
        for lane in lanes:
            self._watches.callback(self._postgres.watch(rows.bell(lane), self._rung))

    async def fetch(self, limit: int, max_bytes: int = MAX_BYTES) -> list[Delivery]:
        await self._abandon_unanswered_claim()
        poll = _FIRST_POLL
        while True:
            self._rung.clear()
            self.looked_at = time.monotonic()
            deliveries, next_due = await self._claim(limit, max_bytes)
            if deliveries:
                return deliveries
            await wait_for_event(self._rung, self._floor.patience(min(poll, next_due or poll)))
            poll = min(2 * poll, _IDLE_POLL)

    async def holds(self, deliveries: Sequence[Delivery]) -> list[bool]:
        ids = [delivery.receipt for delivery in deliveries]
        query = "SELECT aqworker.held_messages($1, $2)"
        held = set(await self._postgres.value(query, self._owner, ids))
        return [id in held for id in ids]

    async def mark_started(self, delivery: Delivery) -> bool:
        values = (self._owner, delivery.receipt, STARTED_MARK)
        return bool(await self._postgres.value("SELECT aqworker.mark_started($1, $2, $3)", *values))

    async def settle(self, batch: Sequence[tuple[Delivery, Action]]) -> list[bool]:
        acked = [delivery.receipt for delivery, action in batch if type(action) is Ack]
        if acked:
            await self._postgres.fetch("SELECT aqworker.ack($1)", acked)
        if len(acked) == len(batch):
            return [True] * len(batch)
        # A message that came again after a lapsed lease can be here twice, and is moved once.
        moves = {each[0].receipt: each for each in reversed(batch) if type(each[1]) is not Ack}
        moved = await self._move(list(reversed(moves.values())))
        return [
            type(each[1]) is Ack or (each[0].receipt in moved and moves[each[0].receipt] is each)
            for each in batch
        ]

    async def close(self) -> None:
        self._watches.close()
        await self._leases.release(LeaseRow(self._owner))

    async def _claim(self, limit: int, max_bytes: int) -> tuple[list[Delivery], float | None]:
        """Also return the seconds until a delayed message is ready, if that is soon."""
        if not (lanes := list(self._lanes)):
            return [], None
        floors = list(map(self._floor.start().get, lanes))
        self._unanswered_claim = number = next(self._claim_numbers)
        request = (self._ns, self._owner, number, limit, max_bytes, *rows.lane_columns(lanes))
        (reply,) = await self._postgres.fetch(_CLAIM, *request, floors)
        deliveries = (
            self._deliveries(lanes, reply, await self._bodies(reply)) if reply["ids"] else []
        )
        self._unanswered_claim = None
        self._floor.advance(dict(zip(lanes, reply["floors"], strict=True)), reply["seek_time"])
        return deliveries, reply["next_due"]

    async def _bodies(self, reply: Any) -> list[bytes | None]:
        """Add those that did not fit in a claim's reply. None if a former holder has acked it."""
        bodies: list[bytes | None] = reply["bodies"]
        if rest := reply["ids"][len(bodies) :]:
            found = await self._postgres.fetch("SELECT * FROM aqworker.read_messages($1)", rest)
            bodies += map(dict(found).get, rest)
        return bodies

    def _deliveries(
        self, lanes: list[Lane], reply: Any, bodies: list[bytes | None]
    ) -> list[Delivery]:
        sources: list[Lane] = []
        for lane, count in zip(lanes, reply["counts"], strict=False):
            self._lanes.served(lane)
            sources += [lane] * count
        taken = zip(sources, bodies, reply["ids"], reply["crashes"], strict=True)
        return [
            Delivery(lane, body, id, *read_count(count)) if count else Delivery(lane, body, id)
            for lane, body, id, count in taken
            if body is not None
        ]

    async def _abandon_unanswered_claim(self) -> None:
        """Give back what was claimed for a `fetch` that was cancelled, or lost its connection."""
        if (number := self._unanswered_claim) is not None:
            statement = "SELECT aqworker.abandon_claim($1, $2, $3)"
            await self._postgres.fetch(statement, self._ns, self._owner, number)
            self._unanswered_claim = None

    async def _move(self, batch: Sequence[tuple[Delivery, Action]]) -> set[Hashable]:
        """Return the receipts of the messages that this consumer still held."""
        released: list[Delivery] = []
        replaced: list[Hashable] = []
        successors: list[Outgoing] = []
        letters: dict[Hashable, bytes] = {}
        for delivery, action in batch:
            match action:
                case Release():
                    released.append(delivery)
                case Replace():
                    replaced += [delivery.receipt] * len(action.successors)
                    successors += action.successors
                case Bury(letter):
                    letters[delivery.receipt] = letter
        moved = await self._postgres.value(
            _MOVE,
            self._ns,
            self._owner,
            [delivery.receipt for delivery, _ in batch],
            [delivery.receipt for delivery in released],
            replaced,
            *rows.columns(successors),
            list(letters),
            list(letters.values()),
            self._dead_letter_expires,
        )
        rows.ring(self._postgres, [each.lane for each in released] + [s.lane for s in successors])
        return set(moved)
