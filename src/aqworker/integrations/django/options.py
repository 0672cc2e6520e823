"""Reading the dict AQWORKER in Django's settings."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Self, TypeVar

from django.conf import settings
from django.core import exceptions

from aqworker.config import names, text, units
from aqworker.config.settings import Settings
from aqworker.errors import ImproperlyConfigured, read
from aqworker.integrations.django.database_url import DatabaseUrl

T = TypeVar("T")

_MAX_CONNECTIONS = 20
_OWN_KEYS = ("app", "database", "database_connections")
_SHORT_KEYS = {"broker": "broker_url", "store": "store_url", "outbox": "outbox_url"}
_FROM_CELERY = {"result_backend": "store_url", "backend": "store_url"}


@dataclass(frozen=True)
class ProjectOptions:
    """What AQWORKER says, checked."""

    settings: Mapping[str, object]
    """The app's settings, by their usual names."""
    database: DatabaseUrl | None

    @classmethod
    def read(cls) -> Self:
        entries = _entries()
        _, alias, _ = (entries.pop(key, None) for key in _OWN_KEYS)
        max_connections()
        for key, value in entries.items():
            Settings()._set(key, value, _label(key))
        return cls(
            # `os.environ.get(...)` gives None for a URL, which then is not given at all.
            {k: v for k, v in entries.items() if v is not None or not k.endswith("_url")},
            None if alias is None else _read("database", DatabaseUrl.of, alias),
        )


def named_app() -> str | None:
    """Return where the project's own app is, if it has one."""
    return _read_key("app", _reference)


def max_connections() -> int:
    """Return how many of a process's tasks may be connected to database servers at once."""
    return _read_key("database_connections", units.count) or _MAX_CONNECTIONS


def _read_key(wanted: str, reader: Callable[[object], T]) -> T | None:
    """Read one key. A mistake in another is for `ProjectOptions` to find."""
    given = _given()
    for key, value in given.items() if isinstance(given, Mapping) else ():
        if _normalized(key) == wanted and value is not None:
            return _read(wanted, reader, value)
    return None


def _given() -> object:
    try:
        return getattr(settings, "AQWORKER", {})
    except exceptions.ImproperlyConfigured as error:
        raise ImproperlyConfigured(f"the app takes its settings from Django's. {error}") from None


def _entries() -> dict[str, object]:
    if not isinstance(given := _given(), Mapping):
        raise ImproperlyConfigured(
            f"the setting AQWORKER must be a dict, not {type(given).__name__}"
        )
    known = [*_OWN_KEYS, *(each.name for each in fields(Settings))]
    entries: dict[str, object] = {}
    for typed, value in given.items():
        key = _SHORT_KEYS.get(_normalized(typed), _normalized(typed))
        if key not in known:
            meant = key.removeprefix("celery_").removeprefix("aqworker_")
            hint = names.suggestion(_FROM_CELERY.get(meant, meant).upper(), map(str.upper, known))
            raise ImproperlyConfigured(f"AQWORKER[{typed!r}] is not a setting.{hint}")
        if key in entries:
            raise ImproperlyConfigured(f"AQWORKER gives {key.upper()} twice. Remove {typed!r}")
        entries[key] = value
    return entries


def _normalized(key: object) -> str:
    return str(key).strip().lower()


def _label(key: str) -> str:
    return f"AQWORKER[{key.upper()!r}]"


def _read(key: str, reader: Callable[[object], T], value: object) -> T:
    return read(_label(key), reader, value, ImproperlyConfigured)


def _reference(value: object) -> str:
    if isinstance(value, str) and re.fullmatch(r"\w[\w.]*(:\w+)?", path := text.unquoted(value)):
        return path
    raise ValueError('must be text that names an App, such as "shop.queue:app"')
