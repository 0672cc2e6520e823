"""Recognising waits that cannot end, which raise, and waits that may not, which are logged.

A doubt is only logged, because another worker may well run the awaited job.
"""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from aqworker.client import lanes
from aqworker.formats.waits import Wait, ids_held_up_by
from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.slots import Slots
from aqworker.worker.run.waits.room import Waiter, WaitingRoom

logger = logging.getLogger("aqworker")

_REPEAT_AFTER = 600.0


@dataclass
class Deadlocks:
    room: WaitingRoom
    tasks: LoadedTasks
    _warned: dict[tuple[str, str], float] = field(default_factory=dict)

    def warn(self, subject: str, template: str, *values: object) -> None:
        """Log at once, and then seldom, since every job of a backlog would say the same."""
        now = time.monotonic()
        if now - self._warned.get((subject, template), -math.inf) > _REPEAT_AFTER:
            self._warned[subject, template] = now
            logger.warning(template, *values)

    def why_endless(self, waiter: Waiter, wait: Wait) -> str | None:
        """Say why a wait that is about to begin can never end, if that is certain."""
        run = waiter.run
        if wait.endless and self._leads_back(waiter, wait):
            return f"{run} waits for {wait.task}[{wait.id}], which in turn waits for it"
        is_known = wait.queue is not None and wait.limit_key == run.message.limit_key
        if wait.endless and is_known and _permits_needed(waiter, wait) == 1:
            return (
                f"{run} holds the only permit of its Limit, and waits for job {wait.id!r}, which "
                "needs that permit. Give that job another limit_key, or do not wait for it"
            )
        return None

    def check_permits(self, waiter: Waiter, wait: Wait) -> None:
        for holder in (waiter, *self.room.above(waiter.run.message)):
            if permits := _permits_needed(holder, wait):
                self.warn(
                    wait.task,
                    "%s keeps its permit while it waits for job %r, which is under the same Limit. "
                    "They deadlock once all %d permits are held like that. "
                    "Give the awaited job another limit_key, or do not wait for it",
                    *(holder.run, wait.id, permits),
                )

    def check_slots(self, waiter: Waiter, wait: Wait) -> None:
        """Call it when a run that has to keep its slot begins a wait."""
        if not is_clogged(waiter):
            return
        track, waits = waiter.run.spec.track, [(waiter.run, wait)]
        if len(waiter.waits) == 1:  # it has just taken the last slot, so earlier waits matter now
            blocked = [self.room.waiters[run] for run in waiter.slots.blocked]
            waits = [(each.run, its) for each in blocked for its in each.waits.values()]
        for run, each in waits:
            task = self.tasks.get(each.task)
            if task and task.spec.track == track and not each.started:
                self.warn(
                    track,
                    "possible deadlock: every %s is held by a task that waits for a job, and "
                    "%s waits for %s[%s], which needs one too. Unless a wait ends, only another "
                    "worker can run it. "
                    "Make the waiting task a coroutine that awaits result(), or use a workflow",
                    *(_slot_name(track), run, each.task, each.id),
                )

    def report_stall(self, track: str, slots: Slots, seconds: float) -> None:
        self.warn(
            track,
            "no %s has come free for %g s, and %d tasks wait for jobs, or for a slot to go on in. "
            "This is a deadlock if the tasks in the slots, such as %s, need those jobs, or a lock "
            "or connection that a waiting task holds. If they are only slow, ignore this",
            *(_slot_name(track), seconds, len(slots.aside) + len(slots.blocked)),
            next(iter(slots.running - slots.aside), "none"),
        )

    def _leads_back(self, waiter: Waiter, wait: Wait) -> bool:
        own, seen, ids = ids_held_up_by(waiter.run.message), set(), [wait.id]
        while ids:
            if (id := ids.pop()) in own:
                return True
            if id not in seen:
                seen.add(id)
                ids += self._awaited_by(id)
        return False

    def _awaited_by(self, id: str) -> Iterator[str]:
        if waiter := self.room.find(id):
            yield from (wait.id for wait in waiter.waits.values() if wait.endless)


def is_clogged(waiter: Waiter) -> bool:
    """Whether runs that wait in their slots leave no slot, or no prefetch, for any other."""
    slots, window = waiter.slots, waiter.run.reservation.window
    return (
        len(slots.blocked) >= min(slots.size, window.size)
        or sum(run.reservation.size for run in slots.blocked) >= window.consumer.budget.size
    )


def _permits_needed(holder: Waiter, wait: Wait) -> int | None:
    """Return the Limit's concurrency, if a waiter has a permit that the awaited job may need."""
    run = holder.run
    if run.permit is None or run.spec.limit is None or wait.task != run.message.task:
        return None
    has_other_key = wait.queue is not None and wait.limit_key != run.message.limit_key
    return None if has_other_key or wait.started else run.spec.limit.concurrency


def _slot_name(track: str) -> str:
    return "place in the pool" if track == lanes.POOL else "slot for coroutines and threads"
