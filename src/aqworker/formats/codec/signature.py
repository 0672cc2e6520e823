"""The codec of one task, built from its function's signature."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from aqworker.errors import InvalidArgument, UnknownArgument
from aqworker.formats.codec import hints
from aqworker.formats.codec.annotations import Unresolved, resolved_signature
from aqworker.formats.codec.classes import Classes
from aqworker.formats.codec.expected import PLAIN, expected
from aqworker.formats.codec.items import item_signature
from aqworker.formats.codec.packing import Packer
from aqworker.formats.codec.problems import Oversized, Unfit
from aqworker.formats.codec.slots import Slot, too_large
from aqworker.formats.codec.unpacking import Unpacker
from aqworker.formats.message import NO_ARGS, NO_KWARGS, encode

_NULL = Raw(b"null")
_CALL_OPTIONS = {"countdown", "eta", "expires", "queue", "priority", "limit_key", "transaction"}
_CALL_OPTIONS |= {"unique", "unique_for", "ordered_by", "fair_by", "debounce"}
_decode_args = msgspec.json.Decoder(list[Any]).decode
_decode_kwargs = msgspec.json.Decoder(dict[str, Any]).decode


class Arguments(msgspec.Struct, frozen=True, gc=False):
    """A call's arguments, encoded."""

    args: Raw = NO_ARGS
    """The positional arguments, as a JSON list."""
    kwargs: Raw = NO_KWARGS
    """The keyword arguments, as a JSON object."""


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
        batched: bool = False,
    ) -> None:
        """The worker fills the first `skip` parameters, and a decorator those in `supplied`.

        With `hidden`, errors do not show the keys of a dict either. With `batched`, a call is one
        item of the function's list, and a function of another shape raises ValueError.
        """
        self._task = task
        self._supplied = supplied
        self._hidden = hidden
        self._is_decorated = hasattr(function, "__wrapped__")
        self._signature = resolved_signature(function, skip, supplied)
        if batched:
            self._signature = item_signature(self._signature)
        self._part = "one item of " if batched else ""
        self._parameters: dict[str, Slot] = {}
        for name, parameter in self._signature.parameters.items():
            hint = given = parameter.annotation
            if isinstance(given, Unresolved):
                hint = Any
            elif parameter.default is None and hint is not Any:  # as in `limit: int = None`
                hint = given = hints.optional(hint)
            label = f"{task}: {self._part}the parameter {name!r}"
            self._parameters[name] = Slot(label, name, hint, expected(given))
        returns = self._signature.return_annotation
        self._result = Slot(f"{task}: the return value", "result", returns, expected(returns))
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

    @property
    def hides_arguments(self) -> bool:
        """Whether operators are kept from the arguments: by the option, or for a secret type."""
        return self._hidden or self._takes_secret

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
        split = len(positional)
        slots = self._bind(split, *named) if named else self._bind(split)
        values = [*positional, *named.values()] if named else positional
        for place, slot in enumerate(slots):
            if type(values[place]) not in slot.expected.plain_types:
                values[place] = self._read(slot, values[place])
        if not named:
            return values, named
        return values[:split], dict(zip(named, values[split:], strict=True))

    def encode_result(self, value: object, max_size: int, hidden: bool = False) -> Raw:
        """Encode a return value. Its annotation guides that, but the value need not fit it."""
        if value is None:
            return _NULL
        if type(value) is int and value.bit_length() < 64:  # as counts and ids are
            return Raw(encode(value))
        return self._result.encode(value, self._classes, max_size, hidden or self._hidden)

    def decode_result(self, result: Raw) -> Any:
        """Rebuild a return value."""
        return self._result.decode(result, self._unpacker)

    def _bind_shape(self, positional: int, /, *keywords: str) -> list[Slot]:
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
            raise UnknownArgument(f"{self._task}: {error} (it takes {self._part}{takes})") from None
        found: dict[int, Slot] = {}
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

    def _read(self, slot: Slot, data: object) -> object:
        value = data if type(data) in PLAIN else slot.unpack(data, self._unpacker)
        return value if slot.expected.fits(value) else slot.convert(value)


def encode_untyped(
    task: str, args: Sequence[object], kwargs: Mapping[str, object], max_size: int
) -> Arguments:
    """Encode a call of a task whose signature only the worker knows. It may hide its arguments."""
    slots = [Slot(f"{task}: the argument {at + 1}", f"args[{at}]") for at in range(len(args))]
    slots += [Slot(f"{task}: the argument {name!r}", name) for name in kwargs]
    return _encode(slots, args, kwargs, None, max_size, hidden=True)


def _encode(
    slots: Sequence[Slot],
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
        raise slots[len(packed)].unsendable(problem, max_size, hidden) from None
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
