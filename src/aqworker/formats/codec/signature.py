"""The codec of one task, built from its function's signature."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from aqworker.errors import InvalidArgument, PayloadTooLarge, UnknownArgument
from aqworker.formats.codec import hints, plain_json
from aqworker.formats.codec.annotations import Unresolved, resolved_signature
from aqworker.formats.codec.classes import Classes
from aqworker.formats.codec.expected import ANY, Expected, expected
from aqworker.formats.codec.packing import Packer
from aqworker.formats.codec.problems import Oversized, Unfit, VersionMismatch
from aqworker.formats.codec.unpacking import Unpacker
from aqworker.formats.message import NO_ARGS, NO_KWARGS, encode

_NULL = Raw(b"null")
_PLAIN = frozenset({str, int, float, bool, type(None)})
_CALL_OPTIONS = {"countdown", "eta", "expires", "queue", "priority", "limit_key", "transaction"}
_CALL_OPTIONS |= {"unique", "unique_for"}
_decode = msgspec.json.Decoder().decode
_decode_args = msgspec.json.Decoder(list[Any]).decode
_decode_kwargs = msgspec.json.Decoder(dict[str, Any]).decode
_WITHOUT_CLASSES = Unpacker(None)
_WITHOUT_CODECS = Unpacker(None, {})


class Arguments(msgspec.Struct, frozen=True, gc=False):
    """A call's arguments, encoded."""

    args: Raw = NO_ARGS
    """The positional arguments, as a JSON list."""
    kwargs: Raw = NO_KWARGS
    """The keyword arguments, as a JSON object."""


class _Slot(NamedTuple):
    """An argument or a result: what errors call it, and what its annotation says."""

    label: str
    name: str = "value"
    hint: object = Any
    expected: Expected = ANY

    def unreadable(self, problem: Unfit) -> InvalidArgument:
        """A reader's errors are stored, so they never show the keys of a dict."""
        error = UnknownArgument if isinstance(problem, VersionMismatch) else InvalidArgument
        return error(problem.sentence(self.label, self.name, show_keys=False))


class TaskCodec:
    """Checks, encodes and decodes one task's arguments and results.

    Errors name the parameter, the place in it and the types involved. They never quote a value,
    because they are logged.
    """

    def __init__(
        self,
        task: str,
        function: Callable[..., object],
        skip: int = 0,
        supplied: Collection[str] = (),
        *,
        hidden: bool = False,
    ) -> None:
        """The worker fills the first `skip` parameters, and a decorator those in `supplied`.

        With `hidden`, errors do not show the keys of a dict either.
        """
        self._task = task
        self._supplied = supplied
        self._hidden = hidden
        self._is_decorated = hasattr(function, "__wrapped__")
        self._signature = resolved_signature(function, skip, supplied)
        self._parameters: dict[str, _Slot] = {}
        for name, parameter in self._signature.parameters.items():
            hint = given = parameter.annotation
            if isinstance(given, Unresolved):
                hint = Any
            elif parameter.default is None and hint is not Any:  # as in `limit: int = None`
                hint = given = hints.optional(hint)
            label = f"{task}: the parameter {name!r}"
            self._parameters[name] = _Slot(label, name, hint, expected(given))
        returns = self._signature.return_annotation
        self._result = _Slot(f"{task}: the return value", "result", returns, expected(returns))
        taken = [each.hint for each in self._parameters.values()]
        self._takes_secret = Classes(taken).has_secret
        self._classes = Classes([returns, *taken])
        self._unpacker = Unpacker(self._classes)
        # Signature.bind is slow, and its answer depends only on the shape of the call.
        self._bind = functools.lru_cache(maxsize=64)(self._bind_shape)

    def parameters(self) -> list[inspect.Parameter]:
        """Return the parameters that a sender fills, with their annotations evaluated."""
        declared = self._signature.parameters.items()
        return [each.replace(annotation=self._parameters[name].hint) for name, each in declared]

    def takes_secret(self) -> bool:
        """Tell whether a parameter's annotation mentions a secret, such as a SecretStr."""
        return self._takes_secret

    def encode_arguments(
        self, args: Sequence[object], kwargs: Mapping[str, object], max_size: int, to_come: int = 0
    ) -> Arguments:
        """Check and encode a call. `to_come` positional arguments will be put in front later."""
        try:
            slots = self._bind(to_come + len(args), *kwargs)[to_come:]
        except UnknownArgument as error:  # a sender has only its own version of the task
            raise InvalidArgument(f"{error}{self._advice(error, kwargs)}") from None
        return _encode(slots, args, kwargs, self._classes, max_size, self._hidden)

    def decode_arguments(self, args: Raw, kwargs: Raw) -> tuple[list[Any], dict[str, Any]]:
        """Rebuild a call. Plain JSON in place of an annotated type is converted to that type.

        Raises UnknownArgument if the call may suit another version of the task, and
        InvalidArgument if it is plainly wrong.
        """
        try:
            positional = [] if args is NO_ARGS else _decode_args(args)
            named = {} if kwargs is NO_KWARGS else _decode_kwargs(kwargs)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"{self._task}: the arguments are malformed: {error}") from None
        slots = self._bind(len(positional), *named)
        if not slots:
            return positional, named
        if not named:
            return list(map(self._read, slots, positional)), named
        values = list(map(self._read, slots, [*positional, *named.values()]))
        split = len(positional)
        return values[:split], dict(zip(named, values[split:], strict=True))

    def encode_result(self, value: object, max_size: int, hidden: bool = False) -> Raw:
        """Encode a return value. Its annotation guides that, but the value need not fit it."""
        if value is None:
            return _NULL
        return _encode_one(self._result, value, self._classes, max_size, hidden or self._hidden)

    def decode_result(self, result: Raw) -> Any:
        """Rebuild a return value."""
        return _read_one(self._result, result, self._unpacker)

    def _bind_shape(self, positional: int, /, *keywords: str) -> list[_Slot]:
        """Return the parameter that takes each argument of such a call, in the call's order."""
        for name in keywords:
            if name in self._supplied:
                raise UnknownArgument(
                    f"{self._task}: a decorator supplies {name!r}, so a sender cannot pass it"
                )
        places = {keyword: positional + index for index, keyword in enumerate(keywords)}
        try:
            bound = self._signature.bind(*range(positional), **places)
        except TypeError as error:
            takes = ", ".join(name for name in self._parameters if name[0] != "_") or "no arguments"
            if self._supplied:
                takes += f"; a decorator supplies {', '.join(self._supplied)}"
            raise UnknownArgument(f"{self._task}: {error} (it takes {takes})") from None
        found: dict[int, _Slot] = {}
        for name, taken in bound.arguments.items():
            slot = self._parameters[name]
            if isinstance(taken, int):
                found[taken] = slot
                continue
            for key, place in taken.items() if isinstance(taken, dict) else enumerate(taken):
                item = f"{name}[{key!r:.100}]"
                found[place] = slot._replace(label=f"{self._task}: the argument {item}", name=item)
        return [found[place] for place in range(len(found))]

    def _advice(self, error: UnknownArgument, keywords: Collection[str]) -> str:
        """Name the likely cause of a call that does not match the signature."""
        for name in _CALL_OPTIONS:
            if name in keywords and name not in self._parameters and repr(name) in str(error):
                return f". For the option, write task.options({name}=...).enqueue(...)"
        if self._is_decorated and not self._supplied and "missing a required" in str(error):
            return ". If a decorator passes an argument, name it in @app.task(supplied=[...])"
        return ""

    def _read(self, slot: _Slot, data: object) -> object:
        value = data if type(data) in _PLAIN else _unpack(slot, data, self._unpacker)
        if slot.expected.fits(value):
            return value
        try:
            return plain_json.convert(value, slot.hint, slot.name)
        except Unfit as problem:
            misfit = slot.expected.misfit(value)
            raise slot.unreadable(
                misfit if isinstance(misfit, VersionMismatch) else problem
            ) from None


def encode_untyped(
    task: str, args: Sequence[object], kwargs: Mapping[str, object], max_size: int
) -> Arguments:
    """Encode a call of a task whose signature only the worker knows. It may hide its arguments."""
    slots = [_Slot(f"{task}: the argument {at + 1}", f"args[{at}]") for at in range(len(args))]
    slots += [_Slot(f"{task}: the argument {name!r}", name) for name in kwargs]
    return _encode(slots, args, kwargs, None, max_size, hidden=True)


def encode_value(label: str, value: object, max_size: int) -> Raw:
    """Encode a value that has no annotation. Errors begin with `label`."""
    return _encode_one(_Slot(label), value, None, max_size, hidden=False)


def read_plain(data: Raw, *, codecs: bool = True) -> Any:
    """Decode without a signature, so that instances of users' classes come as their fields.

    A value whose codec is not registered here comes as the codec encoded it. With `codecs` false
    they all do, and none of the user's code runs.
    """
    return _read_one(_Slot("the value"), data, _WITHOUT_CLASSES if codecs else _WITHOUT_CODECS)


def too_large(label: str, size: int, max_size: int, *, exact: bool = True) -> PayloadTooLarge:
    """Make the error for something that takes `size` bytes, or at least that many."""
    return PayloadTooLarge(
        f"{label} is too large: {'' if exact else 'at least '}{size:,} bytes when encoded, "
        f"and the limit is {max_size:,} bytes (the max_message_size setting). "
        "Put the data in a file or a database, and pass its key"
    )


def _encode(
    slots: Sequence[_Slot],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    classes: Classes | None,
    max_size: int,
    hidden: bool,
) -> Arguments:
    packer = Packer(classes, max_size)
    packed: list[object] = []
    try:
        for value in [*args, *kwargs.values()] if kwargs else args:
            packed.append(packer.pack(value, slots[len(packed)].expected, check=True))
    except (Unfit, Oversized) as problem:
        raise _unsendable(slots[len(packed)], problem, max_size, hidden) from None
    split = len(args)
    encoded = Arguments(
        Raw(encode(packed[:split] if kwargs else packed)) if args else NO_ARGS,
        Raw(encode(dict(zip(kwargs, packed[split:], strict=True)))) if kwargs else NO_KWARGS,
    )
    if (total := len(encoded.args) + len(encoded.kwargs)) > max_size:
        size, label = max((len(encode(item)), slots[at].label) for at, item in enumerate(packed))
        if size > max_size:
            raise too_large(label, size, max_size)
        raise too_large(f"{label} takes {size:,} bytes, and the whole call", total, max_size)
    return encoded


def _encode_one(
    slot: _Slot, value: object, classes: Classes | None, max_size: int, hidden: bool
) -> Raw:
    try:
        encoded = encode(Packer(classes, max_size).pack(value, slot.expected))
    except (Unfit, Oversized) as problem:
        raise _unsendable(slot, problem, max_size, hidden) from None
    if len(encoded) > max_size:
        raise too_large(slot.label, len(encoded), max_size)
    return Raw(encoded)


def _unsendable(
    slot: _Slot, problem: Unfit | Oversized, max_size: int, hidden: bool
) -> InvalidArgument:
    if isinstance(problem, Oversized):
        return too_large(slot.label, problem.at_least, max_size, exact=False)
    return InvalidArgument(problem.sentence(slot.label, slot.name, show_keys=not hidden))


def _read_one(slot: _Slot, data: Raw, unpacker: Unpacker) -> Any:
    try:
        decoded = _decode(data)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{slot.label} is malformed: {error}") from None
    return _unpack(slot, decoded, unpacker)


def _unpack(slot: _Slot, data: object, unpacker: Unpacker) -> Any:
    try:
        return unpacker.unpack(data, slot.expected)
    except Unfit as problem:
        raise slot.unreadable(problem) from None
    except RecursionError:
        raise InvalidArgument(f"{slot.label} is nested too deeply") from None
