"""The ticks of an app's schedules that fall within one `advance`."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from typing import Self

from aqworker.config import names
from aqworker.drivers.timetable import SchedulePosition
from aqworker.errors import InvalidArgument
from aqworker.schedules import Schedule, Schedules


class UpcomingTicks:
    """The ticks of the chosen schedules after a moment, in order. Times are Unix seconds.

    The saved schedules are looked up at each stop, since a task may have changed them.
    """

    def __init__(self, schedules: Schedules, chosen: set[str] | None, after: float) -> None:
        """With None for `chosen`, every schedule ticks."""
        self._declared, self._saved = schedules, schedules._saved
        self._chosen, self._after = chosen, after
        each = [
            zip(schedule.ticks_after(after), itertools.repeat(name))
            for name, schedule in schedules.items()
            if chosen is None or name in chosen
        ]
        self._ticks = heapq.merge(*each, [(math.inf, "")])
        self._next_time, self._next_name = next(self._ticks)
        self._taken: Counter[str] = Counter()

    @classmethod
    async def of(cls, schedules: Schedules, chosen: bool | Iterable[str], after: float) -> Self:
        await schedules._saved.catch_up()
        await schedules._saved.refuse_namesakes(schedules)
        if not isinstance(chosen, Iterable):
            return cls(schedules, None if chosen else set(), after)
        wanted = [chosen] if isinstance(chosen, str) else list(chosen)
        known = {*schedules, *await schedules._saved.timetable.upcoming(None, None)}
        for name in wanted:
            if name not in known:
                hint = names.suggestion(str(name), known)
                raise InvalidArgument(f"the app has no schedule named {name!r}.{hint}")
        return cls(schedules, set(wanted), after)

    async def next_time(self, end: float) -> float:
        """Return the time of the next tick, or any later one if that is after `end`."""
        saved = await self._saved_due(min(end, self._next_time), only_first=True)
        return min([self._next_time, *(due / 1000 for due in saved.values())])

    async def take(self, until: float) -> list[tuple[Schedule, float]]:
        """Return the ticks up to that time, each with its schedule."""
        taken = await self._take_saved(until)
        while self._next_time <= until:
            taken.append((self._declared[self._next_name], self._next_time))
            self._next_time, self._next_name = next(self._ticks)
        self._taken.update(schedule.name for schedule, _ in taken)
        return taken

    def advice(self) -> str:
        """Say how to skip the schedules, if any has ticked."""
        return "".join(
            f"The schedule {name!r} had ticked {count:,} times. To skip the schedules, write "
            "advance(..., schedules=False), or list those that are to tick in schedules=[...]. "
            for name, count in self._taken.most_common(1)
        )

    async def _take_saved(self, until: float) -> list[tuple[Schedule, float]]:
        """A tick from before this `advance` is passed over."""
        taken: list[tuple[Schedule, float]] = []
        timetable = self._saved.timetable
        async for rows in timetable.pages(list(await self._saved_due(until))):
            moves = []
            for row in rows:
                schedule, last = self._saved.codec.decode(row), row.position.last
                tick = schedule.next_tick(max(row.position.done, self._after))
                if tick <= until:
                    taken.append((schedule, tick))
                    last, tick = round(tick * 1000), schedule.next_tick(tick)
                moves.append((row, SchedulePosition.before(tick, last)))
            await timetable.advance(moves)
        return taken

    async def _saved_due(self, until: float, only_first: bool = False) -> dict[str, int]:
        if self._chosen is not None and self._chosen <= self._declared.keys():
            return {}
        await self._saved.catch_up()
        limit = 1 if only_first and self._chosen is None else None
        found = await self._saved.timetable.upcoming(math.floor(until * 1000 + 0.01), limit)
        return {
            name: due for name, due in found.items() if not self._chosen or name in self._chosen
        }
