"""Where a listing has got to in each of its sources, as the text in `JobPage.next`."""

import base64
import contextlib
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from aqworker.drivers.history import END_OF_TIME, Position
from aqworker.errors import InvalidArgument

PREFIX = "page1."

_Key = tuple[Annotated[int, Meta(ge=0, le=END_OF_TIME.at)], Annotated[str, Meta(max_length=200)]]


class Bookmark(Struct, array_like=True, omit_defaults=True):
    """The place in one source."""

    below: _Key
    """The jobs that are still to come have lesser positions than this."""
    start: str | None = None
    """For a scan of the broker, where the window that is being listed starts."""
    end: str | None = None
    window: int = 0
    """How many windows came before it."""


class Cursor(Struct, array_like=True):
    ceiling: _Key = END_OF_TIME
    """The `before` that the first page was asked for."""
    marks: dict[str, Bookmark | None] = {}
    """By the source's name. None is for one that has ended."""
    reached: _Key | None = None
    """How far down the pages so far have covered the list."""

    def mark(self, source: str) -> Bookmark | None:
        return self.marks.get(source, Bookmark(Position(*self.ceiling)))

    def __str__(self) -> str:
        return PREFIX + base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode().rstrip("=")


def reached(text: str) -> Position:
    """Return the position at which the page that `text` leads to begins."""
    cursor = parse(text)
    return Position(*cursor.reached or cursor.ceiling)


def parse(text: str) -> Cursor:
    with contextlib.suppress(ValueError):
        packed = base64.urlsafe_b64decode(text.removeprefix(PREFIX) + "==")
        return msgspec.msgpack.decode(packed, type=Cursor)
    raise InvalidArgument(f"before must be the whole `next` of an earlier page, not {text[:80]!r}")
