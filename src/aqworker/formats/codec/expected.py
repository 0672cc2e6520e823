"""What the annotations say about one place in a value: what fits there, and what is inside."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, Literal, NamedTuple, get_args

from aqworker.formats.codec import hints, lookalikes, models
from aqworker.formats.codec.annotations import Unresolved, field_hints
from aqworker.formats.codec.problems import Unfit, VersionMismatch, type_name

Check = Callable[[Any], bool]

PLAIN: frozenset[type] = frozenset({str, int, float, bool, type(None)})

_PROMOTIONS: dict[type, tuple[type, ...]] = {float: (float, int), complex: (complex, float, int)}
# The arguments of any other generic class, such as numpy's array, need not describe its items.
_CONTAINER_MODULES = ("builtins", "collections", "collections.abc")


class Contents(NamedTuple):
    """What is expected inside a container or an instance."""

    each: "Expected"
    """Of its items, or of a mapping's values."""
    key: "Expected"
    places: Mapping[Any, "Expected"]
    """Of its fields, a TypedDict's keys or a tuple's positions. These come before `each`."""


class Expected:
    """The hints for one place. Everything is worked out on first use, as hints can be recursive."""

    def __init__(self, *given: object) -> None:
        self._given = given or (Any,)
        self._options = [option for hint in self._given for option in hints.options(hint)]
        self._inside: dict[type, Contents] = {}
        self._named = [cls for option in self._options for cls in _named_by(option)]
        self.unresolved = [each for each in self._options if isinstance(each, Unresolved)]
        """The annotations for this place that could not be evaluated."""

    def __str__(self) -> str:
        return " | ".join(map(hints.describe, self._given))

    def asks_for(self, cls: type) -> bool:
        """Tell whether an annotation names this class or a base of it. Any names nothing."""
        return any(issubclass(cls, named) for named in self._named)

    def asks_for_exactly(self, cls: type) -> bool:
        """Tell whether an annotation names this very class."""
        return cls in self._named

    def rules_out(self, cls: type) -> bool:
        """Tell whether no instance of this class can fit."""
        return not any(issubclass(cls, _accepted_by(option)) for option in self._options)

    def inside(self, cls: type) -> Contents:
        """Return what is expected inside an instance of this class, if one is at this place."""
        try:
            return self._inside[cls]
        except KeyError:
            return self._inside.setdefault(cls, self._contents(cls))

    @functools.cached_property
    def fits(self) -> Check:
        """A test of whether a value fits. It does not look inside instances of users' classes."""
        deep = [check for option in self._options if (check := _deep_check(option))]
        plain = tuple(_accepted_by(each) for each in self._options if not _deep_check(each))
        if not deep:
            return lambda value: isinstance(value, plain)
        if len(deep) == 1 and not plain:
            return deep[0]
        return lambda value: isinstance(value, plain) or any(fits(value) for fits in deep)

    @functools.cached_property
    def plain_types(self) -> frozenset[type]:
        """Those of JSON's own scalar types whose every value fits."""
        shallow = [each for each in self._options if not _deep_check(each)]
        accepted = {cls for option in shallow for cls in _accepted_by(option)}
        return PLAIN if object in accepted else PLAIN & accepted

    def misfit(self, value: Any) -> Unfit:
        """Find the innermost part of a value that does not fit, and say why."""
        kind = type(value)
        near = [each for each in self._options if isinstance(value, _accepted_by(each))]
        if not near:
            return Unfit(self.refusal(value))
        if all(hints.origin_of(each) is Literal for each in near):
            if not self.asks_for_exactly(kind):
                return Unfit(self.refusal(value))
            return VersionMismatch(f"must be {self}, and is another {type_name(kind)}")
        if len(near) == 1:
            if problem := next(_misfits_inside(value, expected(*near).inside(kind)), None):
                return problem
            if isinstance(value, dict) and (lacking := _required_keys(near[0]) - value.keys()):
                return VersionMismatch(f"must be {self}, and lacks the key {min(lacking)!r}")
        return Unfit(f"must be {self}, which this {type_name(kind)} of length {len(value)} is not")

    def refusal(self, value: object) -> str:
        """Say that a value has the wrong type, and how to convert it if that is plain."""
        advice = lookalikes.substitute(type(value)) or lookalikes.conversion(value, self.asks_for)
        return f"must be {self}, not {type_name(type(value))}" + (f". {advice}" if advice else "")

    def _contents(self, cls: type) -> Contents:
        matching = [each for each in self._options if issubclass(cls, _accepted_by(each))]
        if models.family_of(cls):
            generic = next((each for each in matching if hints.origin_of(each) is cls), cls)
            fields = _filled_in(models.hints_of(cls), generic)
            return Contents(ANY, ANY, {name: expected(hint) for name, hint in fields.items()})
        each: list[object] = [*self.unresolved]
        key: list[object] = [*self.unresolved]
        places: dict[object, list[object]] = {}
        for option in matching:
            for place, hint in _places(option).items():
                places.setdefault(place, []).append(hint)
            if hints.is_typed_dict(hints.origin_of(option)):
                key.append(str)
            elif arguments := _item_hints(option):
                key += arguments[:1]
                each += arguments[1:] if issubclass(cls, Mapping) else arguments[:1]
        by_place = {place: expected(*found, *each) for place, found in places.items()}
        return Contents(expected(*each), expected(*key), by_place)


_shared = functools.lru_cache(maxsize=4096)(Expected)


def expected(*given: object) -> Expected:
    """Equal hints share one instance, so that a recursive hint does not grow without end."""
    try:
        return _shared(*given)
    except TypeError:  # Annotated can hold anything, hashable or not
        return Expected(*given)


def _named_by(option: Any) -> tuple[type, ...]:
    origin = hints.origin_of(option)
    if origin is Literal:
        return tuple(map(type, get_args(option)))
    if hints.is_typed_dict(origin):
        return (dict,)
    if origin in (Any, object) or not isinstance(origin, type):
        return ()
    if getattr(origin, "_is_protocol", False):
        return ()
    return (models.unparametrized(origin),)


def _accepted_by(option: Any) -> tuple[type, ...]:
    """A hint that cannot be tested accepts anything."""
    named = _named_by(option)
    if hints.origin_of(option) is Literal:
        return named
    return _PROMOTIONS.get(named[0], named) if named else (object,)


def _item_hints(option: object) -> tuple[object, ...]:
    """Return the hint for a container's items, or those for a mapping's keys and values."""
    origin, arguments = hints.origin_of(option), get_args(option)
    if not (arguments and isinstance(origin, type) and origin.__module__ in _CONTAINER_MODULES):
        return ()
    if origin is tuple:
        return arguments[:1] if arguments[-1] is ... else ()
    uniform = issubclass(origin, Mapping) or (issubclass(origin, Iterable) and len(arguments) == 1)
    return arguments if uniform else ()


def _places(option: object) -> Mapping[Any, object]:
    origin = hints.origin_of(option)
    if hints.is_typed_dict(origin):
        return _filled_in(field_hints(origin), option)
    return dict(enumerate(get_args(option))) if origin is tuple and not _item_hints(option) else {}


def _filled_in(fields: Mapping[str, object], generic: object) -> dict[str, object]:
    return {name: hints.filled(hint, generic) for name, hint in fields.items()}


def _required_keys(option: object) -> set[str]:
    """With postponed annotations, a TypedDict itself does not notice NotRequired."""
    places = _places(option)
    return {
        key
        for key in getattr(hints.origin_of(option), "__required_keys__", ())
        if hints.qualifier(hint := places.get(key)) != "NotRequired"
        and not (isinstance(hint, Unresolved) and "NotRequired[" in hint.text)
    }


def _deep_check(option: Any) -> Check | None:
    """Return a test for a hint that asks more of a value than its class."""
    origin, arguments = hints.origin_of(option), get_args(option)
    if origin is Literal:
        return lambda value: any(type(value) is type(p) and value == p for p in arguments)
    if places := {place: expected(hint) for place, hint in _places(option).items()}:
        if origin is tuple:
            return lambda value: (
                isinstance(value, tuple)
                and len(value) == len(places)
                and all(places[at].fits(item) for at, item in enumerate(value))
            )
        required = _required_keys(option)
        return lambda value: (
            isinstance(value, dict)
            and value.keys() >= required
            and all(each.fits(value[key]) for key, each in places.items() if key in value)
        )
    match [*map(expected, _item_hints(option))]:
        case [key, each]:
            return lambda value: (
                isinstance(value, origin)
                and all(map(key.fits, value))
                and all(map(each.fits, value.values()))
            )
        case [each]:  # a range can be endless, and its items are all alike
            return lambda value: (
                isinstance(value, origin)
                and all(map(each.fits, value[:1] if type(value) is range else value))
            )
    return None


def _misfits_inside(value: Any, contents: Contents) -> Iterator[Unfit]:
    each, keys, places = contents
    if isinstance(value, dict):
        for key, item in value.items():
            if not (inner := places.get(key, each)).fits(item):
                yield inner.misfit(item).at_key(key, key in places)
            if not (places or keys.fits(key)):
                yield keys.misfit(key).at(".keys()")
    elif not isinstance(value, str | bytes):
        for at, item in enumerate(value):
            if not (inner := places.get(at, each)).fits(item):
                yield inner.misfit(item).at("{...}" if isinstance(value, Set) else f"[{at}]")


ANY = expected()
"""What is expected where there is no annotation."""
