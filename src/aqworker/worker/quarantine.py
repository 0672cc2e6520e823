"""Finding the task that kills its worker, so that it takes no other to the dead letters.

Most suspects are innocent, and were only near two unrelated deaths. So at first they start one
by one, a moment apart, beside other tasks. Only those that then see another death run alone.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import NoReturn

from aqworker.worker.runs import Line, Run
from aqworker.worker.slots import Slots

HEAD_START = 0.01
PATIENCE = 30.0
"""How long other tasks are held up for one that runs alone, before it starts and again after."""


class Quarantine:
    def __init__(self, slots: Mapping[str, Slots], settled: Callable[[], Awaitable[None]]) -> None:
        self._slots = slots
        self._settled = settled
        self.waiting = Line()
        self._arrived = asyncio.Event()

    def offer(self, run: Run) -> None:
        self.waiting.append(run)
        self._arrived.set()

    async def run(self) -> NoReturn:
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            while self.waiting:
                run = self.waiting[0]
                await (self._run_alone if run.reservation.delivery.crashes else self._try_out)(run)

    async def _try_out(self, run: Run) -> None:
        slots = self._slots[run.spec.track]
        with slots.paused():
            await slots.until_running_at_most(max(0, slots.size - 1))
            runner = self._start(run)
        if runner is not None:
            await asyncio.wait([runner], timeout=HEAD_START)
            run.reservation.intake.discount(run.reservation)  # which lets the next suspect in

    async def _run_alone(self, run: Run) -> None:
        with contextlib.ExitStack() as stack:
            for slots in self._slots.values():
                stack.enter_context(slots.paused())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE):
                    for slots in self._slots.values():
                        await slots.until_running_at_most(0)
                    await self._settled()
            if runner := self._start(run):
                await asyncio.wait([runner], timeout=PATIENCE)

    def _start(self, run: Run) -> asyncio.Task[None] | None:
        if run not in self.waiting:  # it has been given back meanwhile
            return None
        self.waiting.remove(run)
        return self._slots[run.spec.track].start(run)
