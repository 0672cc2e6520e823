"""Three ways to send each tick once, by what the servers offer.

Each keeps a serial number for a schedule: twice the time in ms up to which it has been dealt with,
plus one if a tick was sent at that time.
"""

import functools
from abc import ABC, abstractmethod

from aqworker.client import Client
from aqworker.client.claims import Claims
from aqworker.client.plans import Plan
from aqworker.config import units
from aqworker.drivers.broker import Outgoing
from aqworker.drivers.store import Entry, Space
from aqworker.formats.records import ENQUEUED_STEP
from aqworker.schedules import Schedule

_LIFETIME = 5 * 366 * units.DAY  # longer than from one 29 February to the next
_CLAIM_LIFETIME = 3600.0


class Ticks(ABC):
    def __init__(self, name: str, client: Client) -> None:
        self._name = name
        self._client = client
        self._backend = backend = client.session().backend
        self._broker, self._store = backend.broker, backend.store

    async def serial(self) -> int | None:
        return None

    @abstractmethod
    async def send(self, serial: int, plan: Plan) -> bool:
        """Send the plan, unless this number or a later one is done. Say whether it was sent."""


def ticks_of(schedule: Schedule, client: Client) -> Ticks:
    backend = client.session().backend
    if backend.broker.keeps_serials and not schedule.has_unique_call:
        return _Atomic(schedule.name, client)
    if backend.store.keeps_records:
        return _Claimed(schedule.name, client)
    return _Locked(schedule.name, client)


class _Atomic(Ticks):
    """The broker checks the number and takes the messages in one step."""

    async def serial(self) -> int | None:
        return await self._broker.serial(self._name)

    async def send(self, serial: int, plan: Plan) -> bool:
        if ((await self.serial()) or 0) >= serial:  # which spares the store the losers' records
            return False
        publish = functools.partial(self._broker.publish_once, self._name, serial, _LIFETIME)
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
        await self._store.write([_entry(self._name, serial, _LIFETIME, b"%d" % serial)])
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
