"""What a child sends to the worker when it logs. These are pickled, to keep Python's own types."""

import logging
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from logging.handlers import BaseRotatingHandler
from typing import Any, NamedTuple
from uuid import UUID

from aqworker.formats.error_copies import ErrorCopy, copy_error

_PLAIN = {type(None), bool, int, float, str, bytes, date, datetime, time, timedelta, Decimal, UUID}
_MAX_ITEMS = 10_000
"""A container with more in it than this, or one that holds itself, is sent as its text."""
_DEFAULT_FORMAT = logging.Formatter()


class RecordCopy(NamedTuple):
    """A log record that holds none of the app's objects, so reading it runs none of its code."""

    fields: dict[str, Any]
    error: ErrorCopy | None

    @classmethod
    def of(cls, record: logging.LogRecord) -> "RecordCopy":
        """Copy a record. If an argument is not a plain value, the message is formatted here."""
        fields, error = vars(record) | {"exc_info": None}, None
        if record.args and not _are_plain(record.args):
            fields |= {"msg": record.getMessage(), "args": ()}
        if record.exc_info and record.exc_info[1] is not None:
            error = copy_error(record.exc_info[1])
            fields["exc_text"] = record.exc_text or _DEFAULT_FORMAT.formatException(record.exc_info)
        return cls({name: _copy(value, _MAX_ITEMS) for name, value in fields.items()}, error)

    def fill(self, record: logging.LogRecord) -> logging.LogRecord:
        """Make a blank record read like the original."""
        vars(record).update(self.fields)
        if self.error is not None:
            error = self.error.rebuild()
            record.exc_info = type(error), error, error.__traceback__
        return record


class Logged(NamedTuple):
    """A record, and what the child has already done with it."""

    record: RecordCopy
    job_id: str | None
    texts: dict[str, list[str | None]]
    """By handler key, the text to write. None means that the handler has nothing left to do."""
    hooks: set[str]
    """The names of the hooks that have seen the record."""
    has_own_level: bool
    """Whether code in the child has set the level that let the record through."""
    is_printed: bool
    """Whether a handler that only the child has wrote it to the console."""
    is_diverted: bool
    """Whether code in the child has put its own handlers in place of the worker's."""


class RotatingLine(NamedTuple):
    """A line for a rotating file. If two processes rotated it, they would overwrite its parts."""

    kind: type[BaseRotatingHandler]
    state: dict[str, Any]
    """The handler's attributes, from which the worker makes one if it has none for that file."""
    text: str


class _Likeness:
    """Stands in for an object, with its text and those public attributes that are plain values."""

    def __init__(self, original: object) -> None:
        public = getattr(original, "__dict__", {}).items()
        vars(self).update({k: v for k, v in public if type(v) in _PLAIN and k[:1] != "_"})
        try:
            self._texts = str(original), repr(original)
        except Exception:
            self._texts = (object.__repr__(original),) * 2

    def __str__(self) -> str:
        return self._texts[0]

    def __repr__(self) -> str:
        return self._texts[1]


def _are_plain(args: Any) -> bool:
    values = args.values() if type(args) is dict else args
    return type(args) in (tuple, dict) and _PLAIN.issuperset(map(type, values))


def _copy(value: Any, room: int) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind in (list, tuple, set, dict) and (each := room // (len(value) + 1)):
        if kind is dict:
            return {_copy(key, each): _copy(item, each) for key, item in value.items()}
        return kind(_copy(item, each) for item in value)
    return str.__str__(value) if isinstance(value, str) else _Likeness(value)
