"""The shape of a workflow, kept for operators. It has no arguments, and workers never go by it.

Every id in a workflow follows from one seed and a number, so an outline holds no ids. Inside a
group's member, numbers count from the member's first. So members that are alike have one shape,
and a group of 100,000 calls takes no more room than a group of two.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import TypeAlias

from msgspec import Struct

from aqworker.formats.message import Versioned, decoder

VERSION = 1


class _Shape(Struct, frozen=True, omit_defaults=True, kw_only=True):
    number: int | None = None
    """The number of its id. The last part of a chain may have none, and share the chain's id."""


class CallShape(_Shape, tag="call", frozen=True):
    task: str
    queue: str
    id: str = ""
    """The id that its sender chose, which takes the place of the numbered one."""
    is_delayed: bool = False
    countdown: float = 0
    """Left out in a large group, like `eta`, or staggered members would all differ."""
    eta: float | None = None
    is_unique: bool = False
    is_tracked: bool = True


class ChainShape(_Shape, tag="chain", frozen=True):
    parts: "tuple[Shape, ...]"
    on_error: CallShape | None = None


class Member(Struct, frozen=True, array_like=True):
    shape: "Shape"
    width: int
    """How many numbers it takes."""


class GroupShape(_Shape, tag="group", frozen=True):
    first: int = 0
    """The number at which the first member begins. Each of the others follows the one before."""
    kinds: tuple[Member, ...] = ()
    runs: tuple[tuple[int, int], ...] = ()
    """The members in order: a position in `kinds`, and how many such members come in a row."""
    on_error: CallShape | None = None
    catches: bool = False
    """Whether it has `return_exceptions`."""

    def __post_init__(self) -> None:
        if not all(0 <= kind < len(self.kinds) and count > 0 for kind, count in self.runs):
            raise ValueError("a group has a run of no members, or of a kind that it lacks")

    def members(self) -> Iterator[tuple["Shape", int]]:
        """Yield each member's shape, and the number at which it begins."""
        number = self.first
        for kind, count in self.runs:
            member = self.kinds[kind]
            for _ in range(count):
                yield member.shape, number
                number += member.width


Shape: TypeAlias = CallShape | ChainShape | GroupShape


class Outline(Versioned, kw_only=True, omit_defaults=True):
    seed: str
    shape: Shape
    sent: float
    result_expires: float
    """The sender's setting. Until that long after `sent`, no step's record has expired."""
    parent: str | None = None
    """The job that sent the workflow."""
    is_run: bool = False
    """Whether the parent sent it with `run`, and so waits for it."""


decode_outline = decoder(Outline, VERSION, "the outline of a workflow")


def seed_of(*parts: object) -> str:
    return json.dumps(parts)


def numbered_id(seed: str, number: int) -> str:
    """Return `names.digest(*parts, number)` for the seed of `parts`, in a fraction of the time."""
    return hashlib.sha256(f"{seed[:-1]}, {number}]".encode()).hexdigest()[:32]
