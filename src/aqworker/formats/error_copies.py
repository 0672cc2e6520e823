"""An exception as plain data, from which any process can make one that reads the same.

The copy has the type, text, notes, causes and frames, but no frame has local variables.
"""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple

from aqworker.formats.records import text_of

_MAX_DEPTH = 50
"""A longer chain of causes is cut off."""


class _Frame(NamedTuple):
    module: str
    file: str
    function: str
    line: int

    def rebuild(self) -> FrameType:
        """Python makes frames only for code, and a generator's frame exists before it runs."""
        code = _blank.__code__.replace(
            co_filename=self.file, co_name=self.function, co_firstlineno=self.line
        )
        frame: FrameType = FunctionType(code, {"__name__": self.module})().gi_frame
        return frame


def _blank() -> Iterator[None]:
    yield


class ErrorCopy(NamedTuple):
    """What formatters and error reporters read of an exception."""

    module: str
    name: str
    text: str
    args: tuple[object, ...]
    notes: list[str]
    frames: list[_Frame]
    cause: "ErrorCopy | None"
    context: "ErrorCopy | None"
    members: "list[ErrorCopy]"

    def rebuild(self) -> BaseException:
        """Make the exception. That imports nothing, and calls no constructor of the app's."""
        error = self._instance()
        trace = None
        for frame in reversed(self.frames):
            trace = TracebackType(trace, frame.rebuild(), -1, frame.line)
        attributes: dict[str, object] = {"__traceback__": trace}
        if self.context:
            attributes["__context__"] = self.context.rebuild()
        if self.cause:
            attributes["__cause__"] = self.cause.rebuild()
        if self.notes:
            attributes["__notes__"] = self.notes
        for name, value in attributes.items():
            BaseException.__setattr__(error, name, value)  # a frozen dataclass would refuse
        return error

    def texts(self) -> Iterator[str]:
        """Yield the text and the notes of the exception, and of each that is linked to it."""
        yield from (self.text, *self.notes)
        for other in filter(None, (self.cause, self.context, *self.members)):
            yield from other.texts()

    def _instance(self) -> BaseException:
        """Use the real class if its text comes out right, and otherwise one of the same name."""
        members = [each.rebuild() for each in self.members]
        args = (*self.args, members) if members else self.args
        real: Any = None
        with contextlib.suppress(Exception):
            real = functools.reduce(getattr, self.name.split("."), sys.modules[self.module])
            if str(error := _bare(real, args)) == self.text:
                return error
        with contextlib.suppress(Exception):
            return _bare(self._namesake(real), args)
        return _bare(self._namesake(BaseExceptionGroup if members else Exception), args)

    def _namesake(self, base: type) -> Any:
        text = self.text
        members = {"__module__": self.module, "__qualname__": self.name, "__str__": lambda _: text}
        return type(self.name.rpartition(".")[2], (base,), members)


def _bare(kind: Any, args: tuple[object, ...]) -> BaseException:
    built_in = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    error: BaseException = built_in.__new__(kind, *args)
    return error


def copy_error(error: BaseException, scrub: Callable[[str], str] | None = None) -> ErrorCopy:
    """Describe an exception and its causes. `scrub` is applied to every text in them."""
    seen = {id(error)}
    clean = scrub or str

    def linked(other: BaseException | None, depth: int) -> ErrorCopy | None:
        if other is None or id(other) in seen or depth > _MAX_DEPTH:
            return None
        seen.add(id(other))
        return copy(other, depth)

    def copy(error: BaseException, depth: int) -> ErrorCopy:
        text, members = clean(text_of(error)), []
        args: tuple[object, ...] = (text,)
        if isinstance(error, BaseExceptionGroup):
            args = (clean(error.message),)
            members = [each for member in error.exceptions if (each := linked(member, depth + 1))]
        elif not scrub and all(type(each) in (str, int, float) for each in error.args):
            args = error.args
        notes = getattr(error, "__notes__", None)
        frames = [
            _Frame(
                str(frame.f_globals.get("__name__")),
                frame.f_code.co_filename,
                frame.f_code.co_name,
                max(line or 0, 0),
            )
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        return ErrorCopy(
            str(type(error).__module__),
            type(error).__qualname__,
            text,
            args,
            [clean(text_of(note)) for note in notes] if isinstance(notes, list) else [],
            frames,
            linked(error.__cause__, depth + 1),
            None if error.__suppress_context__ else linked(error.__context__, depth + 1),
            members,
        )

    return copy(error, 0)
