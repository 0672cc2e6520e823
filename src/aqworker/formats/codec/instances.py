"""Classes with named fields: how an instance is taken apart, and put together again."""

import contextlib
import dataclasses
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from aqworker.formats.codec.problems import Unknown, type_name

UNSET_FIELDS = "$unset"

Values = dict[str, Any]


class Field(NamedTuple):
    """One field of a record."""

    keyword: str | None
    """Its name in the constructor, if the constructor takes it."""
    default: Callable[[Any], object] | None
    """Makes its default, given the unfinished instance."""
    compared: bool = True
    """Whether `==` looks at it."""


class Record:
    """A class with named fields. Its instances may have other attributes too."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self._fields = dict(self._declared())
        self._slots = {
            name: slot
            for base in reversed(cls.__mro__)
            for name, slot in vars(base).items()
            if isinstance(slot, types.MemberDescriptorType) and self._is_attribute(name)
        }

    @property
    def names(self) -> list[str]:
        """The names of the fields."""
        return [*self._fields]

    def fields(self, instance: object) -> Values:
        """Return the fields that are set."""
        return {name: getattr(instance, name) for name in self._fields if hasattr(instance, name)}

    def attributes(self, instance: object) -> Values:
        """Return what an instance holds besides its fields, such as what `__post_init__` set."""
        held = getattr(instance, "__dict__", {})
        found = {name: value for name, value in held.items() if self._is_attribute(name)}
        for name, slot in self._slots.items():
            with contextlib.suppress(AttributeError):
                found[name] = slot.__get__(instance)
        return found

    def is_derived(self, name: str, value: Any) -> bool:
        """Tell whether the constructor sets a field itself, and so may give it an equal value."""
        field = self._fields.get(name)
        if field is None or field.keyword:
            return False
        return not field.compared or compares_by_value(value)

    def is_cache(self, name: str) -> bool:
        """Tell whether an attribute is worked out again when it is missing."""
        declared = inspect.getattr_static(self.cls, name, None)
        return hasattr(declared, "__get__") and not hasattr(declared, "__set__")

    def load(self, fields: Values, attributes: Values, construct: bool) -> object:
        """Make an instance, with its constructor or without, and then give it the sender's state.

        The constructor sets up what cannot be sent, such as a lock. What it does to the fields
        is undone, because it has already been done to them at the sender.
        """
        self._check(fields, attributes)
        if construct:
            before = _snapshot(fields)
            instance = self._construct(fields)
            fields = {k: v if _is_intact(v, before[k]) else before[k] for k, v in fields.items()}
        else:
            instance = self._blank(fields)
        self._assign(instance, fields)
        for name, field in () if construct else self._fields.items():
            if name not in fields and field.default:
                self._assign(instance, {name: field.default(instance)})
        for name, value in attributes.items():
            if slot := self._slots.get(name):
                slot.__set__(instance, value)
            else:
                vars(instance)[name] = value
        return instance

    def _check(self, fields: Values, attributes: Values) -> None:
        said = f"holds a {type_name(self.cls)}"
        for name in fields:
            if not self._has_field(name):
                raise Unknown(f"{said} with the field {name!r:.100}, which its class lacks here")
        for name, field in self._fields.items():
            if name not in fields and field.keyword and not field.default:
                raise Unknown(f"{said} without its field {name!r}")
        for name in attributes:
            if name.startswith("__") or not (name in self._slots or self.cls.__dictoffset__):
                raise Unknown(f"{said} with the attribute {name!r:.100}, which it cannot have here")

    def _declared(self) -> Iterator[tuple[str, Field]]:
        raise NotImplementedError

    def _has_field(self, name: str) -> bool:
        return name in self._fields

    def _is_attribute(self, name: str) -> bool:
        return name not in self._fields and not name.startswith("__")

    def _construct(self, fields: Values) -> object:
        keywords = ((self._fields[name].keyword, value) for name, value in fields.items())
        return self.cls(**{keyword: value for keyword, value in keywords if keyword})

    def _blank(self, fields: Values) -> object:
        return object.__new__(self.cls)

    def _assign(self, instance: Any, fields: Values) -> None:
        for name, value in fields.items():
            object.__setattr__(instance, name, value)


class DataclassRecord(Record):
    """A dataclass, of the standard library or of pydantic."""

    def _declared(self) -> Iterator[tuple[str, Field]]:
        of_pydantic = getattr(self.cls, "__pydantic_fields__", {})
        for each in dataclasses.fields(self.cls):
            default = _default(each.default, each.default_factory, dataclasses.MISSING)
            if each.name in of_pydantic:
                default = _pydantic_default(of_pydantic[each.name])
            yield each.name, Field(each.name if each.init else None, default, each.compare)


class AttrsRecord(Record):
    """A class made by attrs."""

    _HASH = "_attrs_cached_hash"  # of no use in another process

    def _declared(self) -> Iterator[tuple[str, Field]]:
        from attr import NOTHING

        for each in self.cls.__attrs_attrs__:
            factory = getattr(each.default, "factory", NOTHING)
            takes_self = getattr(each.default, "takes_self", False)
            default: Any = factory if takes_self else _default(each.default, factory, NOTHING)
            yield each.name, Field(each.alias if each.init else None, default, each.eq)

    def _is_attribute(self, name: str) -> bool:
        return name != self._HASH and super()._is_attribute(name)

    def _blank(self, fields: Values) -> object:
        instance = super()._blank(fields)
        with contextlib.suppress(AttributeError):  # it has slots, and caches no hash
            object.__setattr__(instance, self._HASH, None)
        return instance


class StructRecord(Record):
    """A msgspec struct."""

    def fields(self, instance: object) -> Values:
        found = super().fields(instance)
        return {name: value for name, value in found.items() if value is not msgspec.UNSET}

    def _declared(self) -> Iterator[tuple[str, Field]]:
        # msgspec.structs.fields would evaluate the annotations, and fail on some.
        defaults = reversed(self.cls.__struct_defaults__)
        by_name = dict(zip(reversed(self.cls.__struct_fields__), defaults, strict=False))
        for name in self.cls.__struct_fields__:
            required = by_name.get(name, msgspec.NODEFAULT) is msgspec.NODEFAULT
            yield name, Field(name, None if required else operator.attrgetter(name))

    def _blank(self, fields: Values) -> object:
        """A struct can be made only by its constructor, so use that of an inert subclass."""
        instance = self._inert(**fields)
        vars(object)["__class__"].__set__(instance, self.cls)
        return instance

    @functools.cached_property
    def _inert(self) -> Any:
        body = {"__post_init__": lambda self: None, "__module__": __name__}
        return type(self.cls)(f"Inert{self.cls.__name__}", (self.cls,), body)

    def _assign(self, instance: Any, fields: Values) -> None:
        for name, value in fields.items():
            msgspec.structs.force_setattr(instance, name, value)


class NamedTupleRecord(Record):
    """A named tuple."""

    def _declared(self) -> Iterator[tuple[str, Field]]:
        for name in self.cls._fields:
            yield name, Field(name, _default(self._defaults.get(name, ...), ..., ...))

    @property
    def _defaults(self) -> Values:
        return getattr(self.cls, "_field_defaults", {})

    def _blank(self, fields: Values) -> object:
        values = self._defaults | fields
        return tuple.__new__(self.cls, [values[name] for name in self._fields])

    def _assign(self, instance: Any, fields: Values) -> None:
        """A tuple cannot be changed."""


class PydanticRecord(Record):
    """Bypasses pydantic's validators, serializers and aliases, any of which may change a value."""

    def fields(self, instance: Any) -> Values:
        found = {name: vars(instance)[name] for name in self._fields if name in vars(instance)}
        unset = [name for name in found if name not in instance.model_fields_set]
        found |= (instance.model_extra or {}) | (instance.__pydantic_private__ or {})
        return found | ({UNSET_FIELDS: unset} if unset else {})

    def load(self, fields: Values, attributes: Values, construct: bool) -> object:
        values = dict(fields)
        unset = values.pop(UNSET_FIELDS, ())
        instance = super().load(values, attributes, construct)
        given = values.keys() - self.cls.__private_attributes__.keys() - set(unset)
        object.__setattr__(instance, "__pydantic_fields_set__", given)
        return instance

    def _declared(self) -> Iterator[tuple[str, Field]]:
        for name, each in self.cls.model_fields.items():
            yield name, Field(name, _pydantic_default(each))

    @property
    def _allows_extras(self) -> bool:
        return bool(self.cls.model_config.get("extra") == "allow")

    def _has_field(self, name: str) -> bool:
        return (
            name in self._fields or name in self.cls.__private_attributes__ or self._allows_extras
        )

    def _construct(self, fields: Values) -> object:
        private = self.cls.__private_attributes__
        return self.cls.model_construct(**{k: v for k, v in fields.items() if k not in private})

    def _blank(self, fields: Values) -> object:
        from pydantic_core import PydanticUndefined

        private = {
            name: default(None)
            for name, each in self.cls.__private_attributes__.items()
            if name not in fields
            and (
                default := _default(
                    each.default, each.default_factory or PydanticUndefined, PydanticUndefined
                )
            )
        }
        instance = self.cls.__new__(self.cls)
        instance.__setstate__(
            {
                "__dict__": {},
                "__pydantic_fields_set__": set(),
                "__pydantic_extra__": {} if self._allows_extras else None,
                "__pydantic_private__": private if self.cls.__private_attributes__ else None,
            }
        )
        return instance

    def _assign(self, instance: Any, fields: Values) -> None:
        for name, value in fields.items():
            if name in self._fields:
                vars(instance)[name] = value
            elif name in self.cls.__private_attributes__:
                setattr(instance, name, value)
            else:
                instance.__pydantic_extra__[name] = value


def compares_by_value(value: object) -> bool:
    """Tell whether a value can be equal to anything but itself."""
    kind: Any = type(value)
    return kind.__eq__ is not object.__eq__


def stored_hashes(instance: object, attributes: Values) -> list[str]:
    """Name the attributes that keep an instance's hash, which differs between processes."""
    names = [name for name in attributes if "hash" in name]
    with contextlib.suppress(TypeError):  # it is not hashable
        own = hash(instance) if names else None  # which also fills in a lazy one
        return [
            name for name in names if type(kept := getattr(instance, name)) is int and kept == own
        ]
    return []


def _default(value: object, factory: Any, missing: object) -> Callable[[Any], object] | None:
    if factory is not missing:
        return lambda instance: factory()
    return None if value is missing else lambda instance: value


def _pydantic_default(field: Any) -> Callable[[Any], object] | None:
    if field.is_required():
        return None
    return lambda instance: field.get_default(
        call_default_factory=True, validated_data=getattr(instance, "__dict__", {})
    )


def _snapshot(value: Any) -> Any:
    """Copy the mutable containers, and share what is in them."""
    if type(value) is list:
        return [*map(_snapshot, value)]
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    return set(value) if type(value) is set else value


def _is_intact(value: Any, snapshot: Any) -> bool:
    if type(value) is not type(snapshot):
        return False
    if type(value) is list:
        return len(value) == len(snapshot) and all(map(_is_intact, value, snapshot))
    if type(value) is dict:
        return _is_intact([*value, *value.values()], [*snapshot, *snapshot.values()])
    return bool(value == snapshot) if type(value) is set else value is snapshot
