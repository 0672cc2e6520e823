"""Attributes that cannot be sent, such as a lock. The constructor must set them up again."""

from collections import defaultdict, deque
from enum import Enum
from typing import Any, Self

from aqworker.formats.codec.instances import compares_by_value
from aqworker.formats.codec.problems import Unfit, type_name

_MISSING = object()
_MAX_DEPTH = 10


class LeftOut:
    """Notes these attributes as a value is packed, and checks them as its rebuilt copy is."""

    def __init__(self) -> None:
        # By the instance's fields, because a set and its copy can differ in their order.
        self._noted: defaultdict[object, deque[dict[str, object]]] = defaultdict(deque)
        self._checking = False

    def replay(self) -> Self:
        """From now on, compare each instance with the one that was noted."""
        self._checking = True
        return self

    def note(self, instance: object, fields: object, attributes: dict[str, object]) -> None:
        """Raises Unfit if a rebuilt instance lacks an attribute, or has another value in it."""
        if not (self._noted if self._checking else attributes):
            return
        noted = self._noted[type(instance), repr(fields)]
        if not self._checking:
            noted.append(attributes)
            return
        for name, original in noted.popleft().items() if noted else ():
            if not _alike(original, getattr(instance, name, _MISSING)):
                raise Unfit(
                    f"holds a {type_name(type(original))}, which cannot be sent, "
                    "and which the constructor does not set up the same again. "
                    "Make it an annotated field of a type that can be sent, "
                    "or call aqworker.register_codec for its class"
                ).at(f".{name}")


def _alike(a: Any, b: Any, depth: int = 0) -> bool:
    """Two locks or two callbacks are never equal, so their type is all that can be compared."""
    if type(a) is not type(b) or b is _MISSING:
        return False
    if isinstance(a, Enum):
        return a is b
    if callable(a) or not compares_by_value(a) or depth > _MAX_DEPTH:
        return True
    if isinstance(a, dict):
        return _alike([*a.items()], [*b.items()], depth + 1)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(_alike(*pair, depth + 1) for pair in zip(a, b, strict=True))
    try:
        equal = a == b
        return bool(equal.all() if hasattr(equal, "all") else equal)  # arrays compare by item
    except Exception:
        return False
