"""Letting a job's steps finish one at a time, in the order of its journal.

A task may race its steps, as with `asyncio.wait(..., return_when=FIRST_COMPLETED)`. On a replay all
their outcomes are there at once. If each is handed over only when the task has reacted to the one
before, the race has the same winner every time, and its losers are cancelled as they were before.
"""

import asyncio
import heapq
import itertools
import math

from aqworker.durable.idleness import Turn
from aqworker.durable.replay import Replay
from aqworker.runtime.timing import spawn

_REACTION = 8
"""The iterations of the loop in which an outcome passes up through nested gathers and waits."""


class FinishOrder:
    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._line: list[tuple[float, int, Turn]] = []
        self._serials = itertools.count()
        self._left = 0
        self._pause: asyncio.Task[None] | None = None

    @property
    def is_empty(self) -> bool:
        return not self._line

    def add(self, position: float, turn: Turn) -> None:
        """Resolve a turn after those of lower positions."""
        if not self._line:
            turn.get_loop().call_soon(self._count_down, turn.get_loop())
        self._left = _REACTION  # an outcome that was stored with this one may be about to join
        heapq.heappush(self._line, (position, next(self._serials), turn))

    def turn(self, position: float = math.inf) -> Turn:
        """Wait for a position's turn, or until the task has reacted to every known outcome."""
        self.add(position, turn := Turn())
        return turn

    def _count_down(self, loop: asyncio.AbstractEventLoop) -> None:
        self._left -= 1
        if self._left <= 0:
            self._left = _REACTION
            while self._line and self._line[0][2].done():
                heapq.heappop(self._line)
            if self._line and self._replay.is_behind(position := self._line[0][0]):
                self._pause = spawn(self._replay.give_time(position))
                self._pause.add_done_callback(lambda _: self._count_down(loop))
                return
            if self._line:
                heapq.heappop(self._line)[2].set_result(None)
        if self._line:
            loop.call_soon(self._count_down, loop)
