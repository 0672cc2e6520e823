"""The states of a group's members, at one byte each, so that a large group is read in passes."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Iterator

from aqworker.formats.outline import GroupShape, Shape
from aqworker.monitor.workflows.boxes import BoxState

LARGE = 500
"""A group with more jobs than this is not read in one go."""

_MAX_WEIGHT = 16 * 2**20
_STATES = list(BoxState)
_CODES = {state: code for code, state in enumerate(_STATES)}


class Tally:
    def __init__(self, group: GroupShape) -> None:
        self._group = group
        widths = (group.kinds[kind].width * count for kind, count in group.runs)
        self._numbers = [0, *itertools.accumulate(widths)]
        self._starts = [0, *itertools.accumulate(count for _, count in group.runs)]
        self.size = self._starts[-1]
        self.widest = max((member.width for member in group.kinds), default=0)
        self.is_large = self._numbers[-1] > LARGE
        self.weight = 1000 + self.size + 300 * len(group.runs)
        """About how many bytes it takes."""
        self.has_begun = False
        self.cursor = 0
        """The member at which the next pass begins."""
        self._states = bytearray([_CODES[BoxState.UNCOUNTED]]) * self.size

    def __getitem__(self, index: int) -> BoxState:
        return _STATES[self._states[index]]

    def __setitem__(self, index: int, state: BoxState) -> None:
        self._states[index] = _CODES[state]

    def member(self, index: int) -> tuple[Shape, int]:
        """Return a member's shape, and the number at which it begins."""
        run = bisect.bisect_right(self._starts, index) - 1
        member = self._group.kinds[self._group.runs[run][0]]
        offset = self._numbers[run] + (index - self._starts[run]) * member.width
        return member.shape, self._group.first + offset

    def counts(self) -> dict[BoxState, int]:
        return {state: n for state, code in _CODES.items() if (n := self._states.count(code))}

    def having(self, *states: BoxState) -> Iterator[int]:
        """Yield the members in the first of these states, then those in the next, and so on."""
        for state in states:
            index = -1
            while (index := self._states.find(_CODES[state], index + 1)) >= 0:
                yield index

    def unsettled(self) -> Iterator[int]:
        """Yield each member once, from the cursor on. Only a success is for ever."""
        for index in itertools.chain(range(self.cursor, self.size), range(self.cursor)):
            if self[index] is not BoxState.SUCCEEDED:
                yield index


class Tallies:
    """Keeps the tallies of the large groups that were last looked at."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, Tally] = OrderedDict()
        self._weight = 0

    def of(self, id: str, group: GroupShape) -> Tally:
        if id in self._kept:
            self._kept.move_to_end(id)
            return self._kept[id]
        if (tally := Tally(group)).is_large:
            while self._kept and self._weight + tally.weight > _MAX_WEIGHT:
                self._weight -= self._kept.popitem(last=False)[1].weight
            self._kept[id] = tally
            self._weight += tally.weight
        return tally
