"""Running suspects alone, so that a task which kills its worker takes no other with it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import NoReturn

from aqworker.worker.runs import Run
from aqworker.worker.slots import Slots

PATIENCE = 30.0
"""How long other tasks are held up for a suspect, before it starts and again after.

If a suspect then kills the worker, those beside it only run again. A crash counts towards a dead
letter solely for the task that was taken as the suspect.
"""


class Quarantine:
    def __init__(self, slots: Mapping[str, Slots], settled: Callable[[], Awaitable[None]]) -> None:
        self._slots = slots
        self._settled = settled
        self._waiting: list[Run] = []
        self._arrived = asyncio.Event()

    def offer(self, run: Run) -> None:
        self._waiting.append(run)
        self._arrived.set()

    def take_waiting(self) -> list[Run]:
        waiting, self._waiting = self._waiting, []
        return waiting

    async def run(self) -> NoReturn:
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            for slots in self._slots.values():
                slots.pause()
            while self._waiting:
                await self._until_alone()
                if self._waiting:
                    run = self._waiting.pop(0)
                    runner = self._slots[run.task.spec.track].start(run)
                    await asyncio.wait([runner], timeout=PATIENCE)
            for slots in self._slots.values():
                slots.resume()

    async def _until_alone(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE):
                for slots in self._slots.values():
                    await slots.until_idle()
                await self._settled()
