"""Values that are no task's arguments or result: those of steps, signals, streams and replies."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from msgspec import Raw

from aqworker.errors import TaskFailed
from aqworker.formats.codec import hints
from aqworker.formats.codec.annotations import return_hint
from aqworker.formats.codec.classes import ImportedClasses
from aqworker.formats.codec.expected import expected
from aqworker.formats.codec.packing import StoringPacker
from aqworker.formats.codec.slots import Slot
from aqworker.formats.codec.unpacking import FieldCheckingUnpacker, Unpacker

_WITHOUT_CLASSES = Unpacker(None)
_WITHOUT_CODECS = Unpacker(None, {})


class ValueCodec:
    """Checks, encodes and decodes values of one type. Errors are InvalidArgument, after `label`.

    An instance keeps its class even if the type does not mention it, provided that the reader has
    imported the class's module.
    """

    def __init__(self, hint: object, converts: bool) -> None:
        self._hint = hint
        self._converts = converts
        self._expected = expected(hint)
        self._classes = ImportedClasses([hint])
        self._unpacker = FieldCheckingUnpacker(self._classes)

    def encode(self, label: str, value: object, max_size: int, hidden: bool = False) -> Raw:
        """Refuse a value that does not fit the type, or that could not be rebuilt."""
        slot = self._slot(label)
        return slot.encode(value, self._classes, max_size, hidden, check=True, packer=StoringPacker)

    def decode(self, label: str, raw: Raw) -> Any:
        """Rebuild a value that fits the type, and whose instances' fields still fit theirs."""
        slot = self._slot(label)
        value = slot.decode(raw, self._unpacker)
        if self._expected.fits(value):
            return value
        if self._converts:
            return slot.convert(value)
        raise slot.misfit(value)

    def _slot(self, label: str) -> Slot:
        return Slot(label, "value", self._hint, self._expected)


@functools.lru_cache(maxsize=1024)
def _shared(hint: object, is_returned: bool) -> ValueCodec:
    return ValueCodec(hints.awaited(hint) if is_returned else hint, converts=not is_returned)


def _codec(hint: Any, is_returned: bool) -> ValueCodec:
    try:
        return _shared(hint, is_returned)
    except TypeError:  # Annotated can hold anything, hashable or not
        return _shared.__wrapped__(hint, is_returned)


def value_codec(hint: object) -> ValueCodec:
    """Return the codec of a type, such as a class, `list[X]`, a union or Any.

    Plain JSON, as from the command line, is converted to the type.
    """
    return _codec(hint, is_returned=False)


def return_codec(function: Callable[..., object]) -> ValueCodec:
    """Return the codec of what a callable gives once it is awaited. No reference to it is kept.

    It converts nothing: a stored result had its type, and text that is read as base64 is garbage.
    """
    return _codec(return_hint(function), is_returned=True)


def encode_value(label: str, value: object, max_size: int, hidden: bool = False) -> Raw:
    """Encode a value whose type only its reader knows. Errors begin with `label`."""
    return Slot(label).encode(value, None, max_size, hidden, packer=StoringPacker)


def encode_failure(error: TaskFailed) -> Raw:
    """Encode a failure that stands in place of a result. Its maker has bounded its texts."""
    return encode_value("the failure", error, sys.maxsize)


def read_plain(data: Raw, *, codecs: bool = True) -> Any:
    """Decode without a signature, so that instances of users' classes come as their fields.

    A value whose codec is not registered here comes as the codec encoded it. With `codecs` false
    they all do, and none of the user's code runs.
    """
    return Slot("the value").decode(data, _WITHOUT_CLASSES if codecs else _WITHOUT_CODECS)
