"""Choosing which queued runs go to busy pool processes, so that those never wait for the worker."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection

from aqworker.worker.pool import child_queue
from aqworker.worker.pool.child_queue import ChildQueue
from aqworker.worker.run.runs import Run
from aqworker.worker.run.slots import Slots

SHORT = 0.005
"""Only a task whose recent runs took less than this, on average, is sent ahead or followed."""
WORK = 0.02
"""A process is sent about this many seconds of work at most."""

_MOST_RUNS = 256
_LARGEST_MESSAGE = 2**15
_UNMEASURED = 0.1
"""The average starts here, so that it takes a dozen short runs to make a task short."""
_WEIGHT_OF_LATEST = 0.25


class SendAhead:
    def __init__(
        self, slots: Slots, queues: Collection[ChildQueue], room_in: Callable[[ChildQueue], float]
    ) -> None:
        """`room_in` says how many more runs the pool lets a process have."""
        self._slots, self._queues, self._room_in = slots, queues, room_in
        self._seconds: dict[str, float] = defaultdict(lambda: _UNMEASURED)
        self._is_awake = False

    def __len__(self) -> int:
        return sum(len(queue.runs) - 1 for queue in self._queues if queue.runs)

    def on_measured(self, run: Run, seconds: float) -> None:
        self._seconds[run.spec.name] += _WEIGHT_OF_LATEST * (seconds - self._seconds[run.spec.name])

    def wake(self) -> None:
        """Send what can be sent, after this turn of the loop has queued all that it will."""
        if not self._is_awake and (queued := self._slots.queued) and self._is_short(queued[0]):
            self._is_awake = True
            asyncio.get_running_loop().call_soon(self._send)

    def recall(self) -> None:
        for queue in list(self._queues):
            queue.recall()

    def _is_short(self, run: Run) -> bool:
        return self._seconds[run.spec.name] < SHORT

    def _send(self) -> None:
        self._is_awake = False
        share = min(_MOST_RUNS, self._slots.waiting // max(1, self._slots.size) + 2)
        for queue in self._queues:
            if queue.takes_more and self._is_short(queue.runs[0]):
                room = min(share - len(queue.runs), self._room_in(queue))
                if runs := self._take(room, len(queue.runs)):
                    queue.send_ahead(runs)

    def _take(self, most: float, behind: int) -> list[Run]:
        def fits(run: Run) -> bool:
            seconds, expires = self._seconds[run.spec.name], run.message.expires
            return (
                seconds < SHORT
                and seconds * (behind + len(runs)) < WORK
                and (expires is None or expires > latest_start)
                and len(run.reservation.delivery.body) <= _LARGEST_MESSAGE
                and not run.spec.batch
            )

        latest_start = time.time() + child_queue.START_WITHIN
        runs: list[Run] = []
        while len(runs) < most and (run := self._slots.take_to_send_ahead(fits)):
            runs.append(run)
        return runs
