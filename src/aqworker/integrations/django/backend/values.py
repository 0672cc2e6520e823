"""Arguments and return values, by Django's rules."""

from collections.abc import Callable
from typing import Any

from django.utils.json import normalize_json

from aqworker.errors import InvalidArgument

_AS_BASE: dict[type, Callable[[Any], object]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
}


def plain(value: object, what: str) -> Any:
    """Return a value as JSON's own types. Raises TypeError or ValueError, as Django does."""
    try:
        return _without_subclasses(normalize_json(value))
    except RecursionError:
        raise InvalidArgument(f"{what} cannot be JSON: the nesting is too deep") from None


def _without_subclasses(value: object) -> object:
    """Django lets a `TextChoices` member or a `SafeString` pass, and JSON would have its value."""
    if isinstance(value, list):
        return list(map(_without_subclasses, value))
    if isinstance(value, dict):
        return {_without_subclasses(k): _without_subclasses(v) for k, v in value.items()}
    if value is None or type(value) in (str, int, float, bool):
        return value
    return next(convert(value) for base, convert in _AS_BASE.items() if isinstance(value, base))
