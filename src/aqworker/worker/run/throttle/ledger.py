"""How many jobs a worker's throttles have waiting in the broker, for the monitors."""

import math
import time
from dataclasses import dataclass

_STEPS_PER_SECOND = 10
_MOST_STEPS = 2000
"""Beyond this many, jobs are counted by the minute in which they come back."""


@dataclass(slots=True)
class Tally:
    count: int = 0
    since: float = math.inf
    """When the oldest was first due, in Unix seconds."""

    def add(self, count: int, since: float) -> None:
        self.count, self.since = self.count + count, min(self.since, since)


class DeferralLedger:
    """A job counts until it is due again, so no two workers count it, whoever takes it next."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[str, float], Tally] = {}
        self._next_sweep = 0.0

    def add(self, queue: str, delay: float, since: float | None) -> None:
        if (now := time.monotonic()) >= self._next_sweep:
            self._sweep(now)
        steps = _STEPS_PER_SECOND if len(self._tallies) < _MOST_STEPS or delay < 600 else 1 / 60
        until = math.floor((now + delay) * steps) / steps
        self._tallies.setdefault((queue, until), Tally()).add(1, since or math.inf)

    def by_queue(self) -> dict[str, Tally]:
        self._sweep(time.monotonic())
        totals: dict[str, Tally] = {}
        for (queue, _), each in self._tallies.items():
            totals.setdefault(queue, Tally()).add(each.count, each.since)
        return totals

    def _sweep(self, now: float) -> None:
        self._tallies = {key: each for key, each in self._tallies.items() if key[1] > now}
        self._next_sweep = now + 10
