"""A result in aqworker's encoding, as a value that Celery's serializers take."""

from collections import deque
from datetime import date, time, timedelta
from typing import Any
from uuid import UUID

import msgspec
from kombu.utils.json import JSONEncoder
from msgspec import Raw

from aqworker.errors import TaskFailed
from aqworker.formats import masking
from aqworker.formats.codec import read_plain, registry
from aqworker.formats.codec.classes import imported_class
from aqworker.formats.codec.scalars import SCALARS
from aqworker.formats.message import encode

_TAG = b'"$"'
_JSON = (str, int, float, type(None))
_as_kombu_would = JSONEncoder().default


def value_of(result: Raw) -> Any:
    """What kombu's JSON has a form for keeps its type. Anything else becomes plain JSON."""
    if not result:
        return None
    text = bytes(result)
    if _TAG not in text:
        return msgspec.json.decode(text)
    if masking.has_private(text):
        result = Raw(encode(_without_private(msgspec.json.decode(text))))
    return _plain(read_plain(result))


def _plain(value: Any) -> Any:
    if isinstance(value, _JSON):
        return value
    if isinstance(value, dict):
        return {_key(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [_plain(item) for item in value]
    try:
        _as_kombu_would(value)  # which knows the types that the app has registered with it too
    except TypeError:
        return _json_form(value)
    return value


def _json_form(value: Any) -> Any:
    kind = type(value)
    if codec := registry.BY_CLASS.get(kind):
        return _plain(codec.encode(value))
    if kind is bytearray:
        return bytes(value)
    if kind is timedelta:
        return msgspec.to_builtins(value)  # ISO 8601, as pydantic writes it
    return SCALARS[kind].dump(value) if kind in (TaskFailed, range) else str(value)


def _key(key: object) -> object:
    """A key with no plain form stays, and Celery's serializer then says what is wrong with it."""
    return msgspec.to_builtins(key) if isinstance(key, UUID | date | time) else key


def _without_private(data: Any) -> Any:
    """A model's private attributes travel with its fields, but are no part of its JSON."""
    if type(data) is list:
        return [_without_private(item) for item in data]
    if type(data) is not dict:
        return data
    if data.get("$") == "object" and type(fields := data["v"]) is dict:
        private = getattr(imported_class(data["class"]), "__private_attributes__", ())
        data = data | {"v": {name: each for name, each in fields.items() if name not in private}}
    return {key: _without_private(item) for key, item in data.items()}
