"""Whether a constructor has made again an attribute that is not sent, where `==` cannot tell."""

import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

from aqworker.formats.codec import models
from aqworker.formats.codec.problems import type_name

# The `==` of these would compare a lock inside them by its identity.
_COMPOSITES = (
    Mapping,
    list,
    tuple,
    deque,
    types.SimpleNamespace,
    types.MethodType,
    types.BuiltinMethodType,
)


class Comparison:
    """Compares objects by their state. Of a lock, or a client that holds one, only the type counts.

    `copies` pairs the instances that are sent with their rebuilt copies. These count as the same.
    """

    def __init__(self, copies: Iterable[tuple[object, object]]) -> None:
        # Each entry holds its objects, so that their ids are not used again.
        self._verdicts = {(id(a), id(b)): (True, a, b) for a, b in copies}
        self._sent = {original for original, _ in self._verdicts}

    def same(self, a: object, b: object) -> bool:
        """Tell whether `b` can take the place of `a`."""
        pair = id(a), id(b)
        if a is not b and pair not in self._verdicts:
            self._verdicts[pair] = True, a, b  # for now, in case they contain themselves
            try:
                self._verdicts[pair] = self._compare(a, b), a, b
            except Exception:
                self._verdicts[pair] = False, a, b
        return a is b or self._verdicts[pair][0]

    def _compare(self, a: Any, b: Any) -> bool:
        # Classes go by their names, since boto3 and SQLAlchemy make one for each client.
        if type_name(type(a)) != type_name(type(b)):
            return False
        if isinstance(a, type):
            return type_name(a) == type_name(b)
        if _is_atom(a) and isinstance(equal := a == b, bool):  # that of arrays is an array
            return equal or (a != a and b != b)
        if not isinstance(a, Mapping | list | tuple) and self._is_resource(a):
            return True
        ours, theirs = _parts(a), _parts(b)
        return len(ours) == len(theirs) and all(map(self.same, ours, theirs))

    def _is_resource(self, value: object) -> bool:
        """Tell whether it holds a lock, a socket or the like. Its state then changes with use."""
        seen, waiting = dict[int, object](), [value]
        while waiting:
            each = waiting.pop()
            if not (id(each) in seen or id(each) in self._sent or _is_atom(each)):
                seen[id(each)] = each
                try:
                    waiting += _parts(each)
                except Exception:  # it does not show its state
                    return True
        return False


def _is_atom(value: object) -> bool:
    """Tell whether a value is to be compared by `==`, and not by its parts."""
    kind: Any = type(value)
    if isinstance(value, type | Enum | types.ModuleType | None):
        return True
    if isinstance(value, _COMPOSITES):
        return False
    return kind.__eq__ is not object.__eq__ and not models.family_of(kind)


def _parts(value: Any) -> list[object]:
    """Return the state of an object, as the `copy` module would see it."""
    if isinstance(value, Mapping):
        return [*value.items()]
    if isinstance(value, list | tuple):
        return [*value]
    if isinstance(value, types.FunctionType):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *captured]
    return [[*each] if isinstance(each, Iterator) else each for each in value.__reduce_ex__(4)]
