"""Loading the classes and functions that settings name as `module:name`."""

import pkgutil
from typing import Any, TypeVar

from aqworker.errors import ImproperlyConfigured

T = TypeVar("T")


def load(setting: str, reference: str) -> Any:
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:
        raise ImproperlyConfigured(f"{setting}: cannot import {reference!r}: {error}") from None


def load_subclass(setting: str, reference: str, base: type[T]) -> type[T]:
    found = load(setting, reference)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ImproperlyConfigured(
            f"{setting}: {reference!r} must be a subclass of aqworker.{base.__name__}"
        )
    return found
