"""Waiting for each schedule's next tick, and sending it."""

import asyncio
import contextlib
import functools
import itertools
import logging
import time
from collections import deque
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple, Self

from aqworker.client import Client
from aqworker.client.plans import Plan
from aqworker.errors import AqworkerError, TooManyConnections
from aqworker.runtime.outages import Outages
from aqworker.runtime.timing import Backoff, spawn, stop
from aqworker.scheduler.ticks import Ticks, ticks_of
from aqworker.schedules import Schedule

logger = logging.getLogger("aqworker")

LATE = 10.0
"""A running scheduler that is at most this late sends every tick. Otherwise, only the latest."""

_LONGEST_SLEEP = 1.0  # the wall clock may be set, or the host suspended


class Clock:
    """The wall clock. Tests put their own in its place."""

    def now(self) -> float:
        return time.time()

    async def sleep_until(self, moment: float) -> None:
        while (left := moment - self.now()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(min(left, _LONGEST_SLEEP))


class ScheduleStatus(NamedTuple):
    """A schedule with the times of its last and next run, from `Scheduler.status`."""

    schedule: Schedule
    """The schedule as it was declared."""
    last: datetime | None
    """The time of the last tick that was sent, or None if none is on record."""
    next: datetime | None
    """The time of the next tick, in the schedule's time zone."""

    def as_row(self) -> dict[str, str | None]:
        """Return the status as text, as `aqworker schedules` shows it."""
        return {
            "name": self.schedule.name,
            "runs": str(self.schedule.work),
            "when": str(self.schedule),
            "last": self.last.isoformat(timespec="seconds") if self.last else None,
            "next": self.next.isoformat(timespec="seconds") if self.next else None,
        }


class Scheduler:
    """Sends an app's schedules for as long as its `async with` block lasts."""

    def __init__(
        self, schedules: Iterable[Schedule], client: Client, clock: Clock | None = None
    ) -> None:
        self._schedules = list(schedules)
        # Its own connections, which `app.close()` leaves alone.
        self._client = Client(client.settings, client.middleware)
        self._clock = clock or Clock()
        self._tasks: list[asyncio.Task[None]] = []
        self._hold = contextlib.ExitStack()

    async def status(self) -> list[ScheduleStatus]:
        """Return each schedule with its last and next run."""
        try:
            await self._client.session().backend.connect()
            return [await self._status_of(schedule) for schedule in self._schedules]
        finally:
            if not self._tasks:
                await self._client.close()

    async def __aenter__(self) -> Self:
        self._hold.enter_context(self._client.settings._held_by("a scheduler"))
        patiently = Outages(lambda e: isinstance(e, TooManyConnections)).retry_until_available
        try:
            await patiently(self._client.session().backend.connect)
            for schedule in self._schedules:
                schedule.plan(self._client, 0)  # what cannot be sent is refused now, not at 3 a.m.
                ticks = ticks_of(schedule, self._client)
                start = await patiently(functools.partial(self._starting_point, ticks))
                self._tasks.append(spawn(self._follow(schedule, ticks, start)))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with self._hold:
            await stop(*self._tasks)
            await self._client.close()

    async def _status_of(self, schedule: Schedule) -> ScheduleStatus:
        serial = await ticks_of(schedule, self._client).serial()
        last = serial // 2 / 1000 if serial and serial % 2 else None
        times = (last, next(schedule.ticks_after(self._clock.now()), None))
        local = [
            None if each is None else datetime.fromtimestamp(each, schedule.zone) for each in times
        ]
        return ScheduleStatus(schedule, *local)

    async def _starting_point(self, ticks: Ticks) -> float:
        if (serial := await ticks.serial()) is not None:
            return min(serial // 2 / 1000, self._clock.now())
        # A new schedule has missed nothing. From now on it can, so the moment is noted.
        now = self._clock.now()
        await ticks.send(2 * int(now * 1000), Plan())
        return now

    async def _follow(self, schedule: Schedule, ticks: Ticks, done: float) -> None:
        started = self._clock.now()
        while (upcoming := next(schedule.ticks_after(done), None)) is not None:
            await self._clock.sleep_until(upcoming)
            async for failures in Backoff():
                now = self._clock.now()
                try:
                    for tick in _due(schedule, done, now, started):
                        await self._send(schedule, ticks, tick)
                        done = tick
                    done = now
                    break
                except AqworkerError as error:
                    if not failures:
                        logger.warning("cannot send %s yet: %s", schedule.name, error)

    async def _send(self, schedule: Schedule, ticks: Ticks, tick: float) -> None:
        if await ticks.send(2 * round(tick * 1000) + 1, schedule.plan(self._client, tick)):
            logger.info("sent %s for %s", schedule.name, datetime.fromtimestamp(tick, UTC))


def _due(schedule: Schedule, done: float, now: float, started: float) -> list[float]:
    """Return the ticks to send: all that are just due, or else the latest within the grace."""
    after = max(done, now - max(schedule.grace, LATE))
    if schedule.every:
        after = max(after, now - schedule.every - LATE)
    passed = deque(itertools.takewhile(lambda tick: tick <= now, schedule.ticks_after(after)), 1000)
    fresh = [tick for tick in passed if tick > started and now - tick <= LATE]
    missed = [tick for tick in passed if tick <= started or now - tick > LATE]
    in_grace = [tick for tick in missed[-1:] if now - tick <= schedule.grace]
    return fresh or in_grace
