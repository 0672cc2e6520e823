"""The exception of a step, stored so that a replay can raise it for the same `except` clause.

Nothing is pickled or imported, and no constructor of the app's runs.
"""

import contextlib
import types
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from aqworker.formats import validation_errors
from aqworker.formats.codec import value_codec
from aqworker.formats.codec.classes import class_name, imported_class
from aqworker.formats.message import Undecodable, encode
from aqworker.formats.records import Failure, clip, text_of

_ROOM = 64 * 1024
"""The bytes after which an error keeps no more values, causes, or members of a known class."""
_RESERVE = 16 * 1024
"""Further bytes for members of other classes, each of which `except*` may be looking for."""
_MAX_DEPTH = 10
_MAX_VALUES = 100
_MAX_NUMBERS = 10
_MAX_NAME = 200
_VALUES = value_codec(Any)
_LOST = object()


class _Stored(msgspec.Struct, omit_defaults=True):
    classes: Annotated[list[str], Meta(min_length=1)]
    """The exception's class, and then its bases."""
    text: str
    args: list[Raw] = []
    attributes: dict[str, Raw] = {}
    lost: dict[str, dict[str, int]] = {}
    """The attributes that could not be stored, each with the whole numbers that it held."""
    problems: list[dict[str, Raw]] = []
    """What pydantic's ValidationError lists. Its title is then the only argument."""
    members: "list[_Stored]" = []
    cause: "_Stored | None" = None


def encode_error(error: Exception) -> Raw:
    """Describe an exception in at most about 100 kB. This never raises."""
    return Raw(encode(_Writer().store(error, 0)))


def rebuild_error(raw: Raw) -> Exception:
    """Make the exception again, as its own class or else as the nearest bases that can be made.

    Raises Undecodable if `raw` is not from `encode_error`.
    """
    return _rebuild(_read(raw))


def describe_error(raw: Raw) -> Failure:
    """Return a stored exception's type and text, without making it again. Raises Undecodable."""
    stored = _read(raw)
    return Failure(stored.classes[0].rpartition(":")[2].rpartition(".")[2], stored.text)


def _read(raw: Raw) -> _Stored:
    try:
        return msgspec.json.decode(raw, type=_Stored)
    except (ValueError, RecursionError) as error:
        raise Undecodable(f"it is not the error of a step: {error}") from None


class _Writer:
    def __init__(self) -> None:
        self._room = _ROOM
        self._seen: set[type] = set()

    def store(self, error: Exception, depth: int) -> _Stored:
        kind = type(error)
        self._seen.add(kind)
        names = [class_name(each) for each in kind.__mro__ if issubclass(each, Exception)]
        stored = _Stored([clip(name, _MAX_NAME) for name in names], clip(text_of(error)))
        self._room -= len(encode(stored))
        with contextlib.suppress(Exception):  # the class may override anything
            if isinstance(error, ExceptionGroup):
                self._keep_args(stored, [error.message])
                stored.members = [*self._members(error, depth + 1)]
                self._keep_attributes(stored, vars(error))
            elif names[0] == validation_errors.CLASS:
                title, problems = validation_errors.parts(error)
                self._keep_args(stored, [title])
                self._keep_problems(stored, problems)
            else:
                self._keep_attributes(stored, _attributes(error))
                self._keep_args(stored, [*error.args[:_MAX_VALUES]])
            if isinstance(error.__cause__, Exception) and depth < _MAX_DEPTH and self._room > 0:
                stored.cause = self.store(error.__cause__, depth + 1)
        return stored

    def _members(self, group: ExceptionGroup[Exception], depth: int) -> Iterator[_Stored]:
        for at, member in enumerate(group.exceptions if depth <= _MAX_DEPTH else ()):
            if at == 0 or self._room > (0 if type(member) in self._seen else -_RESERVE):
                yield self.store(member, depth)

    def _keep_attributes(self, stored: _Stored, attributes: dict[str, object]) -> None:
        """The smallest go first, so that a response's body cannot crowd out its status."""
        named = {clip(k, _MAX_NAME): v for k, v in islice(attributes.items(), _MAX_VALUES)}
        encoded = {name: self._encoded(value) for name, value in named.items()}
        for name, raw in sorted(encoded.items(), key=lambda each: len(each[1] or b"")):
            if raw and len(raw) <= self._room:
                stored.attributes[name] = raw
                self._room -= len(raw)
            elif self._room > -_RESERVE:
                stored.lost[name] = _numbers(named[name])
                self._room -= len(encode(stored.lost[name]))
            self._room -= len(name) + 4

    def _keep_args(self, stored: _Stored, args: list[object]) -> None:
        for each in args:
            stored.args.append(self._kept(each))
            if self._room < -_RESERVE:
                break

    def _keep_problems(self, stored: _Stored, problems: list[dict[str, Any]]) -> None:
        for problem in problems:
            stored.problems.append({name: self._kept(part) for name, part in problem.items()})
            self._room -= len(encode([*problem]))
            if self._room < 0:
                break

    def _kept(self, value: object) -> Raw:
        """A value that cannot be stored keeps its place, as text."""
        raw = self._encoded(value) or Raw(encode(clip(text_of(value), _MAX_NAME)))
        self._room -= len(raw) + 1
        return raw

    def _encoded(self, value: object) -> Raw | None:
        try:
            return _VALUES.encode("", value, max(self._room, 0))
        except Exception:
            return None


def _attributes(error: Exception) -> dict[str, object]:
    """Return an exception's `__dict__` and its slots, such as an OSError's `errno`."""
    found = dict(vars(error))
    for base in type(error).__mro__:
        for name, slot in vars(base).items():
            if isinstance(slot, types.MemberDescriptorType) and not name.startswith("__"):
                with contextlib.suppress(AttributeError):
                    value = slot.__get__(error)
                    # A built-in slot reads None while unset, and setting it would change the text.
                    if value is not None or base.__module__ != "builtins":
                        found[name] = value
    if isinstance(error, AttributeError):
        found.pop("obj", None)  # whatever object lacked the attribute, with all that it holds
    return found


def _numbers(value: object) -> dict[str, int]:
    """A handler that looks at an error's HTTP response mostly wants its status."""
    held = getattr(value, "__dict__", {}).items()
    found = ((k, int(v)) for k, v in held if isinstance(v, int) and type(v) is not bool)
    public = ((clip(k, _MAX_NAME), v) for k, v in found if k[:1] != "_" and abs(v) < 2**63)
    return dict(islice(public, _MAX_NUMBERS))


def _rebuild(stored: _Stored) -> Exception:
    args = [_decoded(each, "...") for each in stored.args]
    if stored.problems:
        problems = [{k: _decoded(v, "...") for k, v in each.items()} for each in stored.problems]
        with contextlib.suppress(Exception):
            return validation_errors.made(str(args[0]), problems)
    if stored.members:
        args.append([_rebuild(each) for each in stored.members])
    state = {name: _decoded(raw, _LOST) for name, raw in stored.attributes.items()}
    lost = [*stored.lost, *(name for name, value in state.items() if value is _LOST)]
    state = {name: value for name, value in state.items() if value is not _LOST}
    state |= {name: types.SimpleNamespace(**each) for name, each in stored.lost.items() if each}
    if stored.cause:
        state["__cause__"] = _rebuild(stored.cause)
    error = _instance(stored, args, state)
    if lost:
        with contextlib.suppress(Exception):
            error.add_note(
                f"This error is replayed without {', '.join(lost)}, which could not be stored. "
                "Catch it inside the step, and return what the task needs of it"
            )
    return error


def _decoded(raw: Raw, default: object) -> object:
    try:
        return _VALUES.decode("", raw)
    except Exception:
        return default


def _instance(stored: _Stored, args: list[object], state: dict[str, object]) -> Exception:
    """Use the real class if its text comes out right, and otherwise a subclass of the same name."""
    found = [imported_class(name) for name in stored.classes]
    bases = [each for each in found if each and issubclass(each, Exception)]
    if bases and bases[0] is found[0]:
        with contextlib.suppress(Exception):
            if clip(str(error := _made(bases[0], args, state))) == stored.text:
                return error
    for first in range(len(bases)):
        with contextlib.suppress(Exception):
            return _made(_namesake(stored, bases[first:]), args, state)
    return Exception(stored.text)


def _namesake(stored: _Stored, bases: list[type[Exception]]) -> type:
    module, _, name = stored.classes[0].partition(":")
    text = stored.text
    nearest = [each for each in bases if not any(each in other.__mro__[1:] for other in bases)]
    members = {"__module__": module, "__qualname__": name, "__str__": lambda _: text}
    return type(name.rpartition(".")[2], tuple(dict.fromkeys(nearest)), members)


def _made(kind: Any, args: list[object], state: dict[str, object]) -> Exception:
    native = kind
    while not isinstance(vars(native).get("__new__"), types.BuiltinFunctionType):
        native = native.__base__
    error: Exception = native.__new__(kind, *(args if issubclass(kind, ExceptionGroup) else ()))
    for name, value in {"args": tuple(args), **state}.items():
        with contextlib.suppress(Exception):  # it has become a read-only property
            BaseException.__setattr__(error, name, value)  # a frozen dataclass would refuse
    return error
