"""Waiting for many results with one request at a time.

Polling needs no subscription that an outage could lose, and works for both kinds of backend. A wait
is looked at less often as it ages, so a result is late by at most a tenth of the time that it took.
"""

import asyncio
import heapq
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from aqworker.errors import BrokerUnavailable
from aqworker.integrations.celery.calling.task_meta import WatchedTask
from aqworker.runtime.outages import Outages
from aqworker.runtime.timing import spawn, wait_for_event

SHORTEST_PAUSE = 0.01
LONGEST_PAUSE = 0.5


@dataclass(eq=False)
class _Wait:
    tasks: Sequence[WatchedTask]
    is_over: Callable[[], bool]
    over: asyncio.Future[None]
    since: float = field(default_factory=time.monotonic)


class Poller:
    """Serves the waits of one event loop. Its task runs only while there are some."""

    def __init__(self, refresh: Callable[[Sequence[WatchedTask]], Awaitable[None]]) -> None:
        self._refresh = refresh
        self._due: list[tuple[float, int, _Wait]] = []  # a heap
        self._serials = itertools.count()
        self._has_new_wait = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._waits = 0
        self.problem: str | None = None
        """Why the last look failed, if it did."""

    async def until(self, tasks: Sequence[WatchedTask], is_over: Callable[[], bool]) -> None:
        """Refresh the tasks until `is_over()`, also through an outage."""
        wait = _Wait(tasks, is_over, asyncio.get_running_loop().create_future())
        heapq.heappush(self._due, (wait.since, next(self._serials), wait))
        self._has_new_wait.set()
        if self._task is None:
            self._task = spawn(self._run())
        self._waits += 1
        try:
            await wait.over
        finally:
            self._waits -= 1
            if not self._waits:
                self._task.cancel()
                self._task, self._due = None, []

    async def _run(self) -> None:
        outages = Outages(lambda _: True)
        while True:
            self._has_new_wait.clear()
            if not self._due or self._due[0][0] > time.monotonic():
                pause = self._due[0][0] - time.monotonic() if self._due else None
                await wait_for_event(self._has_new_wait, pause)
            await outages.retry_until_available(self._poll)

    async def _poll(self) -> None:
        waits, soon = [], time.monotonic() + SHORTEST_PAUSE / 2
        while self._due and self._due[0][0] <= soon:
            if not (wait := heapq.heappop(self._due)[2]).over.done():
                waits.append(wait)
        if not waits:
            return
        failure = None
        try:
            await self._refresh([task for wait in waits for task in wait.tasks])
            self.problem = None
        except BrokerUnavailable as outage:
            self.problem = str(outage)
            for wait in waits:
                self._poll_again(wait)
            raise
        except Exception as error:
            failure = error
        for wait in waits:
            if wait.over.done():
                continue
            if failure is not None:
                wait.over.set_exception(failure)
            elif wait.is_over():
                wait.over.set_result(None)
            else:
                self._poll_again(wait)

    def _poll_again(self, wait: _Wait) -> None:
        now = time.monotonic()
        pause = min(max((now - wait.since) / 10, SHORTEST_PAUSE), LONGEST_PAUSE)
        heapq.heappush(self._due, (now + pause, next(self._serials), wait))
