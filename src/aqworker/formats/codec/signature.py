"""The codec of one task, built from its function's signature."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from aqworker.errors import InvalidArgument, PayloadTooLarge, UnknownArgument
from aqworker.formats.codec import hints
from aqworker.formats.codec.annotations import Unresolved, resolved_signature
from aqworker.formats.codec.values import Oversized, Packer, Unfit, Unknown, unpack
from aqworker.formats.message import NO_ARGS, NO_KWARGS, encode

_NULL = Raw(b"null")
_PLAIN = frozenset({str, int, float, bool, type(None)})
_decode = msgspec.json.Decoder().decode
_decode_args = msgspec.json.Decoder(list[Any]).decode
_decode_kwargs = msgspec.json.Decoder(dict[str, Any]).decode


class Arguments(msgspec.Struct, frozen=True, gc=False):
    """A call's arguments, encoded."""

    args: Raw = NO_ARGS
    kwargs: Raw = NO_KWARGS


class _Parameter(NamedTuple):
    label: str
    hint: object = Any
    fits: hints.Check = lambda value: True


class TaskCodec:
    """Checks, encodes and decodes one task's arguments and results.

    Errors name the parameter and the types involved, never the value, because they are logged.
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
        """The worker fills the first `skip` parameters, and a decorator those in `supplied`."""
        self._supplied = supplied
        self._hidden = hidden
        self._task = task
        self._signature = resolved_signature(function, skip, supplied)
        self._parameters: dict[str, _Parameter] = {}
        for name, parameter in self._signature.parameters.items():
            hint = Any if isinstance(parameter.annotation, Unresolved) else parameter.annotation
            if parameter.default is None and hint is not Any:  # as in `limit: int = None`
                hint = hints.optional(hint)
            label = f"{task}: the parameter {name!r}"
            self._parameters[name] = _Parameter(label, hint, hints.compile_check(hint))
        returns = self._signature.return_annotation
        self._classes = hints.Classes([returns, *(p.hint for p in self._parameters.values())])
        # Signature.bind is slow, and its answer depends only on the shape of the call.
        self._bind = functools.lru_cache(maxsize=64)(self._bind_shape)

    def parameters(self) -> list[inspect.Parameter]:
        """Return the parameters, with their annotations evaluated."""
        declared = self._signature.parameters.items()
        return [each.replace(annotation=self._parameters[name].hint) for name, each in declared]

    def takes_secret(self) -> bool:
        return hints.Classes(each.hint for each in self._parameters.values()).has_secret()

    def encode_arguments(
        self, args: Sequence[object], kwargs: Mapping[str, object], max_size: int, to_come: int = 0
    ) -> Arguments:
        """`to_come` positional arguments will be put in front of these later."""
        try:
            parameters = self._bind(to_come + len(args), *kwargs)[to_come:]
        except UnknownArgument as error:  # a sender has only its own version of the task
            raise InvalidArgument(str(error)) from None
        return _encode(parameters, args, kwargs, Packer(self._classes, max_size), max_size)

    def decode_arguments(self, args: Raw, kwargs: Raw) -> tuple[list[Any], dict[str, Any]]:
        """Rebuild a call. Plain JSON in place of a hinted type is converted to that type."""
        try:
            positional = [] if args is NO_ARGS else _decode_args(args)
            named = {} if kwargs is NO_KWARGS else _decode_kwargs(kwargs)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"{self._task}: the arguments are malformed: {error}") from None
        parameters = self._bind(len(positional), *named)
        if not parameters:
            return positional, named
        if not named:
            return list(map(self._read, parameters, positional)), named
        values = list(map(self._read, parameters, [*positional, *named.values()]))
        split = len(positional)
        return values[:split], dict(zip(named, values[split:], strict=True))

    def encode_result(self, value: object, max_size: int) -> Raw:
        if value is None:
            return _NULL
        return encode_value(f"{self._task}: the return value", value, max_size, self._classes)

    def decode_result(self, result: Raw) -> Any:
        return _read_value(f"{self._task}: the return value", result, self._classes)

    def _bind_shape(self, positional: int, /, *keywords: str) -> list[_Parameter]:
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
        found: dict[int, _Parameter] = {}
        for name, taken in bound.arguments.items():
            if isinstance(taken, int):
                taken = [taken]
            for place in taken.values() if isinstance(taken, dict) else taken:
                found[place] = self._parameters[name]
        return [found[place] for place in range(len(found))]

    def _read(self, parameter: _Parameter, data: object) -> object:
        value = data if type(data) in _PLAIN else _unpack(parameter.label, data, self._classes)
        if parameter.fits(value):
            return value
        try:
            return hints.convert(value, parameter.hint)
        except ValueError as error:
            expected = hints.describe(parameter.hint)
            raise InvalidArgument(f"{parameter.label} must be {expected}: {error}") from None


def encode_untyped(
    task: str, args: Sequence[object], kwargs: Mapping[str, object], max_size: int
) -> Arguments:
    """Encode a call of a task whose signature only the worker knows."""
    labels = [*range(1, len(args) + 1), *kwargs]
    parameters = [_Parameter(f"{task}: the argument {label!r}") for label in labels]
    return _encode(parameters, args, kwargs, Packer(None, max_size), max_size)


def encode_value(
    label: str, value: object, max_size: int, classes: hints.Classes | None = None
) -> Raw:
    encoded = encode(_pack(Packer(classes, max_size), label, value, max_size))
    if len(encoded) > max_size:
        raise too_large(label, max_size)
    return Raw(encoded)


def read_plain(data: Raw) -> Any:
    """Decode without a signature, so that instances of users' classes come as their fields."""
    return _read_value("the value", data, None)


def too_large(label: str, max_size: int) -> PayloadTooLarge:
    return PayloadTooLarge(
        f"{label} is too large: the limit is {max_size:,} bytes (the max_message_size setting). "
        "Put the data in a file or a database, and pass its key"
    )


def _encode(
    parameters: Sequence[_Parameter],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    packer: Packer,
    max_size: int,
) -> Arguments:
    packed = []
    for at, value in enumerate([*args, *kwargs.values()] if kwargs else args):
        parameter = parameters[at]
        # Packing comes first, because it bounds the size and depth of what the check walks.
        packed.append(_pack(packer, parameter.label, value, max_size))
        if not parameter.fits(value):
            raise InvalidArgument(
                f"{parameter.label} must be {hints.describe(parameter.hint)}, "
                f"and the {type(value).__qualname__} that was given does not fit"
            )
    split = len(args)
    encoded = Arguments(
        Raw(encode(packed[:split] if kwargs else packed)) if args else NO_ARGS,
        Raw(encode(dict(zip(kwargs, packed[split:], strict=True)))) if kwargs else NO_KWARGS,
    )
    if len(encoded.args) + len(encoded.kwargs) > max_size:
        sizes = [len(encode(item)) for item in packed]
        raise too_large(parameters[sizes.index(max(sizes))].label, max_size)
    return encoded


def _pack(packer: Packer, label: str, value: object, max_size: int) -> object:
    try:
        return packer.pack(value)
    except Oversized:
        raise too_large(label, max_size) from None
    except Unfit as error:
        raise InvalidArgument(f"{label} {error}") from None


def _read_value(label: str, data: Raw, classes: hints.Classes | None) -> Any:
    try:
        decoded = _decode(data)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{label} is malformed: {error}") from None
    return _unpack(label, decoded, classes)


def _unpack(label: str, data: object, classes: hints.Classes | None) -> Any:
    try:
        return unpack(data, classes)
    except Unknown as error:
        raise UnknownArgument(f"{label} {error}") from None
    except Unfit as error:
        raise InvalidArgument(f"{label} {error}") from None
    except RecursionError:
        raise InvalidArgument(f"{label} is nested too deeply") from None
