"""Short forms of a task's arguments, result and waits, for operators. No secret is in them."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from aqworker.errors import InvalidArgument
from aqworker.formats import masking
from aqworker.formats.codec import STATE, read_plain
from aqworker.formats.masking import HIDDEN as HIDDEN
from aqworker.formats.message import NO_KWARGS, Message, decode_or_none, encode
from aqworker.formats.records import Awaited, clip
from aqworker.runtime.timing import as_iso

_TAG = ord("$")  # plain text may hold it too, but a search for one byte is far quicker
_MAX_VALUE = 500
_MAX_ARGUMENTS = 20
_MAX_AWAITED = 5
_MAX_TEXT = 1000
_MAX_UNABRIDGED = 4096

_decode = msgspec.json.Decoder().decode


def arguments(message: Message) -> tuple[list[Any], dict[str, Any]]:
    """Return short forms of a message's positional and keyword arguments."""
    args, kwargs = _split(message)
    show = (lambda _: HIDDEN) if message.hidden else value
    more = ["..."] if len(args) > _MAX_ARGUMENTS else []
    shown = [*map(show, args[:_MAX_ARGUMENTS]), *more]
    return shown, {name: show(raw) for name, raw in kwargs.items()}


def awaited(waiting_for: Sequence[Awaited]) -> str:
    """Say what a job waits for, as in `the signal 'paid' until 2030-01-31T09:00:00+00:00`."""
    texts = [
        f"the {each.kind} {each.name!r}"
        + (f" until {when}" if each.until and (when := as_iso(each.until // 1)) else "")
        for each in waiting_for[:_MAX_AWAITED]
    ]
    return ", ".join(texts) + (" and more" if len(waiting_for) > _MAX_AWAITED else "")


def waits(waiting_for: Sequence[Awaited], hidden: bool) -> tuple[Awaited, ...]:
    """A wait's name is often made from the job's arguments, so it is hidden with them."""
    return tuple(replace(each, name=HIDDEN) if hidden else each for each in waiting_for)


def arguments_as_text(message: Message) -> tuple[str, str]:
    """Like `arguments`, written as Python would write a tuple and a dict."""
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


def abridged(body: bytes) -> bytes:
    """Cut a large message down to what a listing shows of it, and a purge needs to end it."""
    if len(body) <= _MAX_UNABRIDGED:
        return body
    if (message := decode_or_none(body)) is None:
        return body[:_MAX_UNABRIDGED]
    args, kwargs = _split(message)
    short_args = Raw(encode([*map(_cut, args)]))
    short_kwargs = Raw(encode({name: _cut(raw) for name, raw in kwargs.items()}))
    bare = replace(message, stamps=None, next=None, headers=None, earlier=())
    return encode(replace(bare, args=short_args, kwargs=short_kwargs))


def _split(message: Message) -> tuple[list[Raw], dict[str, Raw]]:
    """Return the first arguments. One positional too many shows that the list goes on."""
    try:
        args = msgspec.json.decode(message.args, type=list[Raw])
        kwargs = msgspec.json.decode(message.kwargs, type=dict[str, Raw])
    except (ValueError, RecursionError):
        return [], {}
    named = {name[:200]: raw for name, raw in islice(kwargs.items(), _MAX_ARGUMENTS)}
    return args[: _MAX_ARGUMENTS + 1], named


def _cut(encoded: Raw) -> object:
    return encoded if len(encoded) <= _MAX_VALUE else value(encoded)


def value(encoded: Raw) -> Any:
    """Return a small value as plain data, and the start of a large one as text."""
    text = bytes(memoryview(encoded)[: _MAX_VALUE + 1])
    if b'{"$":"object","secret":true' in text:
        return HIDDEN
    has_private = masking.has_private(text)
    if len(text) <= _MAX_VALUE and text.count(b"[") + text.count(b"{") < 40:
        try:
            return read_plain(masking.masked(encoded) if has_private else encoded, codecs=False)
        except InvalidArgument:
            pass
    if has_private:
        text = text.partition(masking.PRIVATE)[0]
    # An instance's attributes other than its fields can hold a key or a password.
    shown = text[:_MAX_VALUE].decode(errors="ignore").partition(f',"{STATE}":')[0]
    return shown.removeprefix('"') + "..."
