"""Taking hidden arguments and secrets out of a message, and out of the error that quotes them."""

from base64 import b64decode
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from aqworker.formats import message
from aqworker.formats.codec import STATE
from aqworker.formats.previews import HIDDEN
from aqworker.formats.records import Failure

_SHORTEST = 4
"""Shorter secrets are not scrubbed, since they would match all over a traceback."""
_MAX_SECRETS = 1000
_QUOTED_END = 10
"""An error that holds this many characters from either end of a secret has quoted a part."""


def redact(body: bytes | None, failure: Failure, hidden: bool) -> tuple[bytes | None, Failure]:
    """Return a message and its failure with `<hidden>` in place of every secret.

    A message that cannot be read is hidden whole, since nothing says what is in it.
    """
    if body is None:
        return None, Failure(failure.type, HIDDEN) if hidden else failure
    secrets: list[Any] = []
    try:
        envelope = message.decode(body)
        hidden |= envelope.hidden
        args = msgspec.json.decode(envelope.args, type=list[Any])
        kwargs = msgspec.json.decode(envelope.kwargs, type=dict[str, Any])
        shown_args = [_mask(each, secrets, hidden) for each in args]
        shown_kwargs = {name: _mask(each, secrets, hidden) for name, each in kwargs.items()}
        masked = Raw(message.encode(shown_args)), Raw(message.encode(shown_kwargs))
        # The later steps of a workflow have arguments of their own.
        envelope = replace(envelope, args=masked[0], kwargs=masked[1], next=None, flows=None)
        texts = list(islice(_texts(secrets), _MAX_SECRETS + 1))
    except (ValueError, RecursionError):
        return HIDDEN.encode(), failure
    return message.encode(envelope), _scrub(failure, texts)


def _mask(data: Any, secrets: list[Any], hidden: bool = False) -> Any:
    if hidden or (type(data) is dict and data.get("$") == "object" and data.get("secret")):
        secrets.append(data)
        return HIDDEN
    if type(data) is list:
        return [_mask(item, secrets) for item in data]
    if type(data) is dict:
        # An instance's attributes other than its fields can hold a key or a password.
        return {k: HIDDEN if k == STATE else _mask(item, secrets) for k, item in data.items()}
    return data


def _texts(data: Any) -> Iterator[str]:
    """Yield the ways in which an error might spell each plain value."""
    if type(data) is dict and "$" not in data:
        yield from _texts([*data, *data.values()])
    elif type(data) is dict:
        value = data.get("v")
        if data["$"] in ("bytes", "bytearray") and type(value) is str:
            raw = b64decode(value)
            value = [value, repr(raw)[2:-1], raw.decode(errors="replace"), raw.hex()]
        for part in value, data.get(STATE):
            # The names of an instance's fields and attributes are in the program, and no secret.
            if type(part) is dict and "$" not in part and not data.get("codec"):
                part = [*part.values()]
            yield from _texts(part)
    elif type(data) is list:
        for item in data:
            yield from _texts(item)
    elif type(data) in (str, int, float) and len(text := str(data)) >= _SHORTEST:
        yield from {text, repr(text)[1:-1]}


def _scrub(failure: Failure, texts: list[str]) -> Failure:
    if len(texts) > _MAX_SECRETS:
        return Failure(failure.type, HIDDEN)
    said, trace = failure.message, failure.traceback
    for text in sorted(texts, key=len, reverse=True):
        said, trace = said.replace(text, HIDDEN), trace.replace(text, HIDDEN)
    ends = (end for text in texts for end in (text[:_QUOTED_END], text[-_QUOTED_END:]))
    if any(end in said or end in trace for end in ends if end not in HIDDEN):
        return Failure(failure.type, HIDDEN)
    return Failure(failure.type, said, trace)
