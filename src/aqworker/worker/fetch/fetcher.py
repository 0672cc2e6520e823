"""Keeping one track's prefetch window full, and as wide as its tasks call for."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import NoReturn

from aqworker.drivers.broker import Consumer, Delivery
from aqworker.runtime.batching import MAX_BYTES, MAX_ITEMS
from aqworker.runtime.outages import Outages
from aqworker.worker.fetch.triage import Triage
from aqworker.worker.fetch.window_rule import WindowRule
from aqworker.worker.reservations import PrefetchWindow, Reservation
from aqworker.worker.run.held_runs import HeldRuns
from aqworker.worker.settle.decide import GIVE_BACK

_CRASHES = attrgetter("crashes")


@dataclass(eq=False)
class Fetcher:
    track: str
    consumer: Consumer
    triage: Triage
    held_runs: HeldRuns
    outages: Outages
    restart: Callable[[], None]
    """Cancels `run`, has the consumer give back what a cancelled fetch took, and runs it again."""
    adapts: bool

    def __post_init__(self) -> None:
        self.window = PrefetchWindow(self.track, self.consumer)
        self.fetching_since: float | None = None
        self._rule = WindowRule()
        self._timer: asyncio.TimerHandle | None = None
        self._asked_for = 0
        self._has_backlog = self._has_surplus = False
        self._verdicts = self._starts = 0

    async def run(self) -> NoReturn:
        if self._has_surplus:
            await self.triage.catch_up()
            self.held_runs.give_back_surplus(self.window)
            self._has_surplus = False
        while True:
            limit = await self._until_worth_fetching()
            self._admit(await self._fetch(limit))

    def stop_adapting(self) -> None:
        self.adapts = False
        self.narrow()

    def narrow(self) -> None:
        """Go back to the usual window, and give back the runs that do not fit in it."""
        window = self.window
        if not window.extra:
            return
        if self._timer:
            self._timer.cancel()
        window.stretch(0)
        self._rule.reset(has_surplus=window.active > window.size)
        if window.active + self._asked_for > window.size:
            self._has_surplus = True
            self.restart()

    async def _until_worth_fetching(self) -> int:
        """Return how many to ask for. Half of a wide window runs while the other is fetched."""
        window = self.window
        # A fetch must not overtake messages that are on their way back to their old places.
        while window.returning or (room := window.room()) <= window.extra // 4:
            await window.until_freed()
        if not window.extra:
            return room
        # A fetch that waits for messages may get long tasks, so it asks for no more than usual.
        return min(room, window.width // 2 if self._has_backlog else window.size)

    async def _fetch(self, limit: int) -> list[Delivery]:
        async def fetch() -> list[Delivery]:
            max_bytes = min(max(1, self.window.bytes_left), MAX_BYTES)
            self.fetching_since = time.monotonic()
            try:
                return await self.consumer.fetch(limit, max_bytes)
            finally:
                self.fetching_since = None

        self._asked_for, asked_at = limit, time.monotonic()
        try:
            deliveries = await self.outages.retry_until_available(fetch)
        finally:
            self._asked_for = 0
        self._has_backlog = len(deliveries) >= min(limit, MAX_ITEMS)
        self._rule.on_fetch(time.monotonic() - asked_at, self._has_backlog)
        return deliveries

    def _admit(self, deliveries: list[Delivery]) -> None:
        """A second death makes suspects, so a worker takes no more redeliveries than usual."""
        window, admit = self.window, self.triage.admit
        reservations = window.reserve(deliveries)
        if any(map(_CRASHES, deliveries)):
            self._rule.distrust()
            if window.extra:
                return self._refuse(reservations)
        for reservation in reservations:
            admit(reservation)
        if self.adapts and not window.extra and self._rule.is_due:
            self._measure()
        return None

    def _refuse(self, reservations: list[Reservation]) -> None:
        """None of them runs before the broker has the others back. They come again in order."""
        self.window.returning.update(reservations)
        for reservation in reservations:
            self.triage.settler.submit(reservation, None, GIVE_BACK)
        self.narrow()

    def _measure(self) -> None:
        """Runs after a fetch, or on a timer while the window is wide."""
        window, rule = self.window, self._rule
        rule.measure(window.size, self._count_finished(), window.settling)
        if not rule.extra:
            return self.narrow()
        if rule.extra != window.extra:
            window.stretch(rule.extra)
        self._timer = asyncio.get_running_loop().call_later(rule.interval, self._measure)
        return None

    def _count_finished(self) -> int:
        """Count the runs since the last call, from totals that are kept anyway.

        Verdicts are also given to messages that do not run, and starts include keyed jobs, so the
        lower count is the nearer. A batch takes one place, however many calls it has.
        """
        tasks = self.held_runs.tasks.values()
        starts = sum(t.started for t in tasks if t.spec.track == self.track and not t.spec.batch)
        finished = min(self.window.verdicts - self._verdicts, starts - self._starts)
        self._verdicts, self._starts = self.window.verdicts, starts
        return max(0, finished)
