"""What a run waits for in the worker: a slot, and its turn under its task's rate limit."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import methodcaller
from typing import Protocol

from aqworker.worker.run.runs import Run, RunQueue, Which
from aqworker.worker.run.throttle.throttle import Throttle


class WaitGate(Protocol):
    """Has a say in the start of each run whose task is known to wait for other jobs."""

    tasks: set[str]

    def lets_start(self, run: Run, slots: "Slots") -> bool:
        """After a no, the gate has deferred the run."""

    def book(self, run: Run, slots: "Slots") -> None:
        """Note a run that starts whatever the gate would say."""

    def defer(self, run: Run) -> None: ...

    def on_end(self, run: Run) -> None: ...


class SendsAhead(Protocol):
    """Sends queued runs to the processes of busy slots. See pool/send_ahead.py."""

    def __len__(self) -> int:
        """Count the runs that have been sent ahead and have no slot yet."""

    def wake(self) -> None: ...

    def recall(self) -> None: ...


@dataclass
class Slots:
    throttles: Mapping[str, Throttle]
    gate: WaitGate

    def __post_init__(self) -> None:
        self.size = 0
        self.running: set[Run] = set()
        """Every run that has been started and has not ended, with or without a slot."""
        self.queued = RunQueue()
        """The runs that have not been started, in the order in which they will be."""
        self.slotless: set[Run] = set()
        """The running ones that have given up their slots to wait for a job."""
        self.blocked: set[Run] = set()
        """The running ones that wait for a job in their slots."""
        self.may_wait: set[Run] = set()
        """The running ones in slots that have not waited yet, though their tasks are known to."""
        self.keyed: set[Run] = set()
        """The running keyed jobs that have never given up their slots."""
        self.kept = 0
        """How many slots only keyed jobs may have, with those that they are in."""
        self.changed = asyncio.Event()
        """Is set when a slot may have come free for a keyed job."""
        self.send_ahead: SendsAhead | None = None
        self._lowest_sent_ahead = math.inf
        """No run that has been sent ahead has a lower priority."""
        self._returning: OrderedDict[Run, asyncio.Future[None]] = OrderedDict()
        self._most_running = 0
        self._is_stalled = False
        self._closed = False
        self._emptied = asyncio.Event()

    @property
    def busy(self) -> int:
        return len(self.running) - len(self.slotless)

    @property
    def free(self) -> int:
        return max(0, self._most_running - len(self.running))

    @property
    def waiting(self) -> int:
        """Count the runs that need only a slot, here or in a pool process."""
        return len(self.queued) + len(self.send_ahead or ())

    @property
    def may_be_stuck(self) -> bool:
        """Whether waits are under way, and would be held up if no slot came free."""
        is_full = len(self.may_wait) + len(self.blocked) >= self.size
        has_waits = self.slotless or self.blocked
        return bool(self._returning or (has_waits and (is_full or self._keeps_last_slot())))

    def resize(self, size: int) -> None:
        if size < self.size:
            self.recall()
        self.size = size
        self._refill()

    def keep(self, count: int) -> None:
        if count != self.kept:
            self.kept = count
            self._fill()

    def set_stalled(self, is_stalled: bool) -> None:
        """In a stall, runs that may not have the last slot make way for the jobs behind them."""
        self._is_stalled = is_stalled
        self._fill()

    def offer(self, run: Run) -> None:
        """Have a run wait behind those of its own priority or a higher one."""
        if (priority := run.message.priority) > self._lowest_sent_ahead:
            self.recall()
        queued = self.queued
        if queued and queued[-1].message.priority < priority:
            overtaken = takewhile(methodcaller("yields_to", priority), reversed(queued))
            queued.insert(len(queued) - len(list(overtaken)), run)
        else:
            queued.append(run)
        if len(self.running) < self._most_running or self.send_ahead is not None:
            self._fill()

    def offer_first(self, run: Run) -> None:
        """Have a run wait behind keyed jobs only, whose permits are idle meanwhile."""
        self.recall()
        place = 0
        while place < len(self.queued) and self.queued[place].permit:
            place += 1
        self.queued.insert(place, run)
        self._fill()

    def offer_first_of_priority(self, run: Run) -> None:
        """Like `offer_first`, but a run from the broker also waits behind higher priorities."""
        self.recall()
        self._insert_first_of_priority(run)
        self._fill()

    def take_to_send_ahead(self, fits: Which) -> Run | None:
        """Dequeue the next run, if it fits and needs no check before it inherits a busy slot."""
        if not self.queued or self.kept or self._closed or len(self.running) != self.size:
            return None
        name = (run := self.queued[0]).spec.name
        if run.permit or name in self.throttles or name in self.gate.tasks:
            return None
        if not (fits(run) and run.runner.may_be_sent_ahead(run)):
            return None
        self._lowest_sent_ahead = run.message.priority
        return self.queued.popleft()

    def pass_on(self, ending: Run, successor: Run) -> None:
        """Give a run's slot to the one that was sent ahead to the same pool process."""
        self.running.remove(ending)
        self.running.add(successor)

    def adopt(self, run: Run, began: float) -> None:
        """Note that a pool process has started a run that had inherited its slot."""
        if run.spec.name in self.gate.tasks:  # which was not known when it was sent
            self.gate.book(run, self)
            self.may_wait.add(run)
        run.runner.adopt(run, self._free, began)

    def take_back(self, runs: Sequence[Run]) -> None:
        """Queue runs that were sent ahead and have not started. The first may have a slot."""
        for run in reversed(runs):
            self._insert_first_of_priority(run)
        if runs[0] in self.running:
            self._free(runs[0])
        else:
            self._fill()

    def recall(self) -> None:
        """Bring every run that was sent ahead up to date: it is queued, has begun or has ended.

        Nothing starts meanwhile, so that the caller can first deal with the queued ones.
        """
        if self.send_ahead is None or self._lowest_sent_ahead == math.inf:
            return
        self._lowest_sent_ahead = math.inf
        was_closed, self._closed = self._closed, True
        try:
            self.send_ahead.recall()
        finally:
            self._closed = was_closed
        asyncio.get_running_loop().call_soon(self._fill)

    def vacate(self, run: Run) -> None:
        """Give a run's slot to the next. If it was in line for one, it need wait no longer."""
        self._dismiss(run)
        self.keyed.discard(run)
        self.slotless.add(run)
        self._refill()

    def block(self, run: Run) -> None:
        """Note that a run waits for a job, and has to keep its slot."""
        self.resume(run)
        self.blocked.add(run)

    def line_up(self, run: Run) -> asyncio.Future[None]:
        """Give a run that is slotless the next free slot, before any new run."""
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
        self.recall()

    async def until_idle(self) -> None:
        while self.running:
            self._emptied.clear()
            await self._emptied.wait()

    def _fill(self) -> None:
        while self.queued and len(self.running) < self._most_running and not self._closed:
            if self.kept and not self.queued[0].permit and self.free <= self.kept - len(self.keyed):
                break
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
            if run.permit:
                self.keyed.add(run)
            self.running.add(run)
            run.runner.start(run, self._free)
        if self.send_ahead is not None and self.queued:
            self.send_ahead.wake()
        return None

    def _insert_first_of_priority(self, run: Run) -> None:
        place, above = 0, math.inf if run.permit else run.message.priority + 1
        while place < len(self.queued) and not self.queued[place].yields_to(above):
            place += 1
        self.queued.insert(place, run)

    def _refill(self) -> None:
        while self._returning and self.busy < self.size:
            self._dismiss(next(iter(self._returning)))
        self._most_running = self.size + len(self.slotless)
        self._fill()
        self.changed.set()

    def _keeps_last_slot(self) -> bool:
        """Runs of one task often need one lock, or connections from one pool. If those that wait
        hold it, and the others filled every slot, none could come back to release it.
        """
        taken = len(self.may_wait) + len(self.blocked)
        return bool(self.slotless and self.may_wait) and taken >= self.size - 1

    def _dismiss(self, run: Run) -> None:
        """Have a run count as plainly busy."""
        for runs in (self.slotless, self.blocked, self.may_wait):
            runs.discard(run)
        if turn := self._returning.pop(run, None):
            turn.set_result(None)

    def _free(self, run: Run) -> None:
        self.running.discard(run)  # unless it has passed its slot on
        if self._returning or self.kept or run.permit or run.spec.name in self.gate.tasks:
            self.keyed.discard(run)
            self._dismiss(run)
            self.gate.on_end(run)
            self._refill()
        else:
            self._fill()
        if not self.running:
            self._emptied.set()
