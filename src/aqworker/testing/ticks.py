"""The ticks of an app's schedules that fall within one `advance`."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from aqworker.config import names
from aqworker.errors import InvalidArgument
from aqworker.schedules import Schedule


class UpcomingTicks:
    """The ticks of the chosen schedules after a moment, in order. Times are Unix seconds."""

    def __init__(
        self, schedules: Mapping[str, Schedule], chosen: bool | Iterable[str], after: float
    ) -> None:
        self._schedules = schedules
        each = [
            zip(schedules[name].ticks_after(after), itertools.repeat(name))
            for name in _names(schedules, chosen)
        ]
        self._ticks = heapq.merge(*each, [(math.inf, "")])
        self.next_time, self._next_name = next(self._ticks)
        self._taken: Counter[str] = Counter()

    def take(self, until: float) -> Iterator[tuple[Schedule, float]]:
        """Yield each tick up to that time, with its schedule."""
        while self.next_time <= until:
            self._taken[self._next_name] += 1
            yield self._schedules[self._next_name], self.next_time
            self.next_time, self._next_name = next(self._ticks)

    def advice(self) -> str:
        """Say how to skip the schedules, if any has ticked."""
        return "".join(
            f"The schedule {name!r} had ticked {count:,} times. To skip the schedules, write "
            "advance(..., schedules=False), or list those that are to tick in schedules=[...]. "
            for name, count in self._taken.most_common(1)
        )


def _names(schedules: Mapping[str, Schedule], chosen: bool | Iterable[str]) -> list[str]:
    if not isinstance(chosen, Iterable):
        return list(schedules) if chosen else []
    wanted = list(dict.fromkeys([chosen] if isinstance(chosen, str) else chosen))
    for name in wanted:
        if name not in schedules:
            hint = names.suggestion(str(name), schedules)
            raise InvalidArgument(f"the app has no schedule named {name!r}.{hint}")
    return wanted
