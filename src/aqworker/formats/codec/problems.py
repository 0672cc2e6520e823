"""Why a value cannot be sent or rebuilt, and where in the value.

These texts are logged, so they name types and places, and never a value.
"""

import traceback
from pathlib import Path
from typing import NamedTuple, Self

_MAX_STEPS = 12
_MAX_KEY = 40
_UNNAMED_KEY = "[...]"


class _Step(NamedTuple):
    text: str
    is_data: bool = False


class Unfit(Exception):
    """A value cannot be sent. The text ends a sentence that starts with the value's name.

    Each container that the exception passes on its way out adds a step to the place.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._steps: list[_Step] = []

    def at(self, step: str) -> Self:
        """Add a step that comes from the program, such as `.price`."""
        self._steps.append(_Step(step))
        return self

    def at_key(self, key: object, declared: bool, of_instance: bool = False) -> Self:
        """Add a step into a dict or an instance. A key that no class declares is data."""
        if declared and of_instance:
            return self.at(f".{key}")
        short = isinstance(key, str) and len(key) <= _MAX_KEY
        small = type(key) is int and key.bit_length() <= 64
        self._steps.append(_Step(f"[{key!r}]" if short or small else _UNNAMED_KEY, not declared))
        return self

    def sentence(self, label: str, root: str, show_keys: bool) -> str:
        """Write the whole error. The place starts with `root`, as in `order.lines[3]`."""
        steps = [_UNNAMED_KEY if data and not show_keys else text for text, data in self._steps]
        place = "".join(steps[::-1][:_MAX_STEPS]) + ("..." if len(steps) > _MAX_STEPS else "")
        return f"{label}, at {root}{place}, {self}" if place else f"{label} {self}"


class VersionMismatch(Unfit):
    """A message has something that this process lacks, and that another version may have."""


class Oversized(Exception):
    """Encoding was cut short, because the value is far larger than the limit."""

    def __init__(self, at_least: int) -> None:
        self.at_least = at_least


def type_name(cls: type) -> str:
    """Return a class's name with its module, such as `numpy.int64`."""
    builtin = cls.__module__ == "builtins"
    return cls.__qualname__ if builtin else f"{cls.__module__}.{cls.__qualname__}"


def with_article(cls: type) -> str:
    """Return `a numpy.int64` or `an object`."""
    name = type_name(cls)
    return f"an {name}" if name[0] in "aeio" else f"a {name}"


def raised(error: Exception) -> str:
    """Say what users' code raised, and where. The exception's own text may quote a value."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [each for each in frames if Path(each.filename).parent != Path(__file__).parent]
    where = f" at {Path(theirs[0].filename).name}:{theirs[0].lineno}" if theirs else ""
    return f"{type_name(type(error))}{where}"
