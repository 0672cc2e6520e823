"""Waiting for each schedule's next tick, and sending it."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Collection
from typing import Self

from aqworker.client import Client
from aqworker.client.plans import Plan
from aqworker.errors import AqworkerError, ServerRefused, TooManyConnections
from aqworker.runtime.outages import Outages
from aqworker.runtime.timing import Backoff, spawn, stop
from aqworker.scheduler.responder import RollCallResponder
from aqworker.scheduler.status import ScheduleStatus, declared_statuses
from aqworker.scheduler.ticks import Ticks, due_ticks, ticks_of
from aqworker.scheduler.timekeeper import Timekeeper
from aqworker.schedules import Schedule, lateness
from aqworker.schedules.codec import FindTask, ScheduleCodec
from aqworker.schedules.saved import SavedSchedules

logger = logging.getLogger("aqworker")

_LONGEST_SLEEP = 1.0  # the wall clock may be set, or the host suspended


class Clock:
    """The wall clock. Tests put their own in its place."""

    def now(self) -> float:
        return time.time()

    async def sleep_until(self, moment: float) -> None:
        while (left := moment - self.now()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(min(left, _LONGEST_SLEEP))


class Scheduler:
    """Sends an app's declared and saved schedules for as long as its `async with` block lasts."""

    def __init__(
        self,
        schedules: Collection[Schedule],
        client: Client,
        clock: Clock | None = None,
        find_task: FindTask = lambda name: None,
    ) -> None:
        self._schedules = schedules
        # Its own connections, which `app.close()` leaves alone.
        self._client = Client(client.settings, client.middleware)
        self._saved = SavedSchedules(self._client, ScheduleCodec(client, find_task))
        self._clock = clock or Clock()
        self._tasks: list[asyncio.Task[None]] = []
        self._hold = contextlib.ExitStack()

    async def status(self, limit: int | None = None) -> list[ScheduleStatus]:
        """Return each schedule with its last and next run: the declared, and then the saved.

        A `limit` keeps only that many of the saved ones, those that are due soonest.
        """
        try:
            await self._client.session().backend.connect()
            declared = await self._declared_statuses()
            await self._timekeeper().catch_up()
            saved = await self._saved.list(limit)
            return [*declared, *(ScheduleStatus(each, each.last, each.next) for each in saved)]
        finally:
            if not self._tasks:
                await self._client.close()

    async def __aenter__(self) -> Self:
        self._hold.enter_context(self._client.settings._held_by(lateness.HOLDER))
        patiently = Outages(lambda e: isinstance(e, TooManyConnections)).retry_until_available
        try:
            await patiently(self._client.session().backend.connect)
            await self._join_roster()
            if self._client.session().backend.store.keeps_records:
                await (timekeeper := self._timekeeper()).catch_up()
                await patiently(lambda: self._saved.refuse_namesakes(self._names()))
                self._tasks.append(spawn(timekeeper.run()))
            for schedule in list(self._schedules):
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

    async def _join_roster(self) -> None:
        """RabbitMQ drops some connections when schedulers race to declare the roster's queue."""
        responder = RollCallResponder(
            self._client.session().backend.broker, self._declared_statuses
        )
        outages = Outages(lambda error: not isinstance(error, ServerRefused))
        try:
            await outages.retry_until_available(responder.join)
        except AqworkerError as error:  # the ticks matter more
            logger.warning("monitors may not see this scheduler: %s", error)
        self._tasks.append(spawn(responder.run()))

    def _names(self) -> set[str]:
        return {schedule.name for schedule in self._schedules}

    def _timekeeper(self) -> Timekeeper:
        return Timekeeper(self._saved, self._client, self._names(), self._clock.now)

    async def _declared_statuses(self) -> list[ScheduleStatus]:
        return await declared_statuses(self._schedules, self._client, self._clock.now())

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
                    for tick in due_ticks(schedule, done, now, started):
                        await ticks.send_tick(tick)
                        done = tick
                    done = now
                    break
                except AqworkerError as error:
                    if not failures:
                        logger.warning("cannot send %s yet: %s", schedule.name, error)
