"""Values to JSON-ready data.

What JSON can hold exactly is written as itself. Anything else becomes `{"$": tag, "v": value}`.
Values are matched by their exact type. A subclass is sent as its base only where an annotation
names that base.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any, Final, NamedTuple

from aqworker.formats.codec import lookalikes, models, registry
from aqworker.formats.codec.classes import Classes, class_name
from aqworker.formats.codec.containers import FACTORIES, MAPPINGS, SEQUENCES, has_known_factory
from aqworker.formats.codec.expected import ANY, Contents, Expected
from aqworker.formats.codec.instances import Layout, Values
from aqworker.formats.codec.problems import Oversized, Unfit, raised, type_name, with_article
from aqworker.formats.codec.rehearsal import PackedInstance, Rehearsal, StoringRehearsal
from aqworker.formats.codec.scalars import SCALARS
from aqworker.formats.codec.unpacking import STATE, TAG

MAX_DEPTH = 100

# A value that is over the limit is still encoded, so that the error can give its size, unless it
# is over by more than this many bytes of brackets and commas, which are slow, or in all.
_SPARE_STRUCTURE: Final = 2**19
_SPARE_BYTES: Final = 2**26
_NO_CLASSES = Classes()


class _Found(NamedTuple):
    """What a value holds besides standard types."""

    classes: set[type]
    instances: list[PackedInstance]


class Packer:
    """Packs the values of one message.

    With `classes`, an instance of any other class is refused, since it could not be rebuilt.
    Without, the reader's annotations are not known, and the reader decides.
    """

    __slots__ = ("_classes", "_found", "_max_size", "_structure", "_text")

    _rehearsal = Rehearsal

    def __init__(self, classes: Classes | None, max_size: int) -> None:
        self._classes = classes
        self._max_size = max_size
        # Together these are a lower bound of the encoded size.
        self._structure = 0
        self._text = 0
        self._found: _Found | None = None

    def pack(self, value: object, expected: Expected, check: bool = False) -> object:
        """With `check`, a value that does not fit its annotation is refused too."""
        self._found = None
        # Packing comes first, because it bounds the size and depth of what the rest walks.
        packed = self._pack(value, expected, 0)
        if self._structure + self._text > self._max_size:
            self._spend(0)
            return packed  # for its size only
        if self._found:
            classes, instances = self._found
            rehearsal = self._rehearsal(self._classes or Classes.only(classes), instances, expected)
            value = rehearsal.run(value, packed, lambda each: self._comparable(each, expected))
        if check and not expected.fits(value):
            raise expected.misfit(value)
        return packed

    def _comparable(self, value: object, expected: Expected) -> object:
        return _ComparisonPacker(self._classes, self._max_size)._pack(value, expected, 0)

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
        if isinstance(value, registry.Coded):
            text = self._pack(value.text, ANY, depth)
            return {TAG: "object", "class": value.codec, "codec": True, "v": text}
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
        found = self._found = self._found or _Found(set(), [])
        codec, family = registry.BY_CLASS.get(kind), models.family_of(kind)
        mentioned = family and (self._classes is None or kind in self._classes)
        as_itself = codec or mentioned or (kind is defaultdict and has_known_factory(value))
        asked_for = mentioned or (as_itself and expected.asks_for_exactly(kind))
        if not asked_for and (plain := lookalikes.as_base(value, expected.asks_for)) is not None:
            return self._pack(plain, expected, depth)
        if codec:
            return _object(
                kind, {"class": codec.name, "codec": True, "v": self._coded(codec, value, depth)}
            )
        if mentioned and family:
            found.classes.add(kind)
            return self._instance(value, family, expected.inside(kind), depth, found)
        if as_itself:
            return self._container(value, expected.inside(kind), depth)
        if self._classes is None and (plain := lookalikes.as_base(value)) is not None:
            return self._lookalike(kind, plain, depth)
        raise Unfit(_refusal(value, expected, self._classes or _NO_CLASSES))

    def _lookalike(self, kind: type, plain: object, depth: int) -> object:
        """Leave it to the reader's annotation whether the base type will do."""
        base = {"class": class_name(kind), "base": type(plain).__name__}
        return _object(kind, {**base, "v": self._pack(plain, ANY, depth)})

    def _coded(self, codec: registry.Codec, value: object, depth: int) -> object:
        self._spend(12)
        try:
            data = codec.encode(value)
        except Exception as error:
            said = f"holds {with_article(codec.cls)}, and the encode function of its codec"
            raise Unfit(f"{said} raised {raised(error)}") from None
        try:
            return self._unannotated(data, depth + 1)
        except Unfit as error:
            raise error.at("<encoded>") from None

    def _instance(
        self,
        value: Any,
        family: Layout | models.Wrapper,
        contents: Contents,
        depth: int,
        found: _Found,
    ) -> object:
        self._spend(12)
        data = _object(type(value), {"class": class_name(type(value))})
        if base := _base_name(value):
            data["base"] = base
        if isinstance(family, models.Wrapper):
            return data | {"v": self._pack(family.dump(value), ANY, depth)}
        fields = family.fields(value)
        foreign = [name for name in family.derived if _is_foreign(fields.get(name))]
        unsendable = {name: fields.pop(name) for name in foreign}
        data["v"] = self._dict(fields, contents, depth, fields=True)
        state: Values = {}
        for name, attribute in sorted(family.attributes(value).items()):
            spent = self._structure, self._text
            try:
                state[name] = self._unannotated(attribute, depth + 1)
            except Unfit:
                self._structure, self._text = spent
                unsendable[name] = attribute
        if state:
            data[STATE] = state
        found.instances.append(PackedInstance(value, family, data, unsendable))
        return data

    def _unannotated(self, value: object, depth: int) -> object:
        """Pack a value that any reader must be able to rebuild, whatever its annotations."""
        classes, self._classes = self._classes, _NO_CLASSES
        try:
            return self._pack(value, ANY, depth)
        finally:
            self._classes = classes

    def _spend(self, size: int) -> None:
        """Stop early on a huge or much-shared structure."""
        self._structure += size
        over = self._structure - self._max_size
        if over > _SPARE_STRUCTURE or over + self._text > _SPARE_BYTES:
            raise Oversized(self._structure + self._text)


class StoringPacker(Packer):
    """Packs a value whose reader checks the fields of its instances."""

    _rehearsal = StoringRehearsal


class _ComparisonPacker(Packer):
    """Packs a look-alike as its base type, which is what a rebuilt copy holds in its place."""

    def _lookalike(self, kind: type, plain: object, depth: int) -> object:
        return self._pack(plain, ANY, depth)


def _object(kind: type, packed: Values) -> Values:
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


def _refusal(value: object, expected: Expected, classes: Classes) -> str:
    kind: type = type(value)
    said = f"holds {with_article(kind)}"
    if expected.unresolved:
        return (
            f"{said}, which needs an annotation to be sent, but {expected.unresolved[0]}. "
            "Import what it names at run time, not only under TYPE_CHECKING"
        )
    if expected.rules_out(kind):
        return expected.refusal(value)
    if instead := lookalikes.substitute(kind):
        return f"{said}, which cannot be sent. {instead}"
    if kind is defaultdict:
        known = ", ".join(FACTORIES)
        return f"{said} whose factory is none of {known}. Annotate it as dict, or write dict(...)"
    if models.family_of(kind):
        return f"{said}, {classes.LACKING}, so it could not be rebuilt. {classes.REMEDY}"
    advice = None if expected.asks_for_exactly(kind) else lookalikes.advice(value)
    if expected.asks_for(kind) and (plain := lookalikes.as_base(value)) is not None:
        base = type_name(type(plain))
        advice = f"It equals a {base}, but the annotation asks for {expected}. Make that {base}"
    return (
        f"{said}, which cannot be sent as it is. "
        f"{advice or 'Use plain data, a dataclass, an enum or a pydantic model'}. "
        "Or call aqworker.register_codec for this exact class"
    )


def _require_utf8(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Unfit("holds a str with a lone surrogate. Send it as bytes") from None
