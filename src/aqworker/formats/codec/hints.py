"""Taking one evaluated annotation apart."""

import asyncio
import inspect
import types
import typing
from collections.abc import Awaitable, Coroutine, Iterator
from typing import Any, get_args, get_origin

from aqworker.formats.codec.annotations import Unresolved, evaluated
from aqworker.formats.codec.problems import type_name

UNIONS = (typing.Union, types.UnionType)
# These are known by name, because typing_extensions has its own copy of each.
_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")
_ALIAS = "TypeAliasType"


def options(hint: Any, within: tuple[object, ...] = ()) -> Iterator[Any]:
    """Yield the alternatives that a hint allows, looking through unions, aliases and wrappers."""
    origin = origin_of(hint)
    inner: tuple[object, ...]
    if origin in UNIONS:
        inner = get_args(hint)
    elif origin is typing.Annotated or qualifier(hint):
        inner = get_args(hint)[:1]
    elif isinstance(hint, typing.NewType):
        inner = (hint.__supertype__,)
    elif isinstance(hint, typing.TypeVar):
        bound = evaluated(hint, "__bound__")
        inner = _constraints(hint) if bound is type(None) else (bound,)
    elif hint is typing.LiteralString:
        inner = (str,)
    elif type(origin).__name__ == _ALIAS:
        inner = () if origin in within else (filled(evaluated(origin, "__value__"), hint),)
    else:
        yield type(None) if hint is None else hint
        return
    for each in inner:
        yield from options(each, (*within, origin))


def _constraints(variable: typing.TypeVar) -> tuple[object, ...]:
    try:
        return variable.__constraints__ or (Any,)
    except NameError as error:  # they are evaluated only now
        return (Unresolved(repr(variable), str(error)),)


def origin_of(hint: Any) -> Any:
    """Return `list` for `list[int]`, and any hint that has no arguments as it is."""
    return get_origin(hint) or hint


def qualifier(hint: object) -> str | None:
    """Return `"NotRequired"` for `NotRequired[int]`, and the like."""
    name = getattr(get_origin(hint), "_name", None)
    return name if name in _QUALIFIERS else None


def is_typed_dict(cls: object) -> bool:
    """Unlike `typing.is_typeddict`, this also knows the TypedDict of typing_extensions."""
    return isinstance(cls, type) and hasattr(cls, "__required_keys__")


def filled(hint: Any, generic: object) -> object:
    """Replace the type variables in a hint with the arguments of `generic`, such as `Box[int]`."""
    variables = getattr(get_origin(generic), "__parameters__", ())
    given = dict(zip(variables, get_args(generic), strict=False))
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, hint)
    free = getattr(hint, "__parameters__", ()) if given and get_origin(hint) else ()
    if free and all(isinstance(each, typing.TypeVar) for each in free):
        return hint[tuple(given.get(each, each) for each in free)]
    return hint


def optional(hint: object) -> object:
    """Return a hint that also allows None."""
    return typing.Optional[hint]  # noqa: UP045 (not every hint supports the | operator)


def awaited(hint: object) -> object:
    """Return `X` for `Awaitable[X]` and the like, also in a union, and any other hint as it is."""
    given = list(options(hint))
    results = [_result_of(each) for each in given]
    return hint if results == given else typing.Union[tuple(results)]  # noqa: UP007


def _result_of(option: object) -> object:
    origin, arguments = origin_of(option), get_args(option)
    if arguments and origin in (Awaitable, Coroutine, asyncio.Future, asyncio.Task):
        return arguments[-1]
    return Any if isinstance(origin, type) and issubclass(origin, Awaitable) else option


def describe(hint: object) -> str:
    """Write a hint as a program would."""
    if get_origin(hint) in UNIONS:
        return " | ".join(map(describe, get_args(hint)))
    if get_origin(hint) is typing.Annotated or qualifier(hint):
        return describe(get_args(hint)[0])
    if hint is type(None):
        return "None"
    return type_name(hint) if isinstance(hint, type) else inspect.formatannotation(hint)
