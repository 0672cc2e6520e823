"""Counting dead letters by task and error."""

import hashlib
import heapq
import re
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from aqworker.formats.records import Failure

MAX_SHOWN = 100

_MAX_COUNTED = 5_000
_MAX_OF_ONE_KIND = 200
"""Errors of one task and type that never repeat must leave room for those of the others."""
_MAX_WORDING = 200
_MAX_VALUE = 80
_VARIES = "\N{HORIZONTAL ELLIPSIS}"
_VALUE = re.compile(
    r"""
        (?<!\w) b? (?: '(?:[^'\\]|\\.)*+'? | "(?:[^"\\]|\\.)*+"? )  # quoted, and perhaps cut short
      | `[^`]*+` | \u201c[^\u201d]*+\u201d | \u2018[^\u2019]*+\u2019 | \u00ab[^\u00bb]*+\u00bb
      | (?<![\w./-]) [-./]*+                # a word, path, URL or address
        (?= [-\w.:/+=%?&]*? [\d@] )         # that has a digit or an @ in it
        \w++ (?: [-.:/@+=%?&]++ \w++ )*+
      | \b [a-f]{8,} \b                     # a hexadecimal id that happens to have no digit
    """,
    re.VERBOSE | re.ASCII,
)


@dataclass(frozen=True, slots=True)
class LetterGroup:
    """Dead letters of one task whose errors differ at most in numbers, ids and quoted values."""

    id: str
    """Give it as `group=` to list, replay or discard these letters."""
    task: str | None
    """The task's name, or None for messages that could not be read."""
    error: str
    """The error's type and message, with an ellipsis for each value that varies."""
    count: int
    """How many letters it has."""
    first_died: datetime
    """When its oldest letter was set aside."""
    last_died: datetime
    """When its newest letter was set aside."""


class Shape(NamedTuple):
    """What the letters of a group have in common."""

    task: str | None
    type: str
    wording: tuple[str, ...]
    """The text around the message's values."""


def shape_of(task: str | None, error: Failure) -> Shape:
    return Shape(task, error.type, _split(error.message)[0])


def group_id(shape: Shape) -> str:
    return hashlib.sha256(repr(tuple(shape)).encode()).hexdigest()[:12]


def _split(message: str) -> tuple[tuple[str, ...], list[str]]:
    """Return the wording of a message's first line, and the values that go between its parts.

    A long line is cut after so much wording, which unlike its length does not depend on the values.
    """
    line = message.lstrip().partition("\n")[0]
    wording: list[str] = []
    values: list[str] = []
    start, room = 0, _MAX_WORDING
    for match in _VALUE.finditer(line):
        between = line[start : match.start()]
        if values and not between.strip(", "):  # a list is one value, however long
            values[-1] += between + match[0]
        elif len(between) > room:
            break
        else:
            wording.append(between)
            values.append(match[0])
            room -= len(between)
        start = match.end()
    rest = line[start : start + room] + (_VARIES if len(line) - start > room else "")
    return (*wording, rest), [each if len(each) <= _MAX_VALUE else _VARIES for each in values]


@dataclass(slots=True)
class _Tally:
    values: list[str]
    first: datetime
    last: datetime
    count: int = 0

    def as_group(self, shape: Shape) -> LetterGroup:
        parts = zip(shape.wording, [*self.values, ""], strict=True)
        error = Failure(shape.type, "".join(words + value for words, value in parts))
        return LetterGroup(
            group_id(shape), shape.task, str(error), self.count, self.first, self.last
        )


class Groups:
    """A group that is counted at all is counted in full, since its count confirms a bulk action."""

    def __init__(self) -> None:
        self._tallies: dict[Shape, _Tally] = {}
        self._kinds: Counter[tuple[str | None, str]] = Counter()

    def add(self, task: str | None, error: Failure, died: datetime) -> None:
        wording, values = _split(error.message)
        if (tally := self._tallies.get(shape := Shape(task, error.type, wording))) is None:
            kind = task, error.type
            if len(self._tallies) >= _MAX_COUNTED or self._kinds[kind] >= _MAX_OF_ONE_KIND:
                return
            self._kinds[kind] += 1
            tally = self._tallies[shape] = _Tally(values, died, died)
        elif values != tally.values:
            pairs = zip(tally.values, values, strict=True)
            tally.values = [old if old == new else _VARIES for old, new in pairs]
        tally.count += 1
        tally.first, tally.last = min(tally.first, died), max(tally.last, died)

    def largest(self) -> list[LetterGroup]:
        ranked = heapq.nlargest(
            MAX_SHOWN, self._tallies.items(), key=lambda item: (item[1].count, item[1].last)
        )
        return [tally.as_group(shape) for shape, tally in ranked]
