"""One queue's backlog over the last hour."""

import bisect
import math
from array import array
from dataclasses import dataclass

from aqworker.monitor.rates import SPAN

_LEAST_SPACING = 1.5
_HOLDS_FOR = 15.0
"""A count stands for this long. After that, a chart has a gap."""


@dataclass(frozen=True, slots=True)
class DepthPoint:
    """The highest figures of one interval of a chart, or None where there are none."""

    at: int
    backlog: int | None = None
    oldest_age: float | None = None


class DepthHistory:
    """It takes 16 bytes for each count, and at most about 40 KB."""

    def __init__(self) -> None:
        self._times, self._backlogs, self._ages = array("d"), array("I"), array("f")

    def add(self, now: float, backlog: int, oldest_age: float | None) -> None:
        columns = self._times, self._backlogs, self._ages
        # Each action on the dashboard brings a further count, and the clock can be set back.
        keep = bisect.bisect_right(self._times, now)
        if keep >= 2 and now - self._times[keep - 2] < 2 * _LEAST_SPACING:
            keep -= 1
        expired = bisect.bisect_left(self._times, now - SPAN - _HOLDS_FOR)
        for column in columns:
            del column[keep:], column[:expired]
        self._times.append(now)
        self._backlogs.append(min(backlog, 2**32 - 1))
        self._ages.append(-math.inf if oldest_age is None else oldest_age)

    def peak(self, since: float) -> int:
        return max(self._backlogs[bisect.bisect_left(self._times, since) :], default=0)

    def growth(self, since: float) -> int:
        backlogs = self._backlogs[bisect.bisect_left(self._times, since) :]
        return backlogs[-1] - min(backlogs) if backlogs else 0

    def points(self, now: float, step: int, count: int) -> list[DepthPoint]:
        """Return the latest finished intervals, each of `step` seconds, oldest first."""
        end = int(now) // step * step
        return [self._point(at, step) for at in range(end - step * count, end, step)]

    def _point(self, at: int, step: int) -> DepthPoint:
        first, beyond = (bisect.bisect_left(self._times, each) for each in (at, at + step))
        if first == beyond and first and at - self._times[first - 1] < _HOLDS_FOR:
            first -= 1
        if first == beyond:
            return DepthPoint(at)
        age = max(self._ages[first:beyond])
        return DepthPoint(
            at, max(self._backlogs[first:beyond]), round(age, 3) if age >= 0 else None
        )
