"""All the runs that a worker holds, wherever they wait, and what can be done to them."""

import math
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass

from aqworker.client import lanes
from aqworker.config import units
from aqworker.formats.message import Message
from aqworker.worker.reservations import Reservation
from aqworker.worker.run.loaded_tasks import LoadedTask, LoadedTasks
from aqworker.worker.run.outcomes import Interrupted, Outcome, Throttled
from aqworker.worker.run.runner import Runner
from aqworker.worker.run.runs import Run, RunQueue
from aqworker.worker.run.slots import Slots, Throttle
from aqworker.worker.run.waits.waits import Waits

_SUSPECT_DEFERRAL = (3, 6)

Which = Callable[[Run], bool]


def everything(run: Run) -> bool:
    return True


@dataclass
class HeldRuns:
    runner: Runner
    tasks: LoadedTasks
    isolates_suspects: bool
    """False inside a host program, whose tasks may rely on more than a child can import."""

    def __post_init__(self) -> None:
        self._throttles: dict[str, Throttle] = {}
        self.slots: dict[str, Slots] = {}
        self.waits = Waits(self.tasks, self.slots, self._defer)
        for track in lanes.TRACKS:
            self.slots[track] = Slots(self.runner.start, self._throttles, self.waits)
        self.accepted_queues: Collection[str] = ()
        self._rationing_suspects = False

    def add(self, reservation: Reservation, message: Message, task: LoadedTask) -> None:
        run = self.runner.receive(reservation, message, task, self.waits)
        if reservation.window.track != lanes.SUSPECT:
            self.slots[run.spec.track].offer(run)
        elif self._has_room_for_suspect(run):
            run.isolated = self.isolates_suspects and self.tasks.runs_in_worker(run.spec)
            self._resume(run)
        else:  # it waits in the broker, where the other suspects' deaths do not count against it
            self._defer(run, random.uniform(*_SUSPECT_DEFERRAL))

    def running(self) -> list[Run]:
        """May be called from any thread."""
        return [run for slots in self.slots.values() for run in list(slots.running)]

    def usage(self) -> dict[str, list[int]]:
        """Return how many slots of each kind are busy, and how many there are."""
        inline, pool = self.slots[lanes.INLINE], self.slots[lanes.POOL]
        isolated = self.slots[lanes.SUSPECT].busy
        return {
            "coroutines": [inline.busy + isolated, inline.size + isolated],
            "pool": [pool.busy, pool.size],
        }

    def count_suspended(self) -> int:
        """Count the runs that have given up their slots to wait for a job."""
        return sum(len(slots.suspended) for slots in self.slots.values())

    def active(self) -> list[Run]:
        return sorted(filter(_has_begun, self.running()), key=lambda run: run.began or 0)

    def reserved(self) -> list[Run]:
        starting = [run for run in self.running() if not _has_begun(run)]
        return [*starting, *(run for queued in self._all_queues() for run in queued)]

    def accept_only(self, queues: Collection[str]) -> None:
        """Give back what has come from other queues and has not begun, now and on arrival."""
        self.accepted_queues = queues
        self.give_back(lambda run: run.queue not in queues)

    def give_back(self, which: Which = everything) -> None:
        self.end_unbegun(which, Interrupted())

    def end_unbegun(self, which: Which, outcome: Outcome) -> None:
        for run in [run for queued in self._all_queues() for run in queued.take(which)]:
            self.runner.on_end(run, outcome)
        self.cancel(lambda run: not _has_begun(run) and which(run), outcome)

    def cancel(self, which: Which, reason: Outcome) -> None:
        for run in filter(which, self.running()):
            self.runner.cancel(run, reason)

    def on_permits_lost(self) -> None:
        """Other workers may be given this one's permits, and a limit must not be exceeded."""
        self.cancel(
            lambda run: run.permit is not None and (run.task.stoppable or not _has_begun(run)),
            Interrupted(),
        )

    def close(self) -> None:
        """Start nothing more."""
        self.accepted_queues = ()
        for slots in self.slots.values():
            slots.close()

    async def until_idle(self) -> None:
        for slots in self.slots.values():
            await slots.until_idle()

    def apply_rate_limits(self) -> None:
        """Give each task the throttle that its options call for."""
        for name, task in self.tasks.items():
            rate, old = units.rate(task.spec.rate_limit or 0), self._throttles.get(name)
            if rate == (old.per_second if old else 0):
                continue
            self._throttles.pop(name, None)
            if rate:
                self._throttles[name] = Throttle(rate, self._resume, self._may_hold, self._defer)
            for run in old.queued.take(everything) if old else ():
                self._slots_for(run).offer(run)

    def _resume(self, run: Run) -> None:
        self._slots_for(run).offer_first(run)

    def _may_hold(self, run: Run) -> bool:
        track, window = run.spec.track, run.reservation.window
        rivals = [name for name in self._throttles if self.tasks[name].spec.track == track]
        queued = [self._throttles[name].queued for name in rivals]
        if sum(map(len, queued)) >= window.size - self.slots[track].size:
            return False
        size = sum(each.reservation.size for runs in queued for each in runs)
        return size + run.reservation.size <= window.consumer.budget.size / 2

    def _defer(self, run: Run, delay: float) -> None:
        self.runner.on_end(run, Throttled(delay))

    def _slots_for(self, run: Run) -> Slots:
        apart = self.slots[lanes.SUSPECT]
        return apart if run.isolated and apart.size else self.slots[run.spec.track]

    def _has_room_for_suspect(self, run: Run) -> bool:
        if not self._rationing_suspects and run.most_suspects() == math.inf:
            return True
        held = [*self.active(), *self.reserved(), run]
        allowances = [
            each.most_suspects()
            for each in held
            if each.reservation.window is run.reservation.window
        ]
        self._rationing_suspects = min(allowances) < math.inf
        return len(allowances) <= min(allowances)

    def _all_queues(self) -> list[RunQueue]:
        throttled = [throttle.queued for throttle in self._throttles.values()]
        return [*throttled, *(slots.queued for slots in self.slots.values())]


def _has_begun(run: Run) -> bool:
    return run.began is not None
