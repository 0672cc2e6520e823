"""What one call of a batch task looks like, given its function for a whole batch."""

import inspect
import typing
from collections.abc import Collection, Iterable, MutableSequence, Sequence
from typing import Any, get_args

from aqworker.formats.codec import hints
from aqworker.formats.codec.annotations import Unresolved

_LISTS = (list, MutableSequence, Sequence, Collection, Iterable)
_NONE = type(None)


def item_signature(whole: inspect.Signature) -> inspect.Signature:
    """Turn `(list[T]) -> list[R]` into `(T, /) -> R`. Raises ValueError for any other shape."""
    parameters = iter(whole.parameters.values())
    first = next(parameters, None)
    if first is None or first.kind not in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
        raise ValueError("a batch task takes a list of items, as in `def f(events: list[Event])`")
    for other in parameters:
        is_variadic = other.kind in (other.VAR_POSITIONAL, other.VAR_KEYWORD)
        if other.default is other.empty and not is_variadic:
            raise ValueError(
                f"a batch task takes only its list of items, so nothing would fill {other.name!r}. "
                "Make it a field of the item, or name it in supplied= if a decorator passes it"
            )
    taken = _members(first.annotation, f"the parameter {first.name!r} must be a list[...]")
    results = _members(
        hints.awaited(whole.return_annotation),
        "it must return None, or a list[...] with a result for each item",
    )
    item = inspect.Parameter(first.name, first.POSITIONAL_ONLY, annotation=_union(taken))
    kept = [each for result in results for each in _without_exceptions(result)]
    return inspect.Signature([item], return_annotation=_union(kept or [_NONE]))


def _members(hint: object, demand: str) -> list[object]:
    """Return what a list with this annotation may hold. None stands for itself."""
    members: list[object] = []
    for option in hints.options(hint):
        if hints.origin_of(option) in _LISTS:
            members += get_args(option) or [Any]
        elif option in (Any, _NONE) or isinstance(option, Unresolved):
            members.append(option)
        else:
            raise ValueError(f"in a batch task, {demand}, not {hints.describe(hint)}")
    return members


def _without_exceptions(hint: object) -> list[object]:
    """An exception in an item's place fails that item's job, so it is never a result."""
    options = list(hints.options(hint))
    kept = [o for o in options if not (isinstance(o, type) and issubclass(o, BaseException))]
    return [hint] if kept == options else kept


def _union(options: list[object]) -> object:
    unresolved = [each for each in options if isinstance(each, Unresolved)]
    return unresolved[0] if unresolved else typing.Union[tuple(options)]  # noqa: UP007
