"""Moving a run out of its slot when it begins to wait for a job, and back when the wait ends."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NoReturn

from aqworker.errors import WouldDeadlock
from aqworker.formats.waits import Wait, ids_held_up_by
from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.runs import Run
from aqworker.worker.run.slots import Slots
from aqworker.worker.run.waits.deadlocks import Deadlocks, is_clogged
from aqworker.worker.run.waits.room import Waiter, WaitingRoom

logger = logging.getLogger("aqworker")

STALL = 5.0
_PATIENCE = 1.0
"""How long a timeout or a cancellation may be put off for want of a slot.

The task may have to stop the very jobs that fill the slots, so it then goes on without one.
"""


@dataclass
class Waits:
    loaded: LoadedTasks
    slots: Mapping[str, Slots]
    defer: Callable[[Run, float], None]
    """Has a run that has not begun wait in the broker."""

    def __post_init__(self) -> None:
        settings = self.loaded.settings
        self.tasks: set[str] = set()
        """The tasks that have been seen to wait."""
        self.room = WaitingRoom(settings.worker_max_waiting, 2 * settings.worker_prefetch_bytes)
        self._deadlocks = Deadlocks(self.room, self.loaded)
        self._standing: dict[Waiter, None] = {}  # those that found the room full, in order
        self._in_use = asyncio.Event()
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()

    def lets_start(self, run: Run, slots: Slots) -> bool:
        if (delay := self.room.deferral(run)) is None:
            self.room.add(run, slots)
            return True
        self._deadlocks.warn(
            run.spec.name,
            "%d tasks are waiting for jobs, so further jobs of %s go to the back of their queue "
            "for now. worker_max_waiting is %d, and half of it is kept for nested waits",
            *(len(self.room.seated), run.spec.name, self.room.places),
        )
        self.defer(run, delay)
        return False

    def on_end(self, run: Run) -> None:
        if waiter := self.room.waiters.get(run):
            self.room.remove(waiter)
            self._leave_room(waiter)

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
        slots = self.room.waiters[run].slots
        try:
            if run.stop is None and not turn.done():
                await asyncio.wait([turn], timeout=_PATIENCE if interrupted else None)
        finally:
            if not turn.done():
                slots.take_back(run)

    def on_wait_over(self, run: Run, serial: int) -> asyncio.Future[None] | None:
        """If the run now needs a slot, return the future that says when it has one."""
        if (waiter := self.room.waiters.get(run)) is None or serial not in waiter.waits:
            return None
        self.room.end_wait(waiter, serial)
        if not waiter.waits:
            waiter.slots.blocked.discard(run)
        if waiter.idle_in:
            return None
        turn = None
        if waiter in self.room.seated:
            run.reservation.window.take_back(run.reservation)
            turn = waiter.slots.line_up(run)
        self._leave_room(waiter)
        return turn

    async def run(self) -> NoReturn:
        """Report the deadlocks that no single wait gives away, such as those over a lock."""
        await self._in_use.wait()
        while True:
            before = {track: each.running - each.aside for track, each in self.slots.items()}
            await asyncio.sleep(STALL)
            for track, slots in self.slots.items():
                if slots.may_be_stuck and before[track] == slots.running - slots.aside:
                    self._deadlocks.report_stall(track, slots, STALL)

    def _begin(self, run: Run, wait: Wait, is_idle: bool) -> str | None:
        """Return why the wait can never end, if it cannot."""
        if (waiter := self._waiter_of(run)) is None:  # the run has ended, and left this behind
            return None
        if wait.serial in waiter.waits:
            waiter.waits[wait.serial] = wait
            return None
        if why := self._deadlocks.why_endless(waiter, wait):
            return why
        if wait.id in ids_held_up_by(run.message):  # it runs on meanwhile, or it hangs
            template = "%s watches its own job, which cannot end before the task does"
            self._deadlocks.warn(run.spec.name, template, run)
            return None
        self._deadlocks.check_permits(waiter, wait)
        self.room.begin_wait(waiter, wait)
        if is_idle:
            waiter.idle_in.add(wait.serial)
        if waiter in self.room.seated or (is_idle and self._step_aside(waiter)):
            return None
        waiter.slots.block(run)
        if is_idle:
            return self._stand(waiter)
        self._deadlocks.check_slots(waiter, wait)
        return None

    def _stand(self, waiter: Waiter) -> str | None:
        """Have a run that found the room full keep its slot until there is a place."""
        self._standing[waiter] = None
        full = (
            f"{len(self.room.seated)} tasks wait for jobs already, which is all that "
            f"worker_max_waiting ({self.room.places}) and worker_prefetch_bytes allow"
        )
        if is_clogged(waiter):
            return (
                f"{waiter.run} cannot wait for a job: {full}, and more of them fill every other "
                "slot. Raise those settings, nest the waits less deeply, or use a workflow"
            )
        template = "%s keeps its slot while it waits for a job, which can deadlock: %s"
        self._deadlocks.warn("", template, waiter.run, full)
        return None

    def _step_aside(self, waiter: Waiter) -> bool:
        if seated := self.room.seat(waiter):
            self._standing.pop(waiter, None)
            waiter.run.reservation.window.set_aside(waiter.run.reservation)
            waiter.slots.step_aside(waiter.run)
        return seated

    def _leave_room(self, waiter: Waiter) -> None:
        self._standing.pop(waiter, None)
        if waiter in self.room.seated:
            self.room.unseat(waiter)
            while self._standing and self._step_aside(next(iter(self._standing))):
                pass

    def _waiter_of(self, run: Run) -> Waiter | None:
        if (name := run.spec.name) not in self.tasks:
            self.tasks.add(name)
            self._in_use.set()
            for slots in self.slots.values():
                for other in [each for each in slots.running if each.spec.name == name]:
                    self.room.add(other, slots)
                    slots.may_wait.add(other)
        return self.room.waiters.get(run)

    def _from_thread(self, method: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the thread has outlived the worker's loop
            self._loop.call_soon_threadsafe(method, *arguments)
