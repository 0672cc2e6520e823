"""What a run waits for in the worker: a slot, and its turn under its task's rate limit."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from aqworker.worker.run.runs import Run, RunQueue

_TIMER_SLACK = 0.005
_LONGEST_SPACING = 5.0
_HORIZON = 10.0
_CROWDED_SPACING = 0.005


@dataclass
class Throttle:
    """One worker's rate limit on one task. A run that waits for its turn holds no slot."""

    per_second: float
    resume: Callable[[Run], None]
    """Puts a run first among those that wait for a slot."""
    may_hold: Callable[[Run], bool]
    """Says whether another throttled run would still leave prefetch enough to fill the slots."""
    defer: Callable[[Run, float], None]
    """Has a run wait in the broker instead."""

    def __post_init__(self) -> None:
        self.interval = 1 / self.per_second
        self.queued = RunQueue()
        self._loop = asyncio.get_running_loop()
        self._next_start = 0.0
        self._next_return = 0.0
        self._resumed: Run | None = None
        self._timer: asyncio.TimerHandle | None = None

    def lets_start(self, run: Run) -> bool:
        """Asked when there is a slot for the run. After a no, the throttle keeps or defers it."""
        now, had_waited = self._loop.time(), run is self._resumed
        if allowed := now >= self._next_start and (had_waited or not self.queued):
            # A timer that fires a little late must not lower the rate.
            self._next_start = max(self._next_start, now - _TIMER_SLACK) + self.interval
        elif had_waited:
            self.queued.appendleft(run)
        elif self.may_hold(run):
            self.queued.append(run)
        else:
            self.defer(run, self._return_time(now) - now)
        self._arm()
        return allowed

    def _return_time(self, now: float) -> float:
        """Bring deferred tasks back as their turns come.

        Beyond the horizon they come back closer together, and may be deferred again. So lifting a
        limit takes effect soon, and however many wait, the broker sees only a bounded trickle.
        """
        queued = max(self._next_start - now, 0) + len(self.queued) * self.interval
        ahead = max(self._next_return - now, min(queued, _LONGEST_SPACING))
        spacing = _LONGEST_SPACING if ahead < _HORIZON else _CROWDED_SPACING
        self._next_return = now + ahead + min(self.interval, spacing)
        return now + ahead

    def _arm(self) -> None:
        if self.queued and self._timer is None:
            self._timer = self._loop.call_at(self._next_start, self._on_turn)

    def _on_turn(self) -> None:
        while self.queued and self._loop.time() >= (due := self._next_start):
            self._resumed = self.queued.popleft()
            self.resume(self._resumed)
            if self._next_start == due:  # the run is waiting for a slot, so look again later
                self._timer = self._loop.call_later(min(self.interval, 1), self._on_turn)
                return
        self._timer = None
        self._arm()


class WaitGate(Protocol):
    """Has a say in the start of each run whose task is known to wait for other jobs."""

    tasks: set[str]

    def lets_start(self, run: Run, slots: "Slots") -> bool:
        """After a no, the gate has deferred the run."""

    def defer(self, run: Run) -> None: ...

    def on_end(self, run: Run) -> None: ...


@dataclass
class Slots:
    start: Callable[[Run, Callable[[Run], None]], None]
    """Gets a run that has a slot, and the function that frees the slot again."""
    throttles: Mapping[str, Throttle]
    gate: WaitGate

    def __post_init__(self) -> None:
        self.size = 0
        self.running: set[Run] = set()
        """Every run that has been started and has not ended, with or without a slot."""
        self.queued = RunQueue()
        """The runs that have not been started, in the order in which they will be."""
        self.suspended: set[Run] = set()
        """The running ones that have given up their slots to wait for a job."""
        self.blocked: set[Run] = set()
        """The running ones that wait for a job in their slots."""
        self.may_wait: set[Run] = set()
        """The running ones in slots that have not waited yet, though their tasks are known to."""
        self._returning: OrderedDict[Run, asyncio.Future[None]] = OrderedDict()
        self._most_running = 0
        self._is_stalled = False
        self._closed = False
        self._freed = asyncio.Event()

    @property
    def busy(self) -> int:
        return len(self.running) - len(self.suspended)

    @property
    def may_be_stuck(self) -> bool:
        """Whether waits are under way, and would be held up if no slot came free."""
        is_full = len(self.may_wait) + len(self.blocked) >= self.size
        has_waits = self.suspended or self.blocked
        return bool(self._returning or (has_waits and (is_full or self._keeps_last_slot())))

    def resize(self, size: int) -> None:
        self.size = size
        self._refill()

    def set_stalled(self, is_stalled: bool) -> None:
        """In a stall, runs that may not have the last slot make way for the jobs behind them."""
        self._is_stalled = is_stalled
        self._fill()

    def offer(self, run: Run) -> None:
        """Have a run wait behind those of its own priority or a higher one."""
        place = len(self.queued)
        if priority := run.message.priority:
            while place and self.queued[place - 1].message.priority < priority:
                place -= 1
        self.queued.insert(place, run)
        self._fill()

    def offer_first(self, run: Run) -> None:
        self.queued.appendleft(run)
        self._fill()

    def suspend(self, run: Run) -> None:
        """Give a run's slot to the next. If it was in line for one, it need wait no longer."""
        self._dismiss(run)
        self.suspended.add(run)
        self._refill()

    def block(self, run: Run) -> None:
        """Note that a run waits for a job, and has to keep its slot."""
        self.resume(run)
        self.blocked.add(run)

    def line_up(self, run: Run) -> asyncio.Future[None]:
        """Give a run that is suspended the next free slot, ahead of any new run."""
        self._returning[run] = turn = asyncio.get_running_loop().create_future()
        self._refill()
        return turn

    def resume(self, run: Run) -> None:
        """Count a run as busy, even if there is no slot for it. No other starts until there is."""
        self._dismiss(run)
        self._refill()

    def close(self) -> None:
        """Start nothing more."""
        self._closed = True

    async def until_idle(self) -> None:
        while self.running:
            self._freed.clear()
            await self._freed.wait()

    def _fill(self) -> None:
        while self.queued and len(self.running) < self._most_running and not self._closed:
            run = self.queued.popleft()
            if (is_gated := run.spec.name in self.gate.tasks) and self._keeps_last_slot():
                if not self._is_stalled:
                    return self.queued.appendleft(run)
                self.gate.defer(run)
                continue
            if (throttle := self.throttles.get(run.spec.name)) and not throttle.lets_start(run):
                continue
            if is_gated:
                if not self.gate.lets_start(run, self):
                    continue
                self.may_wait.add(run)
            self.running.add(run)
            self.start(run, self._free)
        return None

    def _refill(self) -> None:
        while self._returning and self.busy < self.size:
            self._dismiss(next(iter(self._returning)))
        self._most_running = self.size + len(self.suspended)
        self._fill()

    def _keeps_last_slot(self) -> bool:
        """Runs of one task often need one lock, or connections from one pool. If those that wait
        hold it, and the others filled every slot, none could come back to release it.
        """
        taken = len(self.may_wait) + len(self.blocked)
        return bool(self.suspended and self.may_wait) and taken >= self.size - 1

    def _dismiss(self, run: Run) -> None:
        """Have a run count as plainly busy."""
        for runs in (self.suspended, self.blocked, self.may_wait):
            runs.discard(run)
        if turn := self._returning.pop(run, None):
            turn.set_result(None)

    def _free(self, run: Run) -> None:
        self.running.remove(run)
        if self._returning or run.spec.name in self.gate.tasks:
            self._dismiss(run)
            self.gate.on_end(run)
            self._refill()
        else:
            self._fill()
        self._freed.set()
