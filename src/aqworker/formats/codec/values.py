"""Values to JSON-ready data and back.

What JSON can hold exactly is written as itself. Anything else becomes `{"$": tag, "v": value}`.
Values are matched by their exact type, so a subclass is never quietly sent as its base.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection
from typing import Any

from aqworker.formats.codec import models
from aqworker.formats.codec.hints import Classes, class_name
from aqworker.formats.codec.scalars import SCALARS

MAX_DEPTH = 100
TAG = "$"

_SEQUENCES: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset"}
_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered-dict", Counter: "counter"}
_LOADERS: dict[str, Callable[[Any], object]] = {
    **{scalar.tag: scalar.load for scalar in SCALARS.values()},
    **{tag: kind for kind, tag in _SEQUENCES.items()},
    "dict": dict,
    "ordered-dict": OrderedDict,
    "counter": lambda pairs: Counter(dict(pairs)),
}


class Unfit(Exception):
    """A value cannot be sent. The text ends a sentence that starts with the value's name."""


class Unknown(Unfit):
    """A message has something that this process lacks, and that another version may have."""


class Oversized(Unfit):
    """A value is certain to be larger than the limit."""


class Packer:
    """Packs the values of one message.

    With `classes`, an instance of any other class is refused, since it could not be rebuilt.
    """

    __slots__ = ("_classes", "_has_model", "_room")

    def __init__(self, classes: Classes | None, max_size: int) -> None:
        self._classes = classes
        self._room = max_size
        self._has_model = False

    def pack(self, value: object) -> object:
        self._has_model = False
        packed = self._pack(value, 0)
        if self._has_model and self._classes is not None:
            self._check_round_trip(packed, self._classes)
        return packed

    def _pack(self, value: Any, depth: int) -> object:
        kind = type(value)
        if kind is str:
            self._spend(len(value))
            if not value.isascii():
                _require_utf8(value)
            return value
        if (
            (kind is int and -(2**63) <= value < 2**63)
            or (kind is float and math.isfinite(value))
            or kind is bool
            or value is None
        ):
            return value
        if depth >= MAX_DEPTH:
            raise Unfit(f"is nested more than {MAX_DEPTH} levels deep, or contains itself")
        if kind is list:
            return self._pack_items(value, depth)
        if kind is dict and TAG not in value and all(type(key) is str for key in value):
            keys = self._pack_items(value, depth)
            return dict(zip(keys, self._pack_items(value.values(), depth), strict=True))
        return self._pack_tagged(value, kind, depth)

    def _pack_items(self, items: Collection[object], depth: int) -> list[object]:
        self._spend(2 * len(items))
        return [self._pack(item, depth + 1) for item in items]

    def _pack_tagged(self, value: Any, kind: type, depth: int) -> object:
        self._spend(12)
        if scalar := SCALARS.get(kind):
            return {TAG: scalar.tag, "v": self._pack(scalar.dump(value), 0)}
        if tag := _SEQUENCES.get(kind):
            items = self._pack_items(value, depth)
            return {TAG: tag, "v": items if kind is tuple else sorted(items, key=repr)}
        if tag := _MAPPINGS.get(kind):
            return {TAG: tag, "v": [self._pack_items(pair, depth) for pair in value.items()]}
        family = models.family_of(kind)
        if family is None:
            raise Unfit(
                f"holds a {kind.__qualname__}, which cannot be sent. "
                "Use plain data, a dataclass, an enum, a msgspec struct or a pydantic model"
            )
        if self._classes is not None and kind not in self._classes:
            raise Unfit(
                f"holds a {kind.__qualname__}, which the task's annotations do not mention, "
                "so it could not be rebuilt. Annotate it, with a class that exists at run time"
            )
        self._has_model = True
        state = self._pack(family.dump(value), depth)
        # The flag goes before the value, so that a truncated preview still contains it.
        warning = {"secret": True} if models.is_secret(kind) else {}
        return {TAG: "object", **warning, "class": class_name(kind), "v": state}

    def _spend(self, size: int) -> None:
        """Count a lower bound of the output, to stop early on huge or much-shared structures."""
        self._room -= size
        if self._room < 0:
            raise Oversized

    @staticmethod
    def _check_round_trip(packed: object, classes: Classes) -> None:
        """Rebuild users' classes once here, where the sender can still be told of a failure."""
        rebuilt = unpack(packed, classes)
        if Packer(classes, 2**62)._pack(rebuilt, 0) != packed:
            raise Unfit("would not arrive equal, because its class changes it when it is rebuilt")


def _require_utf8(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Unfit("holds a str with a lone surrogate. Send it as bytes") from None


def unpack(data: Any, classes: Classes | None) -> Any:
    """Undo `Packer.pack`. Without `classes`, an instance of a user's class comes as its fields."""
    if type(data) is list:
        return [unpack(item, classes) for item in data]
    if type(data) is not dict:
        return data
    if TAG not in data:
        return {key: unpack(item, classes) for key, item in data.items()}
    tag, value = data[TAG], unpack(data.get("v"), classes)
    if tag == "object":
        return _rebuild(str(data.get("class")), value, classes)
    try:
        return _LOADERS[tag](value)
    except Exception as error:
        raise Unfit(f"holds a malformed {tag!r:.40} value ({type(error).__name__})") from None


def _rebuild(name: str, state: Any, classes: Classes | None) -> object:
    if classes is None:
        if isinstance(state, dict):
            state.pop(models.UNSET_FIELDS, None)
        return state
    cls = classes.find(name)
    if cls is None or (family := models.family_of(cls)) is None:
        raise Unknown(f"holds a {name!r:.200}, which the task's annotations do not mention")
    try:
        return family.load(cls, state)
    except Exception as error:
        # A TypeError names a missing or extra field. Any other may quote a value.
        cause = error if isinstance(error, TypeError) else type(error).__name__
        raise Unknown(
            f"holds a {cls.__qualname__} that cannot be rebuilt from its fields: {cause}"
        ) from None
