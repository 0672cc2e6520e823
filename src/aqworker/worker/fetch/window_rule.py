"""How much wider than usual a prefetch window should be. Nothing here does I/O.

Short tasks would leave the slots idle while the next ones are fetched. So the window should hold as
many as finish in a few round trips. That depends on the rate at which they finish, which takes no
timing of any task. The rate is low while the window is narrow, so the window widens in steps.

A window never narrows in steps. Once it holds too long a stretch of work it is reset, and widens
again if the tasks call for that.
"""

import time
from collections import deque
from collections.abc import Callable
from statistics import fmean, median

MOST_EXTRA = 2000

_PATIENCE = 10
"""A reset goes by the mean of this many rates. A stall of the process lowers only one."""
_ROUND_TRIPS = 4
"""Half a window runs while the other half is fetched, and that may take twice the usual time."""
_LEAST_WORK, _MOST_WORK = 0.02, 0.25
"""The seconds of work that a window is widened to hold."""
_TOO_MUCH_WORK = 2 * _MOST_WORK
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.01, 0.1
_LEAST_PROOF, _MOST_PROOF = 32, 4096
_AMPLE_WIDTH = 200
"""Such a window makes few requests per task. A wider one costs more in cache misses than it saves,
unless the event loop has time to spare.
"""
_FULL_LOAD = 0.92
_FULL_LOADS = (1.0,) * 5
"""At each width, the loop counts as fully busy until it has shown otherwise."""

Clock = Callable[[], float]


class WindowRule:
    def __init__(self, clock: Clock = time.monotonic, cpu_clock: Clock = time.thread_time) -> None:
        self.extra = 0
        """How many places the window should have beyond its usual size."""
        self._clock, self._cpu_clock = clock, cpu_clock
        self._measured_at, self._cpu_time = clock(), cpu_clock()
        self._loads = deque(_FULL_LOADS, maxlen=len(_FULL_LOADS))
        """The share of each of the last intervals in which the event loop was at work."""
        self._rates: deque[float] = deque(maxlen=_PATIENCE)
        self._fetch_times: deque[float] = deque(maxlen=16)
        self._has_backlog = False
        self._lead = 0.0
        """How many more tasks have lately finished than the usual window is enough for."""
        self._proof = _LEAST_PROOF
        """The lead that it takes to widen the window."""

    @property
    def interval(self) -> float:
        """The seconds from one measurement to the next."""
        return min(max(_SHORTEST_INTERVAL, self._round_trip), _LONGEST_INTERVAL)

    @property
    def is_due(self) -> bool:
        return self._clock() - self._measured_at >= self.interval

    def on_fetch(self, seconds: float, is_full: bool) -> None:
        """A fetch that got less than it asked for shows no backlog, and may have waited."""
        if is_full:
            self._fetch_times.append(seconds)
            self._has_backlog = True

    def measure(self, size: int, finished: int, settling: int) -> None:
        """Take the usual size, the runs finished since the last call, and those yet unacked."""
        elapsed = self._end_interval()
        rate = finished / elapsed
        self._rates.append(rate)
        # A store that is slow to write gets as many again to write next.
        wanted = max(rate * _LEAST_WORK, rate * self._round_trip * _ROUND_TRIPS, 2 * settling)
        wanted = min(wanted, rate * _MOST_WORK)
        # Long tasks that started together also end together, but only one in each slot.
        proof = max(self._proof, 2 * size)
        enough = finished * size / wanted if wanted else size * elapsed / _MOST_WORK
        self._lead = min(max(0, self._lead + finished - enough), proof)
        width = size + self.extra
        may_gain = width < _AMPLE_WIDTH or median(self._loads) < _FULL_LOAD
        if self._has_backlog and may_gain and self._lead == proof and wanted > width:
            width = int(min(max(wanted, 2 * width), 4 * width, rate * _MOST_WORK))
            self.extra = min(width - size, MOST_EXTRA)
            self._rates.clear()
            self._loads.extend(_FULL_LOADS)
        elif len(self._rates) == _PATIENCE and fmean(self._rates) * _TOO_MUCH_WORK < width:
            self.extra = 0
        self._has_backlog = False

    def distrust(self) -> None:
        """Do not widen on the strength of the tasks that have finished so far."""
        self._lead = 0

    def reset(self, has_surplus: bool) -> None:
        """Where short and long tasks alternate, each surplus makes the next widening harder."""
        self.extra, self._lead = 0, 0
        self._proof = min(4 * self._proof, _MOST_PROOF) if has_surplus else _LEAST_PROOF

    def _end_interval(self) -> float:
        now, cpu_time = self._clock(), self._cpu_clock()
        elapsed = max(now - self._measured_at, _SHORTEST_INTERVAL)
        self._loads.append((cpu_time - self._cpu_time) / elapsed)
        self._measured_at, self._cpu_time = now, cpu_time
        return elapsed

    @property
    def _round_trip(self) -> float:
        """The quickest of the last fetches, since the others also waited for the event loop."""
        return min(min(self._fetch_times, default=0), _MOST_WORK)
