"""Giving out a workflow's ids, and noting in shapes which part has which."""

import contextlib
from collections.abc import Iterator

from aqworker.client.plans import Draft
from aqworker.formats.outline import CallShape, Member, Shape, numbered_id

_LARGE_GROUP = 100


class Numbering:
    def __init__(self, seed: str) -> None:
        self.seed = seed
        self.count = 0
        self._base = 0
        """The count at which the innermost member began."""
        self._siblings = 1
        """The product of the sizes of the groups around that member."""

    @property
    def next_number(self) -> int:
        """The number by which a shape refers to the next id."""
        return self.count - self._base

    def new_id(self) -> str:
        self.count += 1
        return numbered_id(self.seed, self.count - 1)

    def shape_of(self, call: Draft, countdown: float | None, number: int | None) -> CallShape:
        step, is_exact = call.message, self._siblings <= _LARGE_GROUP
        return CallShape(
            number=number,
            task=step.task,
            queue=call.lane.queue,
            id=step.id if step.token else "",
            is_delayed=step.eta is not None,
            countdown=countdown if is_exact and countdown else 0,
            eta=step.eta if is_exact and not countdown else None,
            is_unique=step.unique is not None,
            is_tracked=step.tracked,
        )

    @contextlib.contextmanager
    def members(self, size: int) -> Iterator["Members"]:
        """Goes around the planning of a group's members."""
        outer = self._base, self._siblings
        members = Members(self, self.next_number)
        self._base, self._siblings = self.count, self._siblings * size
        yield members
        self._base, self._siblings = outer

    def end_member(self) -> int:
        """Return how many numbers the member has taken. The next member counts from 0 again."""
        width, self._base = self.next_number, self.count
        return width


class Members:
    """Collects the fields of a GroupShape."""

    def __init__(self, numbering: Numbering, first: int) -> None:
        self.first = first
        self.kinds: dict[Member, int] = {}
        self.runs: list[tuple[int, int]] = []
        self._numbering = numbering

    def add(self, shape: Shape) -> None:
        """Call this as soon as a member has been planned."""
        kind = self.kinds.setdefault(Member(shape, self._numbering.end_member()), len(self.kinds))
        if self.runs and self.runs[-1][0] == kind:
            self.runs[-1] = kind, self.runs[-1][1] + 1
        else:
            self.runs.append((kind, 1))
