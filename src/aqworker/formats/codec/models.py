"""Users' own classes: which family each belongs to, and so how it is sent."""

import dataclasses
import functools
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import msgspec

from aqworker.formats.codec import instances
from aqworker.formats.codec.annotations import field_hints
from aqworker.formats.codec.problems import VersionMismatch, type_name

_OF_ANOTHER_VERSION = ("missing", "extra_forbidden", "literal_error", "enum", "union_tag_invalid")


class ModelMismatch(ValueError):
    """pydantic has refused a value that another version of the model may take."""


class Wrapper(NamedTuple):
    """A class whose instance stands for one value, as an enum's member does."""

    dump: Callable[[Any], object]
    load: Callable[[Any], object]


@functools.lru_cache(maxsize=1024)
def family_of(cls: Any) -> instances.Layout | Wrapper | None:
    """Return how to send a class's instances, or None if the class is of no known family."""
    if issubclass(cls, Enum):
        return Wrapper(lambda member: member.value, functools.partial(_member, cls))
    if dataclasses.is_dataclass(cls):
        return instances.DataclassLayout(cls)
    if issubclass(cls, msgspec.Struct):
        return instances.StructLayout(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return instances.NamedTupleLayout(cls)
    if hasattr(cls, "model_construct"):
        return instances.PydanticLayout(cls)
    if is_pydantic(cls):
        return Wrapper(_dump_pydantic_value, functools.partial(validate_with_pydantic, cls))
    return instances.AttrsLayout(cls) if hasattr(cls, "__attrs_attrs__") else None


def hints_of(cls: type) -> dict[str, object]:
    """Return the annotations of a class's fields. pydantic has filled in its type variables."""
    of_pydantic = getattr(cls, "model_fields", {})
    filled = {name: field.annotation for name, field in of_pydantic.items()}
    names = family.field_names if isinstance(family := family_of(cls), instances.Layout) else []
    complete = {name: hint for name, hint in filled.items() if _is_complete(hint)}
    return {**dict.fromkeys(names, Any), **field_hints(cls), **complete}


def _is_complete(hint: object) -> bool:
    """pydantic leaves forward references as they are until the model is first used."""
    return "ForwardRef(" not in repr(hint)


def unparametrized(cls: type) -> type:
    """A generic pydantic model is a class per parameter, but its instances need not be built so."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


def is_secret(cls: type) -> bool:
    """Tell whether a class holds a secret, as pydantic's SecretStr does."""
    return hasattr(cls, "get_secret_value")


def is_pydantic(cls: type) -> bool:
    """Tell whether pydantic can validate a class by itself."""
    return hasattr(cls, "__get_pydantic_core_schema__")


def _member(cls: type[Enum], value: object) -> Enum:
    try:
        return cls(value)
    except ValueError:
        raise VersionMismatch(f"holds a member that {type_name(cls)} lacks here") from None


def _dump_pydantic_value(instance: Any) -> object:
    """For types such as SecretStr and HttpUrl."""
    if is_secret(type(instance)):  # its JSON form is a row of asterisks
        return instance.get_secret_value()
    return _adapter(instance.__class__).dump_python(instance, mode="json")


def validate_with_pydantic(cls: type, value: object) -> object:
    """Raises a ValueError that quotes no input, as pydantic's own would."""
    from pydantic import ValidationError

    try:
        return _adapter(cls).validate_python(value)
    except ValidationError as error:
        first, schema = error.errors()[0], repr(_adapter(cls).core_schema)
        # A part of the place that the schema lacks is the key of a dict, and so it is data.
        place = [
            str(each) if type(each) is int or repr(each) in schema else "..."
            for each in first["loc"]
        ]
        # Only pydantic's own errors have a URL. Some of those quote a validator or the input.
        is_safe = "url" in first and not first.get("ctx", {}).keys() & {"error", "tag"}
        said = first["msg"] if is_safe else f"it is not valid ({first['type']})"
        kind = ModelMismatch if first["type"] in _OF_ANOTHER_VERSION else ValueError
        raise kind(": ".join([*place, said])) from None


@functools.lru_cache(maxsize=1024)
def _adapter(cls: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(cls)
