"""What a task's annotations say: which values fit, and which classes may be rebuilt."""

import collections.abc
import contextlib
import functools
import inspect
import re
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any, get_args, get_origin

import msgspec

from aqworker.config.origins import importable_name
from aqworker.formats.codec import models
from aqworker.formats.codec.annotations import field_hints
from aqworker.formats.codec.scalars import SCALARS

Check = Callable[[Any], bool]

_UNIONS = (typing.Union, types.UnionType)
_WRAPPERS = (typing.Annotated, typing.Required, typing.NotRequired, typing.Final)
_PROMOTIONS: dict[type, tuple[type, ...]] = {float: (float, int), complex: (complex, float, int)}


def optional(hint: object) -> object:
    return typing.Optional[hint]  # noqa: UP045 (not every hint supports the | operator)


def describe(hint: object) -> str:
    return hint.__name__ if isinstance(hint, type) else inspect.formatannotation(hint)


def compile_check(hint: Any) -> Check:
    """Build a test of whether a value fits. A hint that cannot be tested accepts anything."""
    hint = _unwrap(hint)
    origin, parameters = get_origin(hint) or hint, get_args(hint)
    if hasattr(origin, "__value__"):  # a `type` alias, which may mention itself
        aliased = functools.cache(lambda: compile_check(origin.__value__))
        return lambda value: aliased()(value)
    if origin in _UNIONS:
        options = [compile_check(option) for option in parameters]
        return lambda value: any(fits(value) for fits in options)
    if origin is typing.Literal:
        return lambda value: any(type(value) is type(p) and value == p for p in parameters)
    if origin is Any or not isinstance(origin, type) or getattr(origin, "_is_protocol", False):
        return lambda value: True
    if hasattr(origin, "__required_keys__"):
        return _typed_dict_check(origin)
    if parameters and not models.family_of(origin) and issubclass(origin, collections.abc.Iterable):
        return _container_check(origin, parameters)
    # A generic pydantic model is a class per parameter, but its instances need not be built so.
    origin = getattr(origin, "__pydantic_generic_metadata__", {}).get("origin") or origin
    accepted = _PROMOTIONS.get(origin, origin)
    return lambda value: isinstance(value, accepted)


def _container_check(origin: type[Any], parameters: tuple[Any, ...]) -> Check:
    checks = [compile_check(parameter) for parameter in parameters]
    if origin is tuple and parameters[-1] is not ...:
        return lambda value: (
            isinstance(value, tuple)
            and len(value) == len(checks)
            and all(fits(item) for fits, item in zip(checks, value, strict=True))
        )
    if issubclass(origin, collections.abc.Mapping) and len(checks) == 2:
        return lambda value: (
            isinstance(value, origin)
            and all(map(checks[0], value))
            and all(map(checks[1], value.values()))
        )
    return lambda value: isinstance(value, origin) and all(map(checks[0], value))


def _typed_dict_check(cls: Any) -> Check:
    hints = field_hints(cls)
    # With postponed annotations, the class itself does not notice NotRequired.
    required = {k for k in cls.__required_keys__ if get_origin(hints[k]) is not typing.NotRequired}
    checks = functools.cache(lambda: {key: compile_check(hint) for key, hint in hints.items()})
    return lambda value: (
        isinstance(value, dict)
        and value.keys() >= required
        and all(fits(value[key]) for key, fits in checks().items() if key in value)
    )


def _unwrap(hint: Any) -> Any:
    while True:
        if get_origin(hint) in _WRAPPERS:
            hint = get_args(hint)[0]
        elif isinstance(hint, typing.NewType):
            hint = hint.__supertype__
        elif isinstance(hint, typing.TypeVar):
            hint = hint.__bound__ or Any
        else:
            return type(None) if hint is None else hint


def convert(value: object, hint: Any) -> object:
    """Build the hinted type from plain JSON, which a sender without the annotations wrote."""
    options = get_args(hint) if get_origin(hint) in _UNIONS else ()
    for option in options:  # one at a time, because msgspec refuses many unions as a whole
        with contextlib.suppress(ValueError):
            return convert(value, option)
    try:
        return msgspec.convert(value, hint, str_keys=True, dec_hook=_convert_custom)
    except msgspec.ValidationError as error:
        raise ValueError(re.sub(r"(?s)(Invalid (enum )?value) .*", r"\1", str(error))) from None
    except (TypeError, NameError, NotImplementedError):
        raise ValueError(f"{type(value).__name__} does not convert to it") from None


def _convert_custom(cls: type, value: object) -> object:
    if isinstance(value, cls):
        return value
    if models.is_pydantic(cls):
        return models.validate_with_pydantic(cls, value)
    if isinstance(value, str) and any(issubclass(scalar, cls) for scalar in SCALARS):
        return cls(value)
    raise NotImplementedError


class Classes:
    """The classes that some annotations mention, directly or through their fields.

    Decoding builds only these classes. It never imports a class that a message names.
    """

    def __init__(self, hints: Iterable[object]) -> None:
        self._seen: list[object] = []
        self._by_name: dict[str, type] = {}
        for hint in hints:
            self._collect(hint)

    def has_secret(self) -> bool:
        return any(map(models.is_secret, self._by_name.values()))

    def __contains__(self, cls: type) -> bool:
        return self._by_name.get(class_name(cls)) is cls

    def find(self, name: str) -> type | None:
        """Look a class up by `module:name`, or by its name alone if it has changed modules."""
        if cls := self._by_name.get(name):
            return cls
        bare = name.partition(":")[2]
        namesakes = [cls for cls in self._by_name.values() if cls.__qualname__ == bare]
        return namesakes[0] if len(namesakes) == 1 else None

    def _collect(self, hint: Any) -> None:
        hint = _unwrap(hint)
        if any(hint is seen for seen in self._seen):
            return
        self._seen.append(hint)
        mentioned: list[object] = [*get_args(hint), get_origin(hint)]
        if get_origin(hint) is typing.Literal:
            mentioned = [type(option) for option in get_args(hint)]
        elif hasattr(hint, "__value__"):
            mentioned.append(hint.__value__)
        elif isinstance(hint, type) and models.family_of(hint):
            self._by_name[class_name(hint)] = hint
            mentioned += [*field_hints(hint).values(), *models.pydantic_field_types(hint)]
            mentioned.append(getattr(hint, "__pydantic_generic_metadata__", {}).get("origin"))
            # A worker that has imported a class surely has the subclasses in the same module.
            subclasses: list[type] = type.__subclasses__(hint)
            mentioned += [sub for sub in subclasses if sub.__module__ == hint.__module__]
        elif hasattr(hint, "__required_keys__"):
            mentioned += field_hints(hint).values()
        for inner in mentioned:
            self._collect(inner)


def class_name(cls: type) -> str:
    return f"{importable_name(cls.__module__)}:{cls.__qualname__}"
