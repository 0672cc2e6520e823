"""What a child sends to the worker when it logs. It is pickled, to keep Python's own types."""

import logging
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

from aqworker.formats.error_copies import ErrorCopy, copy_error
from aqworker.worker.pool.log_relay.matching import Names

_PLAIN = {type(None), bool, int, float, str, bytes, date, datetime, time, timedelta, Decimal, UUID}
_TO_BASE: dict[type, Any] = {str: str.__str__, int: int.__int__, float: float.__float__}
_MAX_ITEMS = 10_000
"""A container with more in it than this, or one that holds itself, is sent as its text."""
_DEFAULT_FORMAT = logging.Formatter()


class RecordCopy(NamedTuple):
    """A log record that holds none of the app's objects, so reading it runs none of its code."""

    fields: dict[str, Any]
    error: ErrorCopy | None

    @classmethod
    def of(cls, record: logging.LogRecord) -> "RecordCopy":
        """Copy a record. Its message is formatted here, unless the worker's would be the same."""
        fields, error = vars(record) | {"exc_info": None}, None
        if type(record).getMessage is not logging.LogRecord.getMessage or not _are_plain(record):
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


class Formatted(NamedTuple):
    """What one handler has still to write."""

    text: str
    replacement: RecordCopy | None
    """The record that the handler's filter returned in place of the original."""


class Relayed(NamedTuple):
    """A record, and what the child has already done with it."""

    record: RecordCopy
    job_id: str | None
    handled: dict[str, list[Formatted | None]]
    """By handler key. None means that the handler has nothing left to do."""
    filters: Names
    """The logger's filters, which the record has passed."""
    hooks: Names
    has_own_level: bool
    """Whether code in the child has set the level that let the record through."""
    is_diverted: bool
    """Whether code in the child has put its own handlers in place of the worker's."""
    skips_own_log: bool
    """Whether the handlers that were added in the child leave the worker's own log out."""


class _ObjectCopy:
    """An object's text, and those of its public attributes that are plain values."""

    def __init__(self, original: object) -> None:
        public = getattr(original, "__dict__", {}).items()
        vars(self).update({k: v for k, v in public if type(v) in _PLAIN and k[:1] != "_"})
        try:
            self._text = str.__str__(str(original))
        except Exception:
            self._text = object.__repr__(original)

    def __repr__(self) -> str:
        return self._text


def _are_plain(record: logging.LogRecord) -> bool:
    args: Any = record.args or ()
    values = args.values() if type(args) is dict else args
    return type(args) in (tuple, dict) and _PLAIN.issuperset(map(type, values))


def _copy(value: Any, room: int) -> Any:
    """An instance of a subclass becomes one of the built-in class, as it does in JSON."""
    if type(value) in _PLAIN:
        return value
    for base in type(value).__mro__:
        if base in _TO_BASE:
            return _TO_BASE[base](value)
        if base in (list, tuple, set, dict) and (each := room // (len(value) + 1)):
            if base is dict:
                return {_copy(key, each): _copy(item, each) for key, item in value.items()}
            return base(_copy(item, each) for item in value)
    return _ObjectCopy(value)
