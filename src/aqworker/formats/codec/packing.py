"""Values to JSON-ready data.

What JSON can hold exactly is written as itself. Anything else becomes `{"$": tag, "v": value}`.
Values are matched by their exact type. A subclass is sent as its base only where an annotation
names that base.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any, Final

from aqworker.formats.codec import lookalikes, models, registry
from aqworker.formats.codec.classes import Classes, class_name
from aqworker.formats.codec.containers import FACTORIES, MAPPINGS, SEQUENCES, has_known_factory
from aqworker.formats.codec.expected import ANY, Contents, Expected
from aqworker.formats.codec.instances import Record, Values, stored_hashes
from aqworker.formats.codec.left_out import LeftOut
from aqworker.formats.codec.problems import Oversized, Unfit, raised, type_name
from aqworker.formats.codec.scalars import SCALARS
from aqworker.formats.codec.unpacking import STATE, TAG, Unpacker

MAX_DEPTH = 100

# A value that is over the limit is still encoded, so that the error can give its size, unless it
# is over by more than this many bytes of brackets and commas, which are slow, or in all.
_SPARE_STRUCTURE: Final = 2**19
_SPARE_BYTES: Final = 2**26
_NO_CLASSES = Classes()


class Packer:
    """Packs the values of one message.

    With `classes`, an instance of any other class is refused, since it could not be rebuilt.
    Without, the reader's annotations are not known, and the reader decides.
    """

    __slots__ = ("_classes", "_max_size", "_structure", "_text", "_trip")

    def __init__(self, classes: Classes | None, max_size: int) -> None:
        self._classes = classes
        self._max_size = max_size
        # Together these are a lower bound of the encoded size.
        self._structure = 0
        self._text = 0
        self._trip: _Trip | None = None

    def pack(self, value: object, expected: Expected, check: bool = False) -> object:
        """With `check`, a value that does not fit its annotation is refused too."""
        structure, text = self._structure, self._text
        self._trip = None
        # Packing comes first, because it bounds the size and depth of what the rest walks.
        packed = self._pack(value, expected, 0)
        if self._structure + self._text > self._max_size:
            self._spend(0)
            return packed  # for its size only
        if self._trip:
            try:
                value = self._rehearse(packed, expected)
            except Unfit:
                self._structure, self._text = structure, text
                self._trip = _Trip(construct=False)
                packed = self._pack(value, expected, 0)
                value = self._rehearse(packed, expected)
        if check and not expected.fits(value):
            raise expected.misfit(value)
        return packed

    def _rehearse(self, packed: object, expected: Expected) -> object:
        """Rebuild the value once here, where the sender can still be told of a failure."""
        trip = self._notes()
        if trip.reader_decides:
            return None
        rebuilt = Unpacker(self._classes or trip.classes).unpack(packed, expected)
        if trip.may_change:
            again = Packer(self._classes, 2**62)
            again._trip = _Trip(trip.construct, trip.left_out.replay())
            if again._pack(rebuilt, expected, 0) != packed:
                raise Unfit(
                    "would not arrive equal, because its class changes it when it is rebuilt. "
                    "Call aqworker.register_codec for that class"
                )
        return rebuilt

    def _pack(self, value: Any, expected: Expected, depth: int) -> object:
        kind = type(value)
        if kind is str:
            self._text += len(value)
            if not value.isascii():
                self._spend(0)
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
            return self._items(value, expected.inside(list), depth)
        if kind is dict:
            return self._dict(value, expected.inside(dict), depth)
        if scalar := SCALARS.get(kind):
            if kind is bytes and len(value) > self._max_size + _SPARE_BYTES:
                raise Oversized(len(value) * 4 // 3)
            self._spend(12)
            return {TAG: scalar.tag, "v": self._pack(scalar.dump(value), ANY, 0)}
        if kind in SEQUENCES or (kind in MAPPINGS and kind is not defaultdict):
            return self._container(value, expected.inside(kind), depth)
        return self._other(value, kind, expected, depth)

    def _items(self, items: Collection[object], contents: Contents, depth: int) -> list[object]:
        self._spend(2 * len(items))
        each, _, places = contents
        packed: list[object] = []
        depth += 1
        try:
            for item in items:
                packed.append(
                    self._pack(item, places.get(len(packed), each) if places else each, depth)
                )
        except Unfit as error:
            unordered = isinstance(items, set | frozenset)
            raise error.at("{...}" if unordered else f"[{len(packed)}]") from None
        return packed

    def _dict(
        self, value: dict[Any, Any], contents: Contents, depth: int, fields: bool = False
    ) -> object:
        pairs = self._pairs(value, contents, depth, fields)
        if TAG not in value and all(type(key) is str for key, _ in pairs):
            return dict(pairs)
        return {TAG: "dict", "v": pairs}

    def _pairs(
        self, mapping: Mapping[Any, Any], contents: Contents, depth: int, fields: bool = False
    ) -> list[Any]:
        self._spend(4 * len(mapping))
        each, keys, places = contents
        pairs = []
        for key, item in mapping.items():
            try:
                packed_key = self._pack(key, keys, depth + 1)
            except Unfit as error:
                raise error.at(".keys()") from None
            try:
                expected = places.get(key, each) if places else each
                pairs.append([packed_key, self._pack(item, expected, depth + 1)])
            except Unfit as error:
                raise error.at_key(key, key in places, fields) from None
        return pairs

    def _container(self, value: Any, contents: Contents, depth: int) -> object:
        self._spend(12)
        if container := MAPPINGS.get(type(value)):
            items = self._pairs(value, contents, depth)
        else:
            container, items = SEQUENCES[type(value)], self._items(value, contents, depth)
        if isinstance(value, set | frozenset):
            items.sort(key=repr)
        setting = container.setting(value)
        return {TAG: container.tag, "v": items, **({} if setting is None else {"with": setting})}

    def _other(self, value: Any, kind: type, expected: Expected, depth: int) -> object:
        """Send a value as the base type that its annotation names, or else as its own type."""
        self._notes()
        codec, family = registry.BY_CLASS.get(kind), models.family_of(kind)
        mentioned = family and (self._classes is None or kind in self._classes)
        as_itself = codec or mentioned or (kind is defaultdict and has_known_factory(value))
        asked_for = mentioned or (as_itself and expected.names_exactly(kind))
        if not asked_for and (plain := lookalikes.as_base(value, expected.names)) is not None:
            return self._pack(plain, expected, depth)
        if codec:
            return _object(
                kind, {"class": codec.name, "codec": True, "v": self._coded(codec, value, depth)}
            )
        if mentioned and family:
            return self._instance(value, family, expected.inside(kind), depth)
        if as_itself:
            return self._container(value, expected.inside(kind), depth)
        if self._classes is None and (plain := lookalikes.as_base(value)) is not None:
            self._notes().reader_decides = True
            base = {"class": class_name(kind), "base": type(plain).__name__}
            return _object(kind, {**base, "v": self._pack(plain, ANY, depth)})
        raise Unfit(_refusal(value, expected))

    def _coded(self, codec: registry.Codec, value: object, depth: int) -> object:
        self._spend(12)
        try:
            data = codec.encode(value)
        except Exception as error:
            said = f"holds a {type_name(codec.cls)}, and the encode function of its codec"
            raise Unfit(f"{said} raised {raised(error)}") from None
        try:
            return self._unannotated(data, depth + 1)
        except Unfit as error:
            raise error.at("<encoded>") from None

    def _instance(
        self, value: Any, family: Record | models.Wrapper, contents: Contents, depth: int
    ) -> object:
        self._spend(12)
        kind, trip = type(value), self._notes()
        trip.classes.add(kind)
        packed: dict[str, object] = {"class": class_name(kind)}
        if base := _base_name(value):
            packed["base"] = base
        if isinstance(family, models.Wrapper):
            trip.may_change |= not isinstance(value, Enum)
            return _object(kind, {**packed, "v": self._pack(family.dump(value), ANY, depth)})
        sent, left_out = self._attributes(value, family, depth)
        given = family.fields(value)
        for name in [k for k, v in given.items() if family.is_derived(k, v) and _is_foreign(v)]:
            left_out[name] = given.pop(name)
        packed["v"] = fields = self._dict(given, contents, depth, fields=True)
        trip.left_out.note(value, fields, left_out)
        if trip.construct or left_out:
            trip.may_change = True
        else:
            packed["init"] = False
        return _object(kind, {**packed, STATE: sent} if sent else packed)

    def _attributes(self, value: object, record: Record, depth: int) -> tuple[Values, Values]:
        """Split what is not a field into what can be sent, and what the constructor must set up."""
        sent: Values = {}
        left_out: Values = {}
        attributes = record.attributes(value)
        for name in stored_hashes(value, attributes) if attributes else ():
            del attributes[name]
            left_out[name] = getattr(value, name)
        for name, attribute in attributes.items():
            spent = self._structure, self._text
            try:
                sent[name] = self._unannotated(attribute, depth + 1)
            except Unfit:
                self._structure, self._text = spent
                if not record.is_cache(name):
                    left_out[name] = attribute
        return sent, left_out

    def _unannotated(self, value: object, depth: int) -> object:
        """Pack a value that any reader must be able to rebuild, whatever its annotations."""
        classes, self._classes = self._classes, _NO_CLASSES
        try:
            return self._pack(value, ANY, depth)
        finally:
            self._classes = classes

    def _notes(self) -> "_Trip":
        if self._trip is None:
            self._trip = _Trip()
        return self._trip

    def _spend(self, size: int) -> None:
        """Stop early on a huge or much-shared structure."""
        self._structure += size
        over = self._structure - self._max_size
        if over > _SPARE_STRUCTURE or over + self._text > _SPARE_BYTES:
            raise Oversized(self._structure + self._text)


class _Trip:
    """What packing has learnt about a value that is more than standard types."""

    def __init__(self, construct: bool = True, left_out: LeftOut | None = None) -> None:
        self.construct = construct
        """Whether instances are rebuilt by their constructors, even those that need none."""
        self.left_out = left_out or LeftOut()
        self.classes = Classes()
        self.may_change = False
        """Whether rebuilding runs code that could change the value."""
        self.reader_decides = False
        """Whether what arrives depends on annotations that are not known here."""


def _object(kind: type, packed: dict[str, object]) -> object:
    # The flag goes before the value, so that a truncated preview still contains it.
    return {TAG: "object", **({"secret": True} if models.is_secret(kind) else {}), **packed}


def _is_foreign(value: object) -> bool:
    """Tell whether a value is of a type that cannot be sent in any way."""
    kind: type = type(value)
    known = kind in registry.BUILT_IN or kind in registry.BY_CLASS or models.family_of(kind)
    return not known and lookalikes.as_base(value) is None


def _base_name(value: object) -> str | None:
    """Name the standard type that a reader without the class may take an instance for."""
    if isinstance(value, Enum):
        same = isinstance(value, str | int | float) and value == value.value
        return type(value.value).__name__ if same else None
    return "tuple" if isinstance(value, tuple) and hasattr(value, "_fields") else None


def _refusal(value: object, expected: Expected) -> str:
    kind: type = type(value)
    said = f"holds a {type_name(kind)}"
    if expected.unresolved:
        return (
            f"{said}, which needs an annotation to be sent, but {expected.unresolved[0]}. "
            "Import what it names at run time, not only under TYPE_CHECKING"
        )
    if expected.rules_out(kind):
        return expected.refusal(value)
    if kind is defaultdict:
        known = ", ".join(FACTORIES)
        return f"{said} whose factory is none of {known}. Annotate it as dict, or write dict(...)"
    if models.family_of(kind):
        return (
            f"{said}, which the task's annotations do not mention, so it could not be rebuilt. "
            "Annotate it, with a class that exists at run time"
        )
    advice = None if expected.names_exactly(kind) else lookalikes.advice(value)
    return (
        f"{said}, which cannot be sent as it is. "
        f"{advice or 'Use plain data, a dataclass, an enum or a model'}. "
        "Or call aqworker.register_codec for this exact class"
    )


def _require_utf8(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Unfit("holds a str with a lone surrogate. Send it as bytes") from None
