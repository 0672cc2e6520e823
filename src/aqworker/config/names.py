"""Rules for the names of jobs, queues and tasks."""

import difflib
import hashlib
import json
import re
from collections.abc import Iterable
from numbers import Integral
from typing import SupportsInt, TypeGuard
from uuid import UUID

MAX_NAME_BYTES = 200

_PLAIN = re.compile(r"[A-Za-z0-9_.-]{1,100}")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def name(value: object) -> str:
    """Check an id, a queue name or a task name: any Unicode text of 1 to 200 bytes."""
    if not isinstance(value, str):
        raise ValueError(f"must be a str, not {type(value).__name__}")
    if not 0 < (length := len(value.encode())) <= MAX_NAME_BYTES:
        raise ValueError(f"must be 1 to {MAX_NAME_BYTES} bytes long, not {length}")
    return str.__str__(value)  # a StrEnum member becomes its plain value


def is_integer(value: object) -> TypeGuard[SupportsInt]:
    """An IntEnum member or one of numpy's integers is one too, and a bool is not."""
    return type(value) is not bool and isinstance(value, Integral) and hasattr(value, "__index__")


def as_text(value: object) -> object:
    """An integer or a UUID stands for its text."""
    if is_integer(value):
        return str(int(value))
    return str(value) if isinstance(value, UUID) else value


def key(value: object) -> str:
    """Turn a key, which is any text, into a name. One that is empty or long becomes its slug."""
    if not isinstance(text := as_text(value), str):
        raise ValueError(f"must be text, an integer or a UUID, not {type(value).__name__}")
    return str.__str__(text) if 0 < len(text.encode()) <= MAX_NAME_BYTES else slug(text)


def one_or_more(value: object) -> tuple[str, ...]:
    """Check a list of names. A lone name counts as a list of one."""
    listed = [value] if isinstance(value, str) else value
    if not isinstance(listed, Iterable):
        raise ValueError(f"must be a list of names, not {value!r}")
    return tuple(dict.fromkeys(map(name, listed)))


def slug(text: str) -> str:
    """Encode a name so that it is safe in a Redis key and legal in an AMQP queue's name."""
    if _PLAIN.fullmatch(text):
        return text
    readable = "_".join(_PLAIN.findall(text))[:40]
    return f"{readable}#{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def digest(*parts: object) -> str:
    """Return an id that is the same wherever it is made from the same parts."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def printable(text: str, keep: str = "") -> str:
    """Escape control characters as JSON does, except for those in `keep`."""
    return _CONTROL.sub(lambda m: m[0] if m[0] in keep else json.dumps(m[0])[1:-1], text)


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" if one of `known` is close, and otherwise nothing."""
    close = difflib.get_close_matches(wrong, list(known), n=1, cutoff=0.55)
    return f" Did you mean {close[0]!r}?" if close else ""
