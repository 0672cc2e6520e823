"""One argument, result or stored value: writing and reading it, and what errors call it."""

from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from aqworker.errors import InvalidArgument, PayloadTooLarge, UnknownArgument
from aqworker.formats.codec import plain_json
from aqworker.formats.codec.classes import Classes
from aqworker.formats.codec.expected import ANY, Expected
from aqworker.formats.codec.packing import Packer
from aqworker.formats.codec.problems import Oversized, Unfit, VersionMismatch
from aqworker.formats.codec.unpacking import Unpacker
from aqworker.formats.message import encode

_decode = msgspec.json.Decoder().decode


class Slot(NamedTuple):
    """A place for a value: what errors call it, and what its annotation says."""

    label: str
    name: str = "value"
    hint: object = Any
    expected: Expected = ANY

    def encode(
        self,
        value: object,
        classes: Classes | None,
        max_size: int,
        hidden: bool,
        check: bool = False,
        packer: type[Packer] = Packer,
    ) -> Raw:
        """With `check`, a value that does not fit the annotation is refused too."""
        try:
            encoded = encode(packer(classes, max_size).pack(value, self.expected, check))
        except (Unfit, Oversized) as problem:
            raise self.unsendable(problem, max_size, hidden) from None
        if len(encoded) > max_size:
            raise too_large(self.label, len(encoded), max_size)
        return Raw(encoded)

    def decode(self, data: Raw, unpacker: Unpacker) -> Any:
        try:
            decoded = _decode(data)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"{self.label} is malformed: {error}") from None
        return self.unpack(decoded, unpacker)

    def unpack(self, data: object, unpacker: Unpacker) -> Any:
        try:
            return unpacker.unpack(data, self.expected)
        except Unfit as problem:
            raise self._unreadable(problem) from None
        except RecursionError:
            raise InvalidArgument(f"{self.label} is nested too deeply") from None

    def convert(self, value: object) -> object:
        """Build the annotated type from a value that does not fit it, and may be plain JSON."""
        try:
            return plain_json.convert(value, self.hint, self.name)
        except Unfit as problem:
            misfit = self.expected.misfit(value)
            raise self._unreadable(
                misfit if isinstance(misfit, VersionMismatch) else problem
            ) from None

    def misfit(self, value: object) -> InvalidArgument:
        """Make the error for a value that has been read, and does not fit."""
        return self._unreadable(self.expected.misfit(value))

    def unsendable(
        self, problem: Unfit | Oversized, max_size: int, hidden: bool
    ) -> InvalidArgument:
        if isinstance(problem, Oversized):
            return too_large(self.label, problem.at_least, max_size, exact=False)
        return InvalidArgument(problem.sentence(self.label, self.name, show_keys=not hidden))

    def _unreadable(self, problem: Unfit) -> InvalidArgument:
        """A reader's errors are stored, so they never show the keys of a dict."""
        error = UnknownArgument if isinstance(problem, VersionMismatch) else InvalidArgument
        return error(problem.sentence(self.label, self.name, show_keys=False))


def too_large(label: str, size: int, max_size: int, *, exact: bool = True) -> PayloadTooLarge:
    """Make the error for something that takes `size` bytes, or at least that many."""
    return PayloadTooLarge(
        f"{label} is too large: {'' if exact else 'at least '}{size:,} bytes when encoded, "
        f"and the limit is {max_size:,} bytes (the max_message_size setting). "
        "Put the data in a file or a database, and pass its key"
    )
