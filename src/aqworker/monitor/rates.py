"""The last hour, second by second, and totals by task since the monitor began."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

from aqworker.events.views import FAILED, TaskEvent

SPAN = 3600

_MAX_NAMES = 1000
_STEPS_PER_DOUBLING = 8
"""Run times are counted in steps of 9%, which bounds a second's memory at any rate of tasks."""


@dataclass(slots=True)
class TaskCounts:
    succeeded: int = 0
    failed: int = 0
    retried: int = 0
    runtimes: Counter[int] = field(default_factory=Counter)

    def count(self, event: TaskEvent, step: int | None) -> None:
        if (phase := event.phase) == "SUCCESS":
            self.succeeded += 1
        elif phase == "RETRY":
            self.retried += 1
        elif phase in FAILED:
            self.failed += 1
        if step is not None:
            self.runtimes[step] += 1

    def runtime(self, quantile: float) -> float | None:
        left = self.runtimes.total() * quantile
        for step in sorted(self.runtimes):
            if (left := left - self.runtimes[step]) <= 0:
                return float(2 ** (step / _STEPS_PER_DOUBLING))
        return None


@dataclass(slots=True)
class _Second(TaskCounts):
    at: int = 0
    ready: int | None = None


@dataclass(frozen=True, slots=True)
class Point:
    """One interval of a chart. Counts are per second, and None where there is no data."""

    at: int
    succeeded: float | None = None
    failed: float | None = None
    retried: float | None = None
    median: float | None = None
    p95: float | None = None
    ready: int | None = None


class Rates:
    def __init__(self) -> None:
        self.by_task: dict[str, TaskCounts] = {}
        self.is_cut = False
        """Whether a task has been left out of `by_task`, which is full."""
        self._seconds: deque[_Second] = deque(maxlen=SPAN)

    def add(self, event: TaskEvent, now: float) -> None:
        if event.phase == "WAITING" or (event.runtime is None and event.phase not in FAILED):
            return
        step = None
        if event.runtime is not None:
            step = round(math.log2(max(event.runtime, 1e-6)) * _STEPS_PER_DOUBLING)
        self._second(now).count(event, step)
        name = event.name or ""
        if name not in self.by_task and len(self.by_task) < _MAX_NAMES:
            self.by_task[name] = TaskCounts()
        if counts := self.by_task.get(name):
            counts.count(event, step)
        else:
            self.is_cut = True

    def sample(self, now: float, ready: int) -> None:
        """Record that the broker is reachable, and how many tasks are ready."""
        self._second(now).ready = ready

    def points(self, now: float, step: int, count: int) -> list[Point]:
        """Return the latest finished intervals, each of `step` seconds, oldest first."""
        end = int(now) // step * step
        intervals: dict[int, list[_Second]] = {
            at: [] for at in range(end - step * count, end, step)
        }
        for second in self._seconds:
            intervals.get(second.at // step * step, []).append(second)
        return [_point(at, seconds) for at, seconds in intervals.items()]

    def last(self, now: float, seconds: int) -> Point:
        start = int(now) - seconds
        return _point(start, [each for each in self._seconds if start <= each.at < int(now)])

    def _second(self, now: float) -> _Second:
        if not self._seconds or self._seconds[-1].at < int(now):
            self._seconds.append(_Second(at=int(now)))
        return self._seconds[-1]


def _point(at: int, seconds: list[_Second]) -> Point:
    if not seconds:
        return Point(at)
    whole = TaskCounts()
    for second in seconds:
        whole.runtimes.update(second.runtimes)
    return Point(
        at,
        succeeded=sum(each.succeeded for each in seconds) / len(seconds),
        failed=sum(each.failed for each in seconds) / len(seconds),
        retried=sum(each.retried for each in seconds) / len(seconds),
        median=whole.runtime(0.5),
        p95=whole.runtime(0.95),
        ready=max((each.ready for each in seconds if each.ready is not None), default=None),
    )
