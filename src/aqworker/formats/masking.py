"""A call's arguments as operators may see them, and errors that may quote the rest."""

from base64 import b64decode
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from aqworker.formats.codec import STATE, Credentials
from aqworker.formats.message import NO_ARGS, NO_KWARGS, Message, encode

HIDDEN = "<hidden>"

MAX_INLINE = 1024
"""A job's record has arguments of up to this many bytes whole, and larger ones abridged."""

_TAG = ord("$")  # plain text may hold it too, but a search for one byte is far quicker
_SECRET = b'"secret"'
_STATE = f'"{STATE}"'.encode()
_OBJECT = b'"object"'
PRIVATE = b'"_'
"""How the name of a model's private attribute begins. Such an attribute travels with the fields."""
_MAX_ABRIDGED = 20
_LEAST_SHARE = 40
_SHORTEST = 4
"""Shorter secrets are not scrubbed, since they would match all over a traceback."""
_MAX_SECRETS = 1000
_QUOTED_END = 10
"""An error that holds this many characters from either end of a secret has quoted a part."""

_UNREADABLE = (ValueError, RecursionError)
_decode_args = msgspec.json.Decoder(list[Any]).decode
_decode_kwargs = msgspec.json.Decoder(dict[str, Any]).decode
_split_args = msgspec.json.Decoder(list[Raw]).decode
_split_kwargs = msgspec.json.Decoder(dict[str, Raw]).decode


class Shown(NamedTuple):
    """Arguments as JSON, with `<hidden>` in place of all that is kept from operators."""

    args: Raw
    kwargs: Raw

    @property
    def size(self) -> int:
        return len(self.args) + len(self.kwargs)


class Secrets:
    """What has been masked in a call's arguments. Raises ValueError if those cannot be read."""

    def __init__(self, args: Raw, kwargs: Raw, hidden: bool) -> None:
        self._values: list[Any] = []
        self._attributes: list[tuple[str, Any]] = []
        self._spellings: list[str] | None = None
        try:
            positional = [self._mask(each, hidden) for each in _decode_args(args)]
            named = {key: self._mask(each, hidden) for key, each in _decode_kwargs(kwargs).items()}
            self.shown = Shown(Raw(encode(positional)), Raw(encode(named)))
        except RecursionError:
            raise ValueError("the arguments are nested too deeply") from None

    def scrub(self, text: str) -> str | None:
        """Return text with `<hidden>` for each secret, or None if a part of one may be left."""
        try:
            if self._spellings is None:
                # Most attributes derive from fields, and errors about those must stay readable.
                credentials = filter(Credentials().found_in, self._attributes)
                values = [*self._values, *(value for _, value in credentials)]
                found = islice(_spellings(values), _MAX_SECRETS + 1)
                self._spellings = sorted(found, key=len, reverse=True)
        except _UNREADABLE:
            return None
        if len(self._spellings) > _MAX_SECRETS:
            return None
        for secret in self._spellings:
            text = text.replace(secret, HIDDEN)
        ends = (end for s in self._spellings for end in (s[:_QUOTED_END], s[-_QUOTED_END:]))
        return None if any(end in text for end in ends if end not in HIDDEN) else text

    def _mask(self, data: Any, hidden: bool = False) -> Any:
        if hidden or (type(data) is dict and data.get("$") == "object" and data.get("secret")):
            self._values.append(data)
            return HIDDEN
        if type(data) is list:
            return [self._mask(item) for item in data]
        if type(data) is dict:
            rest = self._without_attributes(data) if "$" in data else data
            return {key: self._mask(item) for key, item in rest.items()}
        return data

    def _without_attributes(self, tagged: dict[str, Any]) -> dict[str, Any]:
        """An instance's attributes other than its fields can hold a key or a password."""
        if type(state := tagged.get(STATE)) is dict:
            self._attributes += state.items()
            tagged = tagged | {STATE: HIDDEN}
        is_model = tagged["$"] == "object" and "base" not in tagged  # not a subclass of dict
        if is_model and type(fields := tagged.get("v")) is dict:
            private = {name: value for name, value in fields.items() if name.startswith("_")}
            self._attributes += private.items()
            tagged = tagged | {"v": fields | dict.fromkeys(private, HIDDEN)}
        return tagged


def has_secrets(message: Message) -> bool:
    """Whether anything in a message's arguments may have to be masked."""
    if message.hidden:
        return True
    text = bytes(message.args)
    if message.kwargs is not NO_KWARGS:
        text += message.kwargs
    return _TAG in text and (_SECRET in text or _STATE in text or has_private(text))


def has_private(encoded: bytes) -> bool:
    """Whether JSON may hold a model's private attribute."""
    return _OBJECT in encoded and PRIVATE in encoded


def scrubbed(message: Message, text: str) -> str:
    """Return an error's text without anything that it quotes of a message's secrets."""
    if not has_secrets(message):
        return text
    try:
        safe = Secrets(message.args, message.kwargs, message.hidden).scrub(text)
    except ValueError:
        return HIDDEN
    return HIDDEN if safe is None else safe


def shown(message: Message) -> Shown:
    """Return a message's whole arguments, masked."""
    if not has_secrets(message):
        return Shown(message.args, message.kwargs)
    if message.hidden:
        return all_hidden(message.args, message.kwargs)
    try:
        return Secrets(message.args, message.kwargs, hidden=False).shown
    except ValueError:
        return Shown(Raw(encode([HIDDEN])), NO_KWARGS)


def masked(value: Raw) -> Raw:
    """Like `shown`, for one small value."""
    (only,) = _split_args(Secrets(Raw(b"[%b]" % value), NO_KWARGS, hidden=False).shown.args)
    return only


def all_hidden(args: Raw, kwargs: Raw) -> Shown:
    """Keep only the number of the first positional arguments, and the first keywords."""
    try:
        count, names = len(_split_args(args)), islice(_split_kwargs(kwargs), _MAX_ABRIDGED)
    except _UNREADABLE:
        return Shown(Raw(encode([HIDDEN])), NO_KWARGS)
    named = {name[:_LEAST_SHARE]: HIDDEN for name in names}
    return Shown(Raw(encode([HIDDEN] * min(count, _MAX_ABRIDGED))), Raw(encode(named)))


def abridge(whole: Shown) -> Shown:
    """Cut arguments down to about `MAX_INLINE` bytes. A long one becomes its start, as text."""
    try:
        args, kwargs = _split_args(whole.args), _split_kwargs(whole.kwargs)
    except _UNREADABLE:
        return Shown(NO_ARGS, NO_KWARGS)
    count = min(len(args), _MAX_ABRIDGED) + min(len(kwargs), _MAX_ABRIDGED)
    share = max(_LEAST_SHARE, MAX_INLINE // 2 // max(1, count))

    def cut(value: Raw) -> Raw | str:
        if len(value) <= share:
            return value
        return bytes(memoryview(value)[:share]).decode(errors="ignore").removeprefix('"') + "..."

    more = ["..."] if len(args) > _MAX_ABRIDGED else []
    named = {name[:share]: cut(value) for name, value in islice(kwargs.items(), _MAX_ABRIDGED)}
    return Shown(Raw(encode([*map(cut, args[:_MAX_ABRIDGED]), *more])), Raw(encode(named)))


def _spellings(data: Any) -> Iterator[str]:
    """Yield the ways in which an error might spell each plain value."""
    if type(data) is dict and "$" not in data:
        yield from _spellings([*data, *data.values()])
    elif type(data) is dict:
        value = data.get("v")
        if data["$"] in ("bytes", "bytearray") and type(value) is str:
            raw = b64decode(value)
            value = [value, repr(raw)[2:-1], raw.decode(errors="replace"), raw.hex()]
        for part in value, data.get(STATE):
            # The names of an instance's fields and attributes are in the program, and no secret.
            if type(part) is dict and "$" not in part and not data.get("codec"):
                part = [*part.values()]
            yield from _spellings(part)
    elif type(data) is list:
        for item in data:
            yield from _spellings(item)
    elif type(data) in (str, int, float) and len(text := str(data)) >= _SHORTEST:
        yield from {text, repr(text)[1:-1]}
