"""The codecs that a program has registered for its own types."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from aqworker.errors import ImproperlyConfigured
from aqworker.formats.codec.classes import class_name
from aqworker.formats.codec.containers import MAPPINGS, SEQUENCES
from aqworker.formats.codec.problems import type_name
from aqworker.formats.codec.scalars import SCALARS

T = TypeVar("T")

BUILT_IN = {str, bool, list, type(None), *SCALARS, *SEQUENCES, *MAPPINGS}
"""The types that need neither an annotation nor a codec."""


class Codec(NamedTuple):
    """How the instances of one class are sent."""

    cls: type
    name: str
    encode: Callable[[Any], object]
    decode: Callable[[Any], object]


@dataclass(frozen=True)
class Coded:
    """A value that another program has encoded. It is sent as it is, for this codec to read."""

    codec: str
    text: str


BY_CLASS: dict[type, Codec] = {}
BY_NAME: dict[str, Codec] = {}


def register_codec(
    cls: type[T],
    *,
    encode: Callable[[T], object],
    decode: Callable[[Any], T],
    name: str | None = None,
) -> None:
    """Let tasks take and return instances of a class that aqworker cannot send by itself.

    The codec serves every app in the process. Call this at the top level of a module that both
    senders and workers import, so that the pool's processes have it too. It applies to exactly
    this class: a subclass needs its own codec.

    ```python
    register_codec(Money, encode=lambda m: (m.cents, m.currency), decode=lambda v: Money(*v))
    ```

    Args:
        cls: The class. Its instances then need no annotation, and can be inside other values.
        encode: Turns an instance into a value that needs no annotation, such as a dict or bytes.
        decode: Turns that value into an instance equal to the original. The sender calls it once
            too, so that `enqueue` raises if it fails.
        name: What messages call the class. By default `module:Class`. If you move or rename the
            class, pass its old name, so that waiting messages can still be read.

    Raises:
        ImproperlyConfigured: The class is one that aqworker sends by itself, is abstract, or
            already has another codec.
    """
    if problem := _problem(cls, encode, decode, name):
        raise ImproperlyConfigured(f"register_codec: {problem}")
    codec = Codec(cls, name or class_name(cls), encode, decode)
    for taken in filter(None, [BY_CLASS.get(cls), BY_NAME.get(codec.name)]):
        if not _is_repeat(codec, taken):
            raise ImproperlyConfigured(
                f"register_codec: {type_name(taken.cls)} already has another codec, "
                f"named {taken.name!r}. Register each class and each name once"
            )
    BY_CLASS[cls] = BY_NAME[codec.name] = codec


def _problem(cls: object, encode: object, decode: object, name: object) -> str | None:
    if not isinstance(cls, type):
        return f"the first argument must be a class, such as numpy.ndarray, not {cls!r:.100}"
    if cls in BUILT_IN or cls is Path:
        return f"aqworker sends {type_name(cls)} by itself. Register a class of your own"
    if cls is object or inspect.isabstract(cls) or getattr(cls, "_is_protocol", False):
        return f"{type_name(cls)} is abstract, and a codec serves one exact class. Register each"
    if not (callable(encode) and callable(decode)):
        return "encode and decode must be functions"
    if name is not None and not (isinstance(name, str) and name):
        return f"name must be a str that is not empty, not {name!r:.100}"
    return None


def _is_repeat(new: Codec, old: Codec) -> bool:
    """The same line can run twice, in an app factory or a module that is imported again."""
    return (
        (class_name(new.cls), new.name) == (class_name(old.cls), old.name)
        and _identity(new.encode) == _identity(old.encode)
        and _identity(new.decode) == _identity(old.decode)
    )


def _identity(function: object) -> object:
    if inspect.isfunction(function):
        return function.__code__, function.__closure__, function.__defaults__
    return function
