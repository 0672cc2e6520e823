"""Sending the ticks of saved schedules. None is kept in memory between two looks at the store.

Schedulers take no lease on a row. They may all read it and try its tick, and the schedule's serial
lets one of them through, as for a declared schedule. Only then is the row advanced.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NoReturn

from aqworker.client import Client
from aqworker.drivers.broker import PAGE
from aqworker.drivers.timetable import SchedulePosition, ScheduleRow
from aqworker.errors import AqworkerError, ImproperlyConfigured
from aqworker.runtime.best_effort import BestEffort
from aqworker.runtime.timing import Backoff
from aqworker.scheduler.ticks import due_ticks, ticks_of
from aqworker.schedules.saved import SavedSchedules

logger = logging.getLogger("aqworker")

POLL = 1.0
"""The longest time between two looks, and so until a new schedule is noticed."""

_FRESH_FOR = 1.0
"""For how long a row that was read is trusted. It may have been changed or deleted since."""
_SHORTEST_RETRY, _LONGEST_RETRY = 0.5, 60.0
_SPARE_LIFETIME = 3600.0


class Timekeeper:
    def __init__(
        self,
        saved: SavedSchedules,
        client: Client,
        declared: Collection[str],
        now: Callable[[], float],
    ) -> None:
        self._saved = saved
        self._client = client
        self._declared = declared
        self._now = now
        self._started = now()
        self._best_effort = BestEffort()
        self._is_outbox_down = False

    async def run(self) -> NoReturn:
        while True:
            async for failures in Backoff():
                try:
                    rest = await self.look()
                    break
                except AqworkerError as error:
                    if not failures:
                        logger.warning("cannot send the saved schedules yet: %s", error)
            await asyncio.sleep(rest)

    async def look(self) -> float:
        """Send a page of the schedules that are due, and return the seconds until the next look."""
        # The clock is read first, so a tick that falls after a change never has the old terms.
        now = int(self._now() * 1000)
        await self.catch_up()
        timetable, next_look = self._saved.timetable, now + round(POLL * 1000)
        upcoming = await timetable.upcoming(next_look, PAGE)
        if not (names := [name for name, due in upcoming.items() if due <= now]):
            return min(upcoming.values(), default=next_look) / 1000 - self._now()
        rows = [row for row in await timetable.read(names) if row and row.position.due <= now]
        if not rows:  # another scheduler was quicker
            return 0
        stale_at = time.monotonic() + _FRESH_FOR
        outcomes = await asyncio.gather(*(self._serve(row, now / 1000, stale_at) for row in rows))
        positions = [position for position, _ in outcomes]
        await timetable.advance(list(zip(rows, positions, strict=True)))
        _report(rows, [error for _, error in outcomes])
        return 0

    async def catch_up(self) -> None:
        """Apply what transactions have committed. Ticks go on while the outbox is out of reach."""
        if self._client.session().backend.outbox is None:
            return
        try:
            while has_more := await self._best_effort.ask(self._saved.apply_page):
                pass
            problem = None if has_more is False else "a server does not answer"
        except AqworkerError as error:
            problem = str(error)
        if problem and not self._is_outbox_down:
            logger.warning("cannot apply transactions' changes to schedules yet: %s", problem)
        self._is_outbox_down = bool(problem)

    async def _serve(
        self, row: ScheduleRow, now: float, stale_at: float
    ) -> tuple[SchedulePosition, Exception | None]:
        """Send a row's ticks. Return its new position, and what has stopped it, if anything."""
        owed, _, last = row.position
        try:
            if row.name in self._declared:
                raise ImproperlyConfigured(
                    "app.schedule has declared that name too, and only the declared one is sent. "
                    "Give app.schedules.save another name, and delete this one"
                )
            schedule = self._saved.codec.decode(row)
            # The serial need only last until the row is advanced, or the tick is too old to send.
            ticks = ticks_of(schedule, self._client, schedule.grace + _SPARE_LIFETIME)
            done = now
            for tick in due_ticks(schedule, row.position.done, now, self._started):
                await ticks.send_tick(tick)
                last = round(tick * 1000)
                owed = last + 1
                if time.monotonic() > stale_at:
                    done = tick
                    break
            return SchedulePosition.before(schedule.next_tick(done), last), None
        except Exception as error:  # one schedule must not stop the others
            wait = min(max((now - owed / 1000) / 10, _SHORTEST_RETRY), _LONGEST_RETRY)
            return SchedulePosition(owed, round((self._now() + wait) * 1000), last), error


def _report(rows: list[ScheduleRow], errors: list[Exception | None]) -> None:
    """Log each cause once, and only at a tick's first try."""
    names_by_cause = defaultdict(list)
    for row, error in zip(rows, errors, strict=True):
        if error is not None and row.position.due == row.position.next:
            names_by_cause[str(error)].append(row.name)
    for cause, (name, *others) in names_by_cause.items():
        more = f" and {len(others)} more" if others else ""
        logger.warning("cannot send the saved schedule %r%s yet: %s", name, more, cause)
