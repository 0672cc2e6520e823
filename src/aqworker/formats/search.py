"""What a search means, for jobs, dead letters and delayed tasks alike."""

import re
import unicodedata
from base64 import b64decode

import msgspec
from msgspec import Raw

from aqworker.errors import InvalidArgument
from aqworker.formats import masking
from aqworker.formats.masking import HIDDEN
from aqworker.formats.message import Message
from aqworker.formats.records import Failure, Record, safe_errors
from aqworker.formats.redaction import redacted

MAX_LENGTH = 500

_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
_ENCODED = re.compile(r'\{"\$": ?"(bytes|bytearray|int)", ?"v": ?"([^"]*)"\}')


class Search:
    """Words that must all occur, each as a substring in any letter case. It is false if empty.

    Raises InvalidArgument if the text is longer than 500 characters.
    """

    __slots__ = ("words",)

    def __init__(self, text: str | None) -> None:
        if text is not None and not isinstance(text, str):
            raise InvalidArgument(f"search must be text, not {type(text).__name__}")
        if len(text := (text or "").strip()) > MAX_LENGTH:
            raise InvalidArgument(
                f"a search can have at most {MAX_LENGTH} characters, and this has {len(text)}"
            )
        text = text.encode(errors="backslashreplace").decode()  # as a stored error is
        self.words = tuple(dict.fromkeys(fold(text).split()))

    def __bool__(self) -> bool:
        return bool(self.words)

    def matches(self, folded: str) -> bool:
        """Whether each word is in a text from `fold`, `text_of_message` or `text_of_record`."""
        return all(word in folded for word in self.words)


def text_of_message(message: Message, failure: Failure | None = None, hidden: bool = False) -> str:
    """Return all that a search looks at: the id, task, arguments and errors, less any secret.

    The text is folded to one letter case, as the words of a search are.
    `hidden` is for a task that hides its arguments, which its message may not say.
    """
    if hidden and not message.hidden:
        message = msgspec.structs.replace(message, hidden=True)
    failure, earlier = safe_errors(message, failure and Failure(failure.type, failure.message))
    arguments = "" if message.hidden else _text_of_arguments(*masking.shown(message))
    errors = [f"{each.type}: {each.message}" for each in (failure, *earlier) if each]
    return _joined(message.id, message.task, arguments, *errors)


def text_of_record(record: Record, hidden: bool = False) -> str:
    """Like `text_of_message`, for a record that has its whole arguments."""
    shown = redacted(record, hidden)
    arguments = "" if shown.hides_arguments else _text_of_arguments(shown.args, shown.kwargs)
    errors = [f"{each.type}: {each.message}" for each in (shown.failure, *shown.earlier) if each]
    return _joined(shown.id, shown.task, arguments, *errors)


def _joined(*parts: str) -> str:
    return fold("\n".join(parts).replace(HIDDEN, "\n"))


def _text_of_arguments(args: Raw, kwargs: Raw) -> str:
    """People search for a value as they know it, and not as JSON spells it."""
    text = b"%b\n%b" % (args, kwargs)
    plain = text.decode(errors="replace")
    plain = _ESCAPES.sub(_unescaped, plain) if "\\" in plain else plain
    return _ENCODED.sub(_decoded, plain) if "$" in plain else plain


def _decoded(tagged: re.Match[str]) -> str:
    """Bytes travel in base64, and an integer beyond 64 bits in hexadecimal."""
    kind, text = tagged.groups()
    try:
        return str(int(text, 16)) if kind == "int" else b64decode(text).decode(errors="replace")
    except ValueError:
        return tagged[0]


def _unescaped(escapes: re.Match[str]) -> str:
    try:
        return msgspec.json.decode(f'"{escapes[0]}"', type=str)
    except ValueError:  # half of a surrogate pair
        return escapes[0]


def fold(text: str) -> str:
    """Return the form in which text is compared, whatever its letter case."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text.casefold())
