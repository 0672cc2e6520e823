"""Which ticks to send, and three ways to send each once, by what the servers offer.

Each way keeps a serial number for a schedule: twice the time in ms up to which it has been dealt
with, plus one if a tick was sent at that time.
"""

import functools
import itertools
import logging
from abc import ABC, abstractmethod
from collections import deque
from datetime import UTC, datetime

from aqworker.client import Client
from aqworker.client.claims import Claims
from aqworker.client.plans import Plan
from aqworker.config import units
from aqworker.drivers.broker import Outgoing
from aqworker.drivers.store import Entry, Space
from aqworker.formats.records import ENQUEUED_STEP
from aqworker.schedules import Schedule

logger = logging.getLogger("aqworker")

LATE = 10.0
"""A running scheduler that is at most this late sends every tick. Otherwise, only the latest."""

_LIFETIME = 5 * 366 * units.DAY  # longer than from one 29 February to the next
_CLAIM_LIFETIME = 3600.0


def due_ticks(schedule: Schedule, done: float, now: float, started: float) -> list[float]:
    """Return the ticks to send: all that are just due, or else the latest within the grace."""
    after = max(done, now - max(schedule.grace, LATE))
    if schedule.every:
        after = max(after, now - schedule.every - LATE)
    passed = deque(itertools.takewhile(lambda tick: tick <= now, schedule.ticks_after(after)), 1000)
    fresh = [tick for tick in passed if tick > started and now - tick <= LATE]
    missed = [tick for tick in passed if tick <= started or now - tick > LATE]
    in_grace = [tick for tick in missed[-1:] if now - tick <= schedule.grace]
    return fresh or in_grace


class Ticks(ABC):
    def __init__(self, schedule: Schedule, client: Client, lifetime: float) -> None:
        self._schedule, self._name = schedule, schedule.name
        self._lifetime = lifetime
        self._client = client
        self._backend = backend = client.session().backend
        self._broker, self._store = backend.broker, backend.store

    async def serial(self) -> int | None:
        return None

    async def send_tick(self, tick: float) -> None:
        if await self.send(2 * round(tick * 1000) + 1, self._schedule.plan(self._client, tick)):
            logger.info("sent %s for %s", self._name, datetime.fromtimestamp(tick, UTC))

    @abstractmethod
    async def send(self, serial: int, plan: Plan) -> bool:
        """Send the plan, unless this number or a later one is done. Say whether it was sent."""


def ticks_of(schedule: Schedule, client: Client, lifetime: float = _LIFETIME) -> Ticks:
    """`lifetime` is how many seconds the serial is kept after each tick."""
    backend = client.session().backend
    if backend.broker.keeps_serials:
        way = _ClaimedAndNumbered if schedule.is_sent_through_store else _Atomic
        return way(schedule, client, lifetime)
    if backend.store.keeps_records:
        return _Claimed(schedule, client, lifetime)
    return _Locked(schedule, client, lifetime)


class _Atomic(Ticks):
    """The broker checks the number and takes the messages in one step."""

    async def serial(self) -> int | None:
        return await self._broker.serial(self._name)

    async def send(self, serial: int, plan: Plan) -> bool:
        if ((await self.serial()) or 0) >= serial:  # which spares the store the losers' records
            return False
        publish = functools.partial(self._broker.publish_once, self._name, serial, self._lifetime)
        return await self._client.send_through(plan, publish)


class _Claimed(Ticks):
    """A brief claim in the store. If its holder dies, another sends the tick, perhaps again."""

    async def serial(self) -> int | None:
        body = await self._store.read(self._name, Space.SCHEDULE)
        return int(body) if body else None

    async def send(self, serial: int, plan: Plan) -> bool:
        if ((await self.serial()) or 0) >= serial:
            return False
        claim = _entry(f"{self._name}:{serial}", ENQUEUED_STEP, _CLAIM_LIFETIME, b"")
        claims = Claims(self._backend, self._client.settings.broker_connection_timeout)
        sent = await claims.holding(claim, lambda: self._client.send(plan))
        await self._store.write([_entry(self._name, serial, self._lifetime, b"%d" % serial)])
        return sent


class _ClaimedAndNumbered(_Claimed):
    """Shares the broker's number with `_Atomic`, since a schedule's call can gain or lose a key."""

    async def serial(self) -> int | None:
        serials = await super().serial(), await self._broker.serial(self._name)
        return max((each for each in serials if each is not None), default=None)

    async def send(self, serial: int, plan: Plan) -> bool:
        sent = await super().send(serial, plan)
        await self._broker.publish_once(self._name, serial, self._lifetime, [])
        return sent


def _entry(id: str, step: int, ttl: float, body: bytes) -> Entry:
    return Entry(id, "", step, False, ttl, body, space=Space.SCHEDULE)


class _Locked(Ticks):
    """With nowhere to keep a number, whoever holds the schedule's lock sends."""

    async def send(self, serial: int, plan: Plan) -> bool:
        if not plan.starts or not await self._broker.try_lock(self._name):
            return False
        return await self._client.send_through(plan, self._publish)

    async def _publish(self, batch: list[Outgoing]) -> bool:
        await self._broker.publish_all(batch)
        return True
