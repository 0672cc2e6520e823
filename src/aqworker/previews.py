"""Short forms of a task's arguments and result, for operators. No secret is in them."""

from typing import Any

import msgspec
from msgspec import Raw

from aqworker.codec import read_plain
from aqworker.errors import InvalidArgument
from aqworker.message import NO_KWARGS, Message
from aqworker.records import clip

HIDDEN = "<hidden>"

_TAG = ord("$")  # which plain text may hold too, but one byte is far quicker to look for
_MAX_VALUE = 500
_MAX_ARGUMENTS = 20
_MAX_TEXT = 1000

_decode = msgspec.json.Decoder().decode


def arguments(message: Message) -> tuple[list[Any], dict[str, Any]]:
    try:
        args = msgspec.json.decode(message.args, type=list[Raw])
        kwargs = msgspec.json.decode(message.kwargs, type=dict[str, Raw])
    except (ValueError, RecursionError):
        return [], {}
    show = (lambda _: HIDDEN) if message.hidden else value
    more = ["..."] if len(args) > _MAX_ARGUMENTS else []
    return (
        [*map(show, args[:_MAX_ARGUMENTS]), *more],
        {name[:200]: show(raw) for name, raw in list(kwargs.items())[:_MAX_ARGUMENTS]},
    )


def arguments_as_text(message: Message) -> tuple[str, str]:
    if not message.hidden and len(message.args) + len(message.kwargs) <= _MAX_VALUE:
        args = bytes(message.args)
        kwargs = None if message.kwargs is NO_KWARGS else bytes(message.kwargs)
        if args[:1] == b"[" and _TAG not in args and not (kwargs and _TAG in kwargs):  # plain JSON
            try:
                return repr(tuple(_decode(args))), repr(_decode(kwargs)) if kwargs else "{}"
            except (ValueError, RecursionError):
                pass
    positional, named = arguments(message)
    return clip(repr(tuple(positional)), _MAX_TEXT), clip(repr(named), _MAX_TEXT)


def value(encoded: Raw) -> Any:
    text = bytes(memoryview(encoded)[: _MAX_VALUE + 1])
    if b'{"$":"object","secret":true' in text:
        return HIDDEN
    if len(text) <= _MAX_VALUE and text.count(b"[") + text.count(b"{") < 40:
        try:
            return read_plain(encoded)
        except InvalidArgument:
            pass
    return text[:_MAX_VALUE].decode(errors="ignore").removeprefix('"') + "..."
