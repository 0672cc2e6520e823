"""Moving a run out of its slot when it begins to wait for a job, and back when the wait ends.

A run that has given up its slot is *slotless*. One that has to wait in its slot is *blocked*.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NoReturn

from aqworker.client import lanes
from aqworker.client.routing import Router
from aqworker.client.waiting import deployment_of, stray_listeners
from aqworker.errors import WouldDeadlock
from aqworker.formats.waits import Wait, ids_held_up_by
from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.runs import Run
from aqworker.worker.run.slots import Slots
from aqworker.worker.run.waits.deadlocks import Deadlocks, blocks_every_slot
from aqworker.worker.run.waits.room import Booking, WaitingRoom

logger = logging.getLogger("aqworker")

STALL = 5.0
_POLL_MEMORY = 15.0
"""How long after a poll the tasks in the slots are taken to be polling still."""
_PATIENCE = 1.0
"""How long a timeout or a cancellation may be put off for want of a slot.

The task may have to stop the very jobs that fill the slots, so it then goes on without one.
"""


@dataclass
class Waits:
    loaded: LoadedTasks
    slots: Mapping[str, Slots]
    send_back: Callable[[Run, float], None]
    """Has a run that has not begun wait in the broker."""

    def __post_init__(self) -> None:
        settings = self.loaded.settings
        self.tasks: set[str] = set()
        """The tasks that have been seen to wait."""
        self.room = WaitingRoom(settings.worker_max_waiting, 2 * settings.worker_prefetch_bytes)
        self._deadlocks = Deadlocks(self.room, self.loaded)
        self._blocked: dict[Booking, None] = {}  # only because the room is full, in order
        self._deployment = deployment_of(settings)
        self._has_deferred = False
        self._polled_until: dict[str, float] = defaultdict(float)
        self._in_use = asyncio.Event()
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()

    def lets_start(self, run: Run, slots: Slots) -> bool:
        if self.room.has_share_for(run):
            self.room.book(run, slots)
            return True
        self._deadlocks.warn(
            run.spec.name,
            "%d tasks are waiting for jobs, so further jobs of %s go to the back of their queue "
            "for now. worker_max_waiting is %d, and half of it is kept for nested waits",
            len(self.room.occupants),
            run.spec.name,
            self.room.places,
        )
        self._has_deferred = True
        self.defer(run)
        return False

    def book(self, run: Run, slots: Slots) -> None:
        if run not in self.room.bookings:
            self.room.book(run, slots)

    def defer(self, run: Run) -> None:
        self.send_back(run, self.room.deferral(run))

    def needs(self, run: Run) -> dict[str, list[str]]:
        """Return the jobs of this deployment that a run waits for: their queues, by their ids."""
        waits = booking.waits.values() if (booking := self.room.bookings.get(run)) else ()
        return {
            each.id: list(each.queues) or [self._usual_queue(each.task)]
            for each in waits
            if each.id
        }

    def is_waiting(self, run: Run) -> bool:
        return bool((booking := self.room.bookings.get(run)) and booking.waits)

    def on_end(self, run: Run) -> None:
        if booking := self.room.bookings.get(run):
            self.room.unbook(booking)
            self._leave_room(booking)

    def on_wait(self, run: Run, wait: Wait) -> None:
        """May be called from any thread. On the worker's own, it may raise WouldDeadlock."""
        if threading.get_ident() != self._thread:
            self._from_thread(self.on_wait_elsewhere, run, wait)
        elif why := self._begin(run, wait, is_idle=run.spec.executor == "loop"):
            raise WouldDeadlock(why)

    def on_wait_elsewhere(self, run: Run, wait: Wait) -> None:
        """Hear of a wait in a thread or a child process, which goes ahead in any case."""
        # A suspect's coroutine is as idle in its child as it would be here.
        if why := self._begin(run, wait, is_idle=run.isolated and run.spec.executor == "loop"):
            logger.error("deadlock: %s", why)

    async def after_wait(self, run: Run, serial: int, interrupted: bool) -> None:
        """Return when the run may go on. That is at once if it has other waits, or is stopped."""
        if threading.get_ident() != self._thread:
            return self._from_thread(self.on_wait_over, run, serial)
        if (turn := self.on_wait_over(run, serial)) is None:
            return None
        slots = self.room.bookings[run].slots
        try:
            if run.stop is None and not turn.done():
                await asyncio.wait([turn], timeout=_PATIENCE if interrupted else None)
        finally:
            if not turn.done():
                slots.resume(run)

    def on_wait_over(self, run: Run, serial: int) -> asyncio.Future[None] | None:
        """If the run now needs a slot, return the future that says when it has one."""
        if (booking := self.room.bookings.get(run)) is None or serial not in booking.waits:
            return None
        self.room.end_wait(booking, serial)
        if not booking.waits:
            booking.slots.blocked.discard(run)
        if booking.idle_in:
            return None
        turn = None
        if booking in self.room.occupants:
            run.reservation.window.resume(run.reservation)
            turn = booking.slots.line_up(run)
        self._leave_room(booking)
        return turn

    async def run(self) -> NoReturn:
        """Report the deadlocks that no single wait gives away, such as those over a lock."""
        stray_listeners.add(self._on_stray_wait)
        try:
            await self._in_use.wait()
            while True:
                await self._look_for_stalls()
        finally:
            stray_listeners.remove(self._on_stray_wait)

    async def _look_for_stalls(self) -> None:
        before = {track: each.running - each.slotless for track, each in self.slots.items()}
        occupants, self._has_deferred = set(self.room.occupants), False
        await asyncio.sleep(STALL)
        if self._has_deferred and occupants and occupants <= self.room.occupants:
            self._deadlocks.report_full_room(STALL)
        for track, slots in self.slots.items():
            is_still = before[track] == slots.running - slots.slotless
            is_polling = time.monotonic() < self._polled_until[track]
            if is_stalled := is_still and slots.may_be_stuck:
                self._deadlocks.report_stall(track, slots, STALL)
            elif is_still and is_polling and slots.busy >= slots.size > 0:
                self._deadlocks.report_polling(track, slots, STALL)
                self._deadlocks.report_polling(track, slots, STALL)
            slots.set_stalled(is_stalled)

    def _on_poll(self, track: str) -> None:
        self._polled_until[track] = time.monotonic() + _POLL_MEMORY
        self._in_use.set()

    def _on_stray_wait(self) -> None:
        """`run_in_executor` leaves a task's context behind. On the loop, it is the host's wait."""
        if threading.get_ident() != self._thread:
            self._from_thread(self._on_poll, lanes.INLINE)

    def _begin(self, run: Run, wait: Wait, is_idle: bool) -> str | None:
        """Return why the wait can never end, if it cannot."""
        if wait.is_poll:
            self._on_poll(run.spec.track)
            return None
        if (booking := self._booking_of(run)) is None:  # the run has ended, and left this behind
            return None
        if wait.deployment != self._deployment:  # nothing here can help or hinder that job
            wait = Wait(wait.serial)
        if wait.serial in booking.waits:
            booking.waits[wait.serial] = wait
            return None
        if why := self._deadlocks.why_endless(booking, wait):
            return why
        if wait.id in ids_held_up_by(run.message):  # it runs on meanwhile, or it hangs
            template = "%s watches its own job, which cannot end before the task does"
            self._deadlocks.warn(run.spec.name, template, run)
            return None
        self._deadlocks.check_permits(booking, wait)
        self._deadlocks.check_order(booking, wait)
        self.room.begin_wait(booking, wait)
        if is_idle:
            booking.idle_in.add(wait.serial)
        if booking in self.room.occupants or (is_idle and self._enter_room(booking)):
            return None
        booking.slots.block(run)
        if is_idle:
            return self._await_place(booking)
        self._deadlocks.check_slots(booking, wait)
        return None

    def _await_place(self, booking: Booking) -> str | None:
        """Have a run that found the room full keep its slot until there is a place."""
        self._blocked[booking] = None
        full = (
            f"{len(self.room.occupants)} tasks wait for jobs already, which is all that "
            f"worker_max_waiting ({self.room.places}) and worker_prefetch_bytes allow"
        )
        if blocks_every_slot(booking):
            return (
                f"{booking.run} cannot wait for a job: {full}, and more of them fill every other "
                "slot. Raise those settings, nest the waits less deeply, or use a workflow"
            )
        template = "%s keeps its slot while it waits for a job, which can deadlock: %s"
        self._deadlocks.warn("", template, booking.run, full)
        return None

    def _enter_room(self, booking: Booking) -> bool:
        if fits := self.room.enter(booking):
            self._blocked.pop(booking, None)
            booking.run.reservation.window.set_aside(booking.run.reservation)
            booking.slots.vacate(booking.run)
        return fits

    def _leave_room(self, booking: Booking) -> None:
        self._blocked.pop(booking, None)
        if booking in self.room.occupants:
            self.room.leave(booking)
            while self._blocked and self._enter_room(next(iter(self._blocked))):
                pass

    def _booking_of(self, run: Run) -> Booking | None:
        if (name := run.spec.name) not in self.tasks:
            self.tasks.add(name)
            self._in_use.set()
            for slots in self.slots.values():
                for other in [each for each in slots.running if each.spec.name == name]:
                    self.room.book(other, slots)
                    slots.may_wait.add(other)
        return self.room.bookings.get(run)

    def _usual_queue(self, name: str) -> str:
        """Return the queue that a task's jobs go to, unless their sender has chosen another."""
        task = self.loaded.get(self.loaded.aliases.get(name, name))
        return (task and task.spec.queue) or Router(self.loaded.settings).route(name, None, 0)[0]

    def _from_thread(self, method: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the thread has outlived the worker's loop
            self._loop.call_soon_threadsafe(method, *arguments)
