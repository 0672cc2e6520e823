"""JSON-ready data to values: the reverse of `packing`."""

from collections.abc import Callable, Mapping
from typing import Any

from aqworker.formats.codec import models, registry
from aqworker.formats.codec.classes import Classes
from aqworker.formats.codec.containers import MAPPINGS, SEQUENCES
from aqworker.formats.codec.expected import ANY, Contents, Expected
from aqworker.formats.codec.instances import UNSET_FIELDS, Layout, Values
from aqworker.formats.codec.problems import Unfit, VersionMismatch, raised, with_article
from aqworker.formats.codec.scalars import SCALARS

TAG = "$"
STATE = "$state"
"""The key under which an instance's attributes other than its fields are sent."""
LOOSE = "loose"
"""The key that lists the fields which did not fit their annotations when they were stored."""

_NESTED = frozenset({list, dict})
_SCALARS = {scalar.tag: scalar for scalar in SCALARS.values()}
_CONTAINERS = {each.tag: (kind, each) for kind, each in (SEQUENCES | MAPPINGS).items()}


class Unpacker:
    """Rebuilds values. Without `classes`, an instance of a user's class comes as its fields."""

    __slots__ = ("_classes", "_codecs")

    def __init__(
        self, classes: Classes | None, codecs: Mapping[str, registry.Codec] = registry.BY_NAME
    ) -> None:
        self._classes = classes
        self._codecs = codecs

    def unpack(self, data: Any, expected: Expected = ANY) -> Any:
        """Raises VersionMismatch if the data needs what this process lacks, or else Unfit."""
        if type(data) is list:
            return self._items(data, expected.inside(list))
        if type(data) is not dict:
            return data
        if TAG not in data:
            return self._values(data, expected.inside(dict))
        tag = data[TAG]
        try:
            return self._object(data, expected) if tag == "object" else self._tagged(data, expected)
        except (Unfit, RecursionError):
            raise
        except Exception as error:
            raise Unfit(f"holds a malformed {tag!r:.40} value ({type(error).__name__})") from None

    def _items(self, items: list[Any], contents: Contents) -> list[Any]:
        each, _, places = contents
        found: list[Any] = []
        try:
            for item in items:
                if type(item) in _NESTED:
                    item = self.unpack(item, places.get(len(found), each))
                found.append(item)
        except Unfit as error:
            raise error.at(f"[{len(found)}]") from None
        return found

    def _values(
        self, data: dict[Any, Any], contents: Contents, fields: bool = False
    ) -> dict[Any, Any]:
        each, _, places = contents
        found = data.copy()
        for key, item in data.items():
            if type(item) in _NESTED:
                try:
                    found[key] = self.unpack(item, places.get(key, each))
                except Unfit as error:
                    raise error.at_key(key, key in places, fields) from None
        return found

    def _tagged(self, data: dict[str, Any], expected: Expected) -> object:
        tag, value = data[TAG], data["v"]
        if scalar := _SCALARS.get(tag):
            return scalar.load(self.unpack(value))
        if tag not in _CONTAINERS:
            raise VersionMismatch(
                f"holds a {tag!r:.40} value, which this version of aqworker cannot read"
            )
        kind, container = _CONTAINERS[tag]
        contents = expected.inside(kind)
        if kind in SEQUENCES:
            return container.load(self._items(value, contents), data.get("with"))
        keyed = {self.unpack(key, contents.key): item for key, item in value}
        return container.load(self._values(keyed, contents), data.get("with"))

    def _object(self, data: dict[str, Any], expected: Expected) -> object:
        name, value = str(data.get("class")), data["v"]
        if data.get("codec") and (codec := self._codecs.get(name)):
            return decode_with(codec, self.unpack(value))
        if self._classes is None:
            plain = self.unpack(value)
            if isinstance(plain, dict):
                plain.pop(UNSET_FIELDS, None)
            return plain
        if data.get("codec"):
            raise VersionMismatch(
                f"holds a {name!r:.200}, for which this process has no codec. "
                "Import the module that calls register_codec for it"
            )
        cls = self._classes.find(name)
        if cls is None or (family := models.family_of(cls)) is None:
            return self._as_base(name, data, expected)
        if isinstance(family, models.Wrapper):
            return _built(cls, family.load, self.unpack(value))
        if TAG in value:  # a pydantic model can have an extra field of that name
            value = dict(value["v"])
        fields = self._values(value, contents := expected.inside(cls), fields=True)
        self._on_fields(fields, contents, data)
        return self._instance(family, fields, data)

    def _on_fields(self, fields: Values, contents: Contents, data: Values) -> None:
        """The fields of a task's arguments and result are not checked."""

    def _instance(self, layout: Layout, fields: Values, data: Values) -> object:
        attributes = self.unpack(data[STATE]) if STATE in data else {}
        return _built(layout.cls, layout.load, fields, attributes, data.get("init", True))

    def _as_base(self, name: str, data: dict[str, Any], expected: Expected) -> object:
        """The class is unknown here, but the value may equal one of the annotated type."""
        if base := data.get("base"):
            value = data["v"]
            if base == "tuple" and TAG not in value:  # the fields of a named tuple
                value = {TAG: "tuple", "v": [*value.values()]}
            if expected.asks_for(type(plain := self.unpack(value, expected))):
                return plain
        why = "".join(f", because {each}" for each in expected.unresolved[:1])
        raise VersionMismatch(f"holds a {name!r:.200}, {(self._classes or Classes).LACKING}{why}")


class FieldCheckingUnpacker(Unpacker):
    """Refuses a field that fitted its annotation when it was stored, and no longer does."""

    def _on_fields(self, fields: Values, contents: Contents, data: Values) -> None:
        for name in misfitting(fields, contents):
            if name not in data.get(LOOSE, ()):
                raise contents.places[name].misfit(fields[name]).at(f".{name}")


def misfitting(fields: Values, contents: Contents) -> list[str]:
    """Return the names of the fields whose values do not fit their annotations."""
    places = contents.places
    return [name for name, each in fields.items() if not places.get(name, ANY).fits(each)]


def decode_with(codec: registry.Codec, data: object) -> object:
    """Run a registered codec's `decode`, and check what it returns."""
    said = f"holds {with_article(codec.cls)}, and the decode function of its codec"
    try:
        value = codec.decode(data)
    except Exception as error:
        raise Unfit(f"{said} raised {raised(error)}") from None
    if not isinstance(value, codec.cls):
        raise Unfit(f"{said} returned {with_article(type(value))}")
    return value


def _built(cls: type, load: Callable[..., object], *state: object) -> object:
    try:
        return load(*state)
    except Unfit:
        raise
    except Exception as error:
        raise Unfit(
            f"holds {with_article(cls)} that cannot be rebuilt: that raised {raised(error)}"
        ) from None
