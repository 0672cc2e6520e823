"""Letting a task's runs start at its rate and by rank, and holding or deferring the others."""

import asyncio
import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from aqworker.formats.message import Message
from aqworker.worker.run.runs import Run, RunQueue
from aqworker.worker.run.throttle.deferred import GRACE, HORIZON, DeferredJobs
from aqworker.worker.run.throttle.ranks import Rank, Ranks

LEAD = 1.0
"""A deferred job comes back this long before its turn, since no broker's delays are exact."""
MOST_NEAR = 500
"""How many runs are held for their turns being near, whether or not the prefetch has room."""

_NEAR_IN_BACKLOG = 30.0
_TIMER_SLACK = 0.005
_SHORTEST_DELAY = 0.05


class Room(Protocol):
    """Where a throttled run can wait in the worker."""

    def has_space(self, run: Run, is_near: bool) -> bool: ...

    def make_space(self, run: Run) -> None:
        """Take a run out of the prefetch, if it would leave too little to fill the slots."""

    def must_stay(self, run: Run) -> bool: ...

    def resume(self, run: Run) -> None:
        """Put a run first among those of its priority that wait for a slot."""

    def awaits_slot(self, run: Run) -> bool: ...


@dataclass
class Throttle:
    """One worker's rate limit on one task. A run that waits for its turn holds no slot."""

    per_second: float
    room: Room
    defer: Callable[[Run, float], None]
    """Has a run wait in the broker."""

    def __post_init__(self) -> None:
        self.queued = RunQueue()
        """The runs that it holds, by rank."""
        self._ranks, self._deferred = Ranks(), DeferredJobs()
        self._loop = asyncio.get_running_loop()
        self._next_start = self._next_supply = self._probed_at = self._resumed_at = -math.inf
        self._next_shed = -math.inf
        self._resumed: Run | None = None
        self._slot_wait = 0.0
        """About how long a run whose turn has come waits for a slot."""
        self._timer: asyncio.TimerHandle | None = None

    def set_rate(self, per_second: float) -> None:
        self.per_second = per_second
        self._next_start = self._next_shed = -math.inf
        self._arm()

    def lets_start(self, run: Run) -> bool:
        """Asked when there is a slot for the run. After a no, the throttle keeps or defers it."""
        now = self._loop.time()
        if run is self._resumed:
            self._resumed = None
            self._slot_wait += (now - self._resumed_at - self._slot_wait) / 4
        elif run.rank is None:
            run.rank = self._rank(run, now)
        is_first = not self.queued or _rank_of(run) < _rank_of(self.queued[0])
        if allowed := is_first and now >= self._next_start and not self._waits_until(run, now):
            # A timer that fires a little late must not lower the rate.
            self._next_start = max(self._next_start, now - _TIMER_SLACK) + 1 / self.per_second
            self._ranks.on_start(_rank_of(run))
            if not run.reservation.counted:
                run.reservation.window.resume(run.reservation)
        else:
            self._hold_or_defer(run, now)
        self._arm()
        return allowed

    def has_turn_within(self, seconds: float) -> bool:
        return bool(self.queued) and self._next_start < self._loop.time() + seconds

    def forget(self, message: Message) -> None:
        """Stop waiting for a job that has come back, and will not run."""
        self._deferred.forget(message)
        self._arm()

    def _rank(self, run: Run, now: float) -> Rank:
        if not (self.queued or self._deferred or self._resumed):
            self._ranks.clear()
        known = [self._deferred.on_arrival(job.message, job.waited() or 0, now) for job in run.jobs]
        return min(filter(None, known), default=None) or self._ranks.new(run.jobs[0].message)

    def _waits_until(self, run: Run, now: float) -> float | None:
        """If a deferred job has to start first, return when it will be overdue."""
        first = self._deferred.awaited(now)
        return first.due + GRACE if first and first.rank < _rank_of(run) else None

    def _hold_or_defer(self, run: Run, now: float) -> None:
        if _has_scarce_permit(run):
            return self._defer(run, now)
        is_near, rank = self._is_near(run, now), _rank_of(run)
        while not self.room.has_space(run, is_near and len(self.queued) < MOST_NEAR):
            if (last := self._last_that_may_go()) is None or _rank_of(last) < rank:
                return self._defer(run, now)
            self.queued.remove(last)
            self._defer(last, now)
        self.room.make_space(run)
        return bisect.insort(self.queued, run, key=_rank_of)

    def _last_that_may_go(self) -> Run | None:
        return next((run for run in reversed(self.queued) if not self.room.must_stay(run)), None)

    def _held_ahead(self, run: Run) -> int:
        return bisect.bisect_left(self.queued, _rank_of(run), key=_rank_of)

    def _is_near(self, run: Run, now: float) -> bool:
        """Whether a run is likely to start too soon for another trip through the broker."""
        ahead, deferred = self._held_ahead(run), self._deferred
        if not deferred.are_shared:
            ahead += deferred.count_ahead(_rank_of(run))
        slot_wait = max(self._slot_wait, now - self._resumed_at if self._resumed else 0)
        wait = max(self._next_start - now, 0) + ahead * (1 / self.per_second + slot_wait)
        near = _NEAR_IN_BACKLOG if deferred.is_reading_backlog(now) else 2 * LEAD + deferred.lag
        return ahead < MOST_NEAR and wait <= near

    def _defer(self, run: Run, now: float, at_most: float = math.inf) -> None:
        rank, deferred = _rank_of(run), self._deferred
        position = self._held_ahead(run) + deferred.count_ahead(rank)
        turn = max(self._next_start - now, 0) + position / self.per_second
        lead = min(LEAD + deferred.lag, MOST_NEAR / 2 / self.per_second)
        latest = min(max(turn - lead, min(turn / 2, LEAD), _SHORTEST_DELAY), at_most)
        if _has_scarce_permit(run):  # it cannot wait here, so it must not come back early
            latest = max(turn, _TIMER_SLACK)
        if deferred.are_shared and (supply := max(self._next_supply - now, LEAD)) < HORIZON:
            # Many of the jobs ahead go to other workers, so see to it that each turn gets a job.
            self._next_supply, latest = now + supply + 1 / self.per_second, min(latest, supply)
        self.defer(run, deferred.add(run.jobs[0].message, rank, position, latest, now))

    def _arm(self, after: float = 0) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self.queued:
            when = max(self._next_start, self._loop.time() + after)
            self._timer = self._loop.call_at(when, self._on_turn)

    def _on_turn(self) -> None:
        self._shed(self._loop.time())
        while self.queued and (now := self._loop.time()) >= self._next_start:
            if self._resumed and self.room.awaits_slot(self._resumed):
                return self._arm(after=LEAD / 4)
            self._resumed = None
            if overdue_at := self._waits_until(self.queued[0], now):
                return self._arm(after=self._probe(overdue_at, now) - now)
            self._resumed, self._resumed_at = self.queued.popleft(), now
            self.room.resume(self._resumed)
        return self._arm()

    def _shed(self, now: float) -> None:
        """Let other workers have the runs beyond the prefetch that no longer count as near."""
        if now < self._next_shed:
            return
        self._next_shed = now + LEAD
        for run in self.queued.copy():
            if not (run.reservation.counted or self.room.must_stay(run) or self._is_near(run, now)):
                self.queued.remove(run)
                self._defer(run, now)

    def _probe(self, overdue_at: float, now: float) -> float:
        """Send a run through the queue, behind an overdue job. If it is back first, that is gone.

        Return when to look again.
        """
        if now < (next_probe := max(overdue_at, self._probed_at + GRACE / 2)):
            return next_probe
        self._probed_at = now
        if last := self._last_that_may_go():
            self.queued.remove(last)
            self._defer(last, now, at_most=_SHORTEST_DELAY)
        return now + GRACE / 2


def _has_scarce_permit(run: Run) -> bool:
    """Whether a run would keep other jobs from a Limit's concurrency while it waited."""
    return bool(run.permit and run.spec.limit and run.spec.limit.concurrency)


def _rank_of(run: Run) -> Rank:
    assert run.rank is not None
    return run.rank
