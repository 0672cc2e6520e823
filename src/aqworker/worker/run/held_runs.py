"""All the runs that a worker holds, wherever they wait, and what can be done to them."""

import math
import random
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from aqworker.client import lanes
from aqworker.config import units
from aqworker.flow_control.waiters import sequence_of
from aqworker.formats.message import Message, due_since
from aqworker.worker.reservations import PrefetchWindow, Reservation
from aqworker.worker.run.batches.batch_run import BatchRun
from aqworker.worker.run.batches.blame import IsFinal
from aqworker.worker.run.batches.held_batches import HeldBatches
from aqworker.worker.run.loaded_tasks import LoadedTask, LoadedTasks
from aqworker.worker.run.outcomes import Interrupted, Outcome, Throttled
from aqworker.worker.run.runner import Runner
from aqworker.worker.run.runs import Run, RunQueue, Which
from aqworker.worker.run.slots import Slots
from aqworker.worker.run.throttle.ledger import DeferralLedger
from aqworker.worker.run.throttle.room import ThrottleRoom
from aqworker.worker.run.throttle.throttle import Throttle
from aqworker.worker.run.waits.waits import Waits

_SUSPECT_DEFERRAL = (3, 6)


def everything(run: Run) -> bool:
    return True


@dataclass
class HeldRuns:
    runner: Runner
    tasks: LoadedTasks
    isolates_suspects: bool
    """False inside a host program, whose tasks may rely on more than a child can import."""
    is_final: IsFinal

    def __post_init__(self) -> None:
        self._throttles: dict[str, Throttle] = {}
        self.deferrals = DeferralLedger()
        self.slots: dict[str, Slots] = {}
        self.waits = Waits(self.tasks, self.slots, self._defer)
        for track in lanes.TRACKS:
            self.slots[track] = Slots(self._throttles, self.waits)
        self.accepted_queues: Collection[str] = ()
        """The queues whose tasks may start now: consumed, and not paused."""
        self.on_accept: Callable[[Collection[str]], None] = lambda queues: None
        self._rationing_suspects = False
        self.batches = HeldBatches(self.runner, self._slots_for, self._accepts, self.is_final)
        self._throttle_room = ThrottleRoom(
            self._throttles, self.tasks, self.slots, self._slots_for, self.batches.parts
        )

    def add(self, reservation: Reservation, message: Message, task: LoadedTask) -> None:
        run = self.runner.receive(reservation, message, task, self.waits)
        if run.permit and run.permit.is_void:
            self.runner.end_unstarted(run, Interrupted())
        elif reservation.window.track != lanes.SUSPECT:
            if run.spec.batch:
                self.batches.add(run)
            elif run.permit:
                self.slots[run.spec.track].offer_first(run)
            else:
                self.slots[run.spec.track].offer(run)
        elif self._has_room_for_suspect(run):
            run.isolated = self.isolates_suspects and self.tasks.runs_in_worker(run.spec)
            (self.batches.add if run.spec.batch else self._resume)(run)
        else:  # it waits in the broker, where the other suspects' deaths do not count against it
            self._defer(run, random.uniform(*_SUSPECT_DEFERRAL))

    def running(self) -> list[Run]:
        """A batch counts as one. May be called from any thread."""
        return [run for slots in self.slots.values() for run in list(slots.running)]

    def usage(self) -> dict[str, list[int]]:
        """Return how many slots of each kind are busy, and how many there are."""
        inline, pool = self.slots[lanes.INLINE], self.slots[lanes.POOL]
        isolated = self.slots[lanes.SUSPECT].busy
        return {
            "coroutines": [inline.busy + isolated, inline.size + isolated],
            "pool": [pool.busy, pool.size],
        }

    def count_slotless(self) -> int:
        """Count the runs that have given up their slots to wait for a job."""
        return sum(len(slots.slotless) for slots in self.slots.values())

    def begun(self) -> list[Run]:
        """Like `active`, but it may lag behind the pool, and may be called from any thread."""
        return sorted(_jobs(filter(_has_begun, self.running())), key=lambda run: run.began or 0)

    def active(self) -> list[Run]:
        self._recall()
        return self.begun()

    def reserved(self) -> list[Run]:
        self._recall()
        starting = [run for run in self.running() if not _has_begun(run)]
        return _jobs([*starting, *self._queued(), *self.batches.aside])

    def throttled(self) -> list[Run]:
        """Return those of the reserved runs that wait for their turns under a `rate_limit`."""
        return _jobs(run for throttle in self._throttles.values() for run in throttle.queued)

    def may_start_within(self, seconds: float) -> bool:
        """Whether a run waits that needs only a slot, or a turn that is so near."""
        return any(slots.queued for slots in self.slots.values()) or any(
            throttle.has_turn_within(seconds) for throttle in self._throttles.values()
        )

    def accept_only(self, queues: Collection[str]) -> None:
        """Give back what has come from other queues and has not begun, now and on arrival."""
        self.accepted_queues = queues
        self.give_back(lambda run: run.queue not in queues)
        self.on_accept(queues)

    def give_back(self, which: Which = everything) -> None:
        self.end_unbegun(which, Interrupted())

    def give_back_surplus(self, window: PrefetchWindow) -> None:
        """Give back the runs that would start last, until a window is no longer overfull."""
        self._recall()
        queued = [
            run
            for run in reversed(self.slots[window.track].queued)
            if run.reservation.window is window and run not in self.batches.parts
        ]
        surplus = set(_jobs(queued[: max(0, window.active - window.size)]))
        window.returning.update(run.reservation for run in surplus)
        self.give_back(surplus.__contains__)

    def give_back_outdated(self) -> None:
        """After a reload, these runs arrive again, and then wait as their tasks now say."""
        self.give_back(_is_outdated)

    def end_unbegun(self, which: Which, outcome: Outcome) -> None:
        def is_over(run: Run) -> bool:
            return not run.items if isinstance(run, BatchRun) else which(run)

        self._recall()
        self.batches.end_waiting(self._queued(), which, outcome)
        for run in [run for queued in self._all_queues() for run in queued.take(is_over)]:
            run.runner.end_unstarted(run, outcome)
        self._cancel([run for run in self.running() if not _has_begun(run)], which, outcome)

    def cancel(self, which: Which, reason: Outcome) -> None:
        self._recall()
        self._cancel(self.running(), which, reason)

    def on_permits_lost(self) -> None:
        """Other workers may be given this one's keyed jobs, and orders and limits must hold."""
        self.give_back(lambda run: run.permit is not None)
        self.cancel(lambda run: _is_exclusive(run) and run.task.stoppable, Interrupted())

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
        self._recall()
        for name, task in self.tasks.items():
            rate, old = units.rate(task.spec.rate_limit or 0), self._throttles.get(name)
            if rate == (old.per_second if old else 0):
                continue
            if old is None:
                self._throttles[name] = Throttle(rate, self._throttle_room, self._defer_throttled)
            elif rate:
                old.set_rate(rate)
            else:
                for run in self._throttles.pop(name).queued.take(everything):
                    self._slots_for(run).offer(run)

    def on_turned_away(self, message: Message) -> None:
        """Note a message that has arrived and gets no run."""
        if throttle := self._throttles.get(message.task):
            throttle.forget(message)

    def _recall(self) -> None:
        self.slots[lanes.POOL].recall()

    def _cancel(self, runs: list[Run], which: Which, reason: Outcome) -> None:
        for run in runs:
            if isinstance(run, BatchRun):
                self.batches.cancel(run, which, reason)
            elif which(run):
                self.runner.cancel(run, reason)

    def _accepts(self, run: Run) -> bool:
        return run.queue in self.accepted_queues and not any(map(_is_outdated, run.jobs))

    def _resume(self, run: Run) -> None:
        self._slots_for(run).offer_first(run)

    def _defer_throttled(self, run: Run, delay: float) -> None:
        for job in run.jobs:
            self.deferrals.add(job.queue, delay, due_since(job.message))
        self._defer(run, delay)

    def _defer(self, run: Run, delay: float) -> None:
        run.runner.end_unstarted(run, Throttled(delay))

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

    def _queued(self) -> list[Run]:
        return [run for queued in self._all_queues() for run in queued]

    def _all_queues(self) -> list[RunQueue]:
        throttled = [throttle.queued for throttle in self._throttles.values()]
        return [*throttled, *(slots.queued for slots in self.slots.values())]


def _jobs(runs: Iterable[Run]) -> list[Run]:
    return [job for run in runs for job in run.jobs]


def _has_begun(run: Run) -> bool:
    return run.began is not None


def _is_outdated(run: Run) -> bool:
    """Whether a reload has changed how its task's calls are batched, or whether they are."""
    return run.spec.batch != run.task.spec.batch


def _is_exclusive(run: Run) -> bool:
    """Whether a job's permit keeps other jobs from running."""
    limit = run.spec.limit
    return bool(run.permit and ((limit and limit.concurrency) or sequence_of(run.message)))
