"""The standard containers that JSON lacks and that need no annotation, each with its tag."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

FACTORIES = {
    each.__name__: each
    for each in (list, set, dict, tuple, int, float, str, bool, Decimal, Counter, deque)
}
"""The factories with which a defaultdict can be sent as one."""


class Container(NamedTuple):
    """A container is sent as its items or its pairs, and at most one setting."""

    tag: str
    load: Callable[[Any, Any], object]
    setting: Callable[[Any], object] = lambda value: None


def _factory_name(value: defaultdict[Any, Any]) -> str | None:
    return getattr(value.default_factory, "__name__", None)


def has_known_factory(value: defaultdict[Any, Any]) -> bool:
    """Tell whether a defaultdict can be sent as one."""
    return FACTORIES.get(_factory_name(value) or "") is value.default_factory


SEQUENCES: dict[type, Container] = {
    tuple: Container("tuple", lambda items, _: tuple(items)),
    set: Container("set", lambda items, _: set(items)),
    frozenset: Container("frozenset", lambda items, _: frozenset(items)),
    deque: Container("deque", deque, lambda value: value.maxlen),
}
MAPPINGS: dict[type, Container] = {
    dict: Container("dict", lambda items, _: items),
    OrderedDict: Container("ordered-dict", lambda items, _: OrderedDict(items)),
    Counter: Container("counter", lambda items, _: Counter(items)),
    defaultdict: Container(
        "default-dict",
        lambda items, name: defaultdict(name and FACTORIES[name], items),
        _factory_name,
    ),
}
