"""An exception's `args`, kept so that a sender in another task queue can make it again."""

import contextlib

import msgspec
from msgspec import Raw

from aqworker.formats import masking
from aqworker.formats.codec import Credentials, encode_value, read_plain
from aqworker.formats.masking import HIDDEN
from aqworker.formats.message import Message, encode
from aqworker.formats.records import clip, text_of

MAX_BYTES = 16 * 2**10
_MAX_COUNT = 20
_LEAST_TEXT = 100


def encode_args(error: BaseException) -> str:
    """Return a JSON list of about `MAX_BYTES` at most, or nothing. This never raises."""
    with contextlib.suppress(Exception):  # the class may override anything
        args, said = error.args[:_MAX_COUNT], text_of(error)
        return encode([_kept(each, MAX_BYTES // len(args), said) for each in args]).decode()
    return ""


def without_secrets(args: str, message: Message) -> list[Raw]:
    """Split what `encode_args` gave, less anything that quotes the message's hidden arguments."""
    each = msgspec.json.decode(args, type=list[Raw])
    return [_scrubbed(arg, message) for arg in each] if masking.has_secrets(message) else each


def _kept(value: object, room: int, said: str) -> Raw:
    """A value that is too large, or of a type that cannot be sent, keeps its place as text."""
    text = value if isinstance(value, str) else repr(value)
    # An exception may keep a request's headers, and with good reason leave them out of its text.
    if text not in said and Credentials().found_in([value, text, getattr(value, "__dict__", {})]):
        return Raw(encode(HIDDEN))
    try:
        return masking.masked(encode_value("", value, room)).copy()
    except Exception:
        return Raw(encode(clip(text, max(_LEAST_TEXT, room // 4))))


def _scrubbed(arg: Raw, message: Message) -> Raw:
    value = read_plain(arg, codecs=False)
    if isinstance(value, str):
        return Raw(encode(masking.scrubbed(message, value)))
    spellings = f"{value!r} {bytes(arg).decode()}"
    return arg if masking.scrubbed(message, spellings) == spellings else Raw(encode(HIDDEN))
