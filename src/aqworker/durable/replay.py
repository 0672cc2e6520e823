"""Holding an outcome back until a replay has made the calls that came before it.

Between two calls a task may do anything, such as read a database. An outcome that overtook that
work would reach the task sooner than it first did, and could win a race that it had lost.
"""

import asyncio
import functools
from collections import deque

from aqworker.context import CurrentJob
from aqworker.durable import idleness
from aqworker.durable.emitting import Emitter
from aqworker.durable.halting import Halt
from aqworker.durable.journal import Journal
from aqworker.runtime.timing import wait_for_event

PATIENCE = 5.0
"""How long a replay waits for one missing call, and for background work in all."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1
_SURVEYS_SHARE = 0.1
"""Of the time, at most, while a pause is shorter than the longest."""
_TIMEOUT_MARGIN = 0.25


class Replay:
    """Tracks which of the journal's calls this run has made.

    Changed code may never make some of them. So a task that only waits has caught up too.
    """

    def __init__(self, job: CurrentJob, journal: Journal, emitter: Emitter, halt: Halt) -> None:
        self._job, self._journal, self._emitter, self._halt = job, journal, emitter, halt
        self.called: set[str] = set()
        self._has_called = asyncio.Event()
        self._pause = _SHORTEST_PAUSE
        self._waited = self._waited_for_background = 0.0
        self._expects_items = True

    def on_call(self, name: str) -> None:
        self.called.add(name)
        self._waited = 0
        self._has_called.set()

    def is_behind(self, position: float) -> bool:
        return self._lacks_calls(position) or self._lacks_items(position)

    async def give_time(self, position: float) -> None:
        """Return when the task has made a call, has had a moment to, or is no longer waited for."""
        clock = asyncio.get_running_loop().time
        self._has_called.clear()
        began = clock()
        if await wait_for_event(self._has_called, self._pause) or not self.is_behind(position):
            return
        asked = clock()
        activity = await idleness.activity(self._job, self._halt.root)
        if self._has_called.is_set():
            return
        now = clock()
        self._waited += now - began
        pause = max(_SHORTEST_PAUSE, (now - asked) / _SURVEYS_SHARE, self._waited / 4)
        self._pause = min(pause, _LONGEST_PAUSE)
        if activity.deadline < now + _TIMEOUT_MARGIN:  # a finished step must not time out in line
            self._expect_nothing()
        elif activity.awaits_cancellation:
            self._waited = 0
        elif self._waited > PATIENCE:
            self._expect_nothing()
        elif activity.foreground:
            return
        elif activity.background and self._waited_for_background < PATIENCE:
            self._waited_for_background += now - began
        else:
            while self._lacks_calls(position):
                self._expected.popleft()
            self._expects_items &= not self._lacks_items(position)

    @functools.cached_property
    def _expected(self) -> deque[tuple[int, str]]:
        return deque(self._journal.history.calls())

    def _expect_nothing(self) -> None:
        self._expected.clear()
        self._expects_items = False

    def _lacks_calls(self, position: float) -> bool:
        while self._expected and self._expected[0][1] in self.called:
            self._expected.popleft()
        return bool(self._expected) and self._expected[0][0] <= position

    def _lacks_items(self, position: float) -> bool:
        return self._expects_items and self._emitter.is_behind(position)
