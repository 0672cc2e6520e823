"""Classes with named fields: how an instance is taken apart, and put together again."""

import contextlib
import dataclasses
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from aqworker.formats.codec.problems import VersionMismatch, with_article

UNSET_FIELDS = "$unset"

_ORM_STATE = "_sa_instance_state"
"""Ties an object of SQLAlchemy to the sender's session, and is no part of its value."""

Values = dict[str, Any]


class Field(NamedTuple):
    """One field of a class."""

    keyword: str | None
    """Its name in the constructor, if the constructor takes it."""
    default: Callable[[Any], object] | None
    """Makes its default, given the unfinished instance."""


class Layout:
    """Where a class keeps the state of its instances: in named fields, and in other attributes."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self._fields = dict(self._list_fields())
        self.field_names = [*self._fields]
        self.derived = [name for name, field in self._fields.items() if not field.keyword]
        """The fields that the constructor does not take, but sets itself."""
        members = {name: each for base in cls.__mro__[::-1] for name, each in vars(base).items()}
        self._caches = {name for name, each in members.items() if self._is_cache(each)}
        self._slots = {
            name: each
            for name, each in members.items()
            if isinstance(each, types.MemberDescriptorType) and self._is_attribute(name)
        }

    def fields(self, instance: object) -> Values:
        """Return the fields that are set."""
        return {name: getattr(instance, name) for name in self._fields if hasattr(instance, name)}

    def attributes(self, instance: object) -> Values:
        """Return what an instance holds besides its fields and its caches."""
        held = getattr(instance, "__dict__", {})
        found = {name: value for name, value in held.items() if self._is_attribute(name)}
        for name, slot in self._slots.items():
            with contextlib.suppress(AttributeError):
                found[name] = slot.__get__(instance)
        return found

    def load(self, fields: Values, attributes: Values, construct: bool) -> object:
        """Make an instance, with its constructor or without, and then give it the sender's state.

        The constructor sets up what cannot be sent, such as a lock. What it does to the fields
        is undone, because it has already been done to them at the sender.
        """
        self._check(fields, attributes)
        instance = self._construct_and_undo(fields) if construct else self._blank(fields)
        self._assign(instance, fields)
        if not construct:
            for name, field in self._fields.items():
                if name not in fields and field.default:
                    self._assign(instance, {name: field.default(instance)})
        for name, value in attributes.items():
            if slot := self._slots.get(name):
                slot.__set__(instance, value)
            else:
                vars(instance)[name] = value
        return instance

    def _check(self, fields: Values, attributes: Values) -> None:
        said = f"holds {with_article(self.cls)}"
        for name in fields:
            if not self._has_field(name):
                raise VersionMismatch(
                    f"{said} with the field {name!r:.100}, which its class lacks here"
                )
        for name, field in self._fields.items():
            if name not in fields and field.keyword and not field.default:
                raise VersionMismatch(f"{said} without its field {name!r}")
        for name in attributes:
            if name.startswith("__") or not (name in self._slots or self.cls.__dictoffset__):
                raise VersionMismatch(
                    f"{said} with the attribute {name!r:.100}, which it cannot have here"
                )

    def _list_fields(self) -> Iterator[tuple[str, Field]]:
        raise NotImplementedError

    def _has_field(self, name: str) -> bool:
        return name in self._fields

    def _is_attribute(self, name: str) -> bool:
        is_internal = name.startswith("__") or name == _ORM_STATE
        return not (name in self._fields or name in self._caches or is_internal)

    def _is_cache(self, member: Any) -> bool:
        """Tell whether a class's member is like `cached_property`: it refills a missing value."""
        is_method = callable(member) or isinstance(member, classmethod)
        return hasattr(type(member), "__get__") and not (is_method or hasattr(member, "__set__"))

    def _construct_and_undo(self, fields: Values) -> object:
        saved = [(each, each.copy()) for each in _mutable_containers(fields.values())]
        try:
            return self._construct(fields)
        finally:
            for container, items in saved:
                container.clear()
                (container.extend if type(container) is list else container.update)(items)

    def _construct(self, fields: Values) -> object:
        keywords = ((self._fields[name].keyword, value) for name, value in fields.items())
        return self.cls(**{keyword: value for keyword, value in keywords if keyword})

    def _blank(self, fields: Values) -> object:
        return object.__new__(self.cls)

    def _assign(self, instance: Any, fields: Values) -> None:
        for name, value in fields.items():
            object.__setattr__(instance, name, value)


class DataclassLayout(Layout):
    """A dataclass, of the standard library or of pydantic."""

    def _list_fields(self) -> Iterator[tuple[str, Field]]:
        of_pydantic = getattr(self.cls, "__pydantic_fields__", {})
        for each in dataclasses.fields(self.cls):
            default = _default(each.default, each.default_factory, dataclasses.MISSING)
            if each.name in of_pydantic:
                default = _pydantic_default(of_pydantic[each.name])
            yield each.name, Field(each.name if each.init else None, default)


class AttrsLayout(Layout):
    """A class made by attrs."""

    _HASH = "_attrs_cached_hash"  # of no use in another process

    def _list_fields(self) -> Iterator[tuple[str, Field]]:
        from attr import NOTHING

        for each in self.cls.__attrs_attrs__:
            factory = getattr(each.default, "factory", NOTHING)
            takes_self = getattr(each.default, "takes_self", False)
            default: Any = factory if takes_self else _default(each.default, factory, NOTHING)
            yield each.name, Field(each.alias if each.init else None, default)

    def _is_attribute(self, name: str) -> bool:
        return name != self._HASH and super()._is_attribute(name)

    def _is_cache(self, member: Any) -> bool:
        """With slots, attrs turns a `cached_property` into a slot that its `__getattr__` fills."""
        if isinstance(member, types.MemberDescriptorType):
            return {"__attrs_attrs__", "__getattr__"} <= vars(member.__objclass__).keys()
        return super()._is_cache(member)

    def _blank(self, fields: Values) -> object:
        instance = super()._blank(fields)
        with contextlib.suppress(AttributeError):  # it has slots, and caches no hash
            object.__setattr__(instance, self._HASH, None)
        return instance


class StructLayout(Layout):
    """A msgspec struct."""

    def fields(self, instance: object) -> Values:
        found = super().fields(instance)
        return {name: value for name, value in found.items() if value is not msgspec.UNSET}

    def _list_fields(self) -> Iterator[tuple[str, Field]]:
        # msgspec.structs.fields would evaluate the annotations, and fail on some.
        defaults = reversed(self.cls.__struct_defaults__)
        by_name = dict(zip(reversed(self.cls.__struct_fields__), defaults, strict=False))
        for name in self.cls.__struct_fields__:
            required = by_name.get(name, msgspec.NODEFAULT) is msgspec.NODEFAULT
            yield name, Field(name, None if required else operator.attrgetter(name))

    def _blank(self, fields: Values) -> object:
        """A struct can be made only by its constructor."""
        return self._construct_and_undo(fields)

    def _assign(self, instance: Any, fields: Values) -> None:
        for name, value in fields.items():
            msgspec.structs.force_setattr(instance, name, value)


class NamedTupleLayout(Layout):
    """A named tuple."""

    def _list_fields(self) -> Iterator[tuple[str, Field]]:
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


class PydanticLayout(Layout):
    """Bypasses pydantic's validators, serializers and aliases, any of which may change a value."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.derived = [*cls.__private_attributes__]

    def fields(self, instance: Any) -> Values:
        held = vars(instance)  # reading a deprecated field would warn
        if self._fields.keys() - held.keys():  # SQLModel loads expired fields when they are read
            held = super().fields(instance)
        found = {name: held[name] for name in self._fields if name in held}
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

    def _list_fields(self) -> Iterator[tuple[str, Field]]:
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

        private = {}
        for name, each in self.cls.__private_attributes__.items():
            factory = each.default_factory or PydanticUndefined
            if name not in fields and (make := _default(each.default, factory, PydanticUndefined)):
                private[name] = make(None)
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


def _mutable_containers(values: Iterable[Any]) -> Iterator[Any]:
    for each in values:
        if type(each) in (list, dict, set):
            yield each
            yield from _mutable_containers(each.values() if type(each) is dict else each)
