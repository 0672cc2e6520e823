"""Recognising waits that cannot end, which raise, and waits that may not, which are logged.

A doubt is only logged, because another worker may well run the awaited job.
"""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from aqworker.client import lanes
from aqworker.flow_control.limit import terms_of
from aqworker.flow_control.waiters import full_sequence
from aqworker.formats.waits import Wait, ids_held_up_by
from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.slots import Slots
from aqworker.worker.run.waits.room import Booking, WaitingRoom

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

    def why_endless(self, booking: Booking, wait: Wait) -> str | None:
        """Say why a wait that is about to begin can never end, if that is certain."""
        run = booking.run
        if wait.endless and self._leads_back(booking, wait):
            return f"{run} waits for {wait.task}[{wait.id}], which in turn waits for it"
        is_known = wait.knows_limit_key and wait.limit_key == run.message.limit_key
        if wait.endless and is_known and self._permits_needed(booking, wait) == 1:
            return (
                f"{run} holds the only permit of its Limit, and waits for job {wait.id!r}, which "
                "needs that permit. Give that job another limit_key, or do not wait for it"
            )
        return None

    def check_permits(self, booking: Booking, wait: Wait) -> None:
        for holder in (booking, *self.room.above(booking.run.message)):
            if permits := self._permits_needed(holder, wait):
                self.warn(
                    wait.task,
                    "%s keeps its permit while it waits for job %r, which is under the same Limit. "
                    "They deadlock once all %d permits are held like that. "
                    "Give the awaited job another limit_key, or do not wait for it",
                    holder.run,
                    wait.id,
                    permits,
                )

    def check_order(self, booking: Booking, wait: Wait) -> None:
        """A wait that is certain to be endless has been refused already, in the task's process."""
        for holder in (booking, *self.room.above(booking.run.message)) if wait.sequence else ():
            if wait.sequence == full_sequence(holder.run.message, holder.run.queue):
                self.warn(
                    wait.task,
                    "possible deadlock: %s waits for job %r, which cannot start until %s has "
                    "ended, since it has the same ordered_by or debounce key. "
                    "Give the awaited job another key, or do not wait for it",
                    booking.run,
                    wait.id,
                    holder.run,
                )

    def check_slots(self, booking: Booking, wait: Wait) -> None:
        """Call it when a run that has to keep its slot begins a wait."""
        if not blocks_every_slot(booking):
            return
        track, waits = booking.run.spec.track, [(booking.run, wait)]
        if len(booking.waits) == 1:  # it has just taken the last slot, so earlier waits matter now
            blocked = [self.room.bookings[run] for run in booking.slots.blocked]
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
                    _slot_name(track),
                    run,
                    each.task,
                    each.id,
                )

    def report_stall(self, track: str, slots: Slots, seconds: float) -> None:
        self.warn(
            track,
            "no %s has come free for %g s, and tasks (%d) wait for jobs or to go on afterwards. "
            "This is a deadlock if the tasks in the slots, such as %s, need those jobs, or a lock "
            "or connection that a waiting task holds. If they are only slow, ignore this",
            _slot_name(track),
            seconds,
            len(slots.slotless) + len(slots.blocked),
            next(iter(slots.running - slots.slotless), "none"),
        )

    def report_polling(self, track: str, slots: Slots, seconds: float) -> None:
        self.warn(
            track,
            "possible deadlock: no %s has come free for %g s, and tasks are looking at jobs that "
            "have not started. A task that polls status() or waits in run_in_executor keeps its "
            "slot, which those jobs may need. "
            "If %s does so, make it a coroutine that awaits result()",
            _slot_name(track),
            seconds,
            next(iter(slots.running - slots.slotless)),
        )

    def report_full_room(self, seconds: float) -> None:
        self.warn(
            "",
            "no task that waits for a job (of %d) has gone on for %g s, and jobs that would "
            "wait too are held back. This is a deadlock if the waiting tasks need those jobs: "
            "raise worker_max_waiting. If the awaited jobs are only slow, ignore this",
            len(self.room.occupants),
            seconds,
        )

    def _permits_needed(self, holder: Booking, wait: Wait) -> int | None:
        """Return the Limit's concurrency, if a run has a permit that the awaited job may need."""
        run, awaited = holder.run, self.tasks.get(self.tasks.aliases.get(wait.task, wait.task))
        if not (run.permit and run.spec.limit and awaited and awaited.spec.limit):
            return None
        own = terms_of(run.spec.limit, run.spec.name)
        if own.limit != terms_of(awaited.spec.limit, awaited.spec.name).limit:
            return None
        has_other_key = wait.knows_limit_key and wait.limit_key != run.message.limit_key
        return None if has_other_key or wait.started else own.concurrency

    def _leads_back(self, booking: Booking, wait: Wait) -> bool:
        own, seen, ids = ids_held_up_by(booking.run.message), set(), [wait.id]
        while ids:
            if (id := ids.pop()) in own:
                return True
            if id not in seen:
                seen.add(id)
                ids += self._awaited_by(id)
        return False

    def _awaited_by(self, id: str) -> Iterator[str]:
        if booking := self.room.find(id):
            yield from (wait.id for wait in booking.waits.values() if wait.endless)


def blocks_every_slot(booking: Booking) -> bool:
    """Whether blocked runs leave no slot, or no prefetch, for any other."""
    slots, window = booking.slots, booking.run.reservation.window
    return (
        len(slots.blocked) >= min(slots.size, window.size)
        or sum(run.reservation.size for run in slots.blocked) >= window.consumer.budget.size
    )


def _slot_name(track: str) -> str:
    return "place in the pool" if track == lanes.POOL else "slot for coroutines and threads"
