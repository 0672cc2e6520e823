"""One of Django's DATABASES, as a URL."""

import functools
import re
import sys
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, urlencode

from django.db import DEFAULT_DB_ALIAS, connections

from aqworker.config import readers
from aqworker.errors import ImproperlyConfigured, read

_DJANGO_ONLY_OPTIONS = frozenset(
    (
        *("assume_role", "isolation_level", "pool", "server_side_binding"),
        *("context", "cursor_factory", "connection_factory", "prepare_threshold"),
    )
)
"""The OPTIONS that do not say how to connect."""
_LIBPQ_NAMES = {
    "NAME": "dbname",
    "USER": "user",
    "PASSWORD": "password",
    "HOST": "host",
    "PORT": "port",
}

guarded_names: dict[str, str] = {}
"""Each alias's real database name. Tests are kept from it, unless they connect to it themselves."""


@dataclass(frozen=True)
class DatabaseUrl:
    """Stands for the URL that a database has at the moment, since a test runner renames it."""

    alias: str

    @classmethod
    def of(cls, value: object) -> Self:
        alias = DEFAULT_DB_ALIAS if value is True else str(value).strip()
        if alias not in connections:
            raise ValueError(f"must be one of DATABASES: {', '.join(map(repr, connections))}")
        if (vendor := connections.create_connection(alias).vendor) != "postgresql":
            raise ValueError(
                f"needs PostgreSQL, and the database {alias!r} is {vendor}. "
                "Remove it, and give BROKER_URL or use the default SQLite file"
            )
        return cls(alias)

    def __str__(self) -> str:
        database = connections.settings[self.alias]
        options = {k: v for k, v in database["OPTIONS"].items() if k not in _DJANGO_ONLY_OPTIONS}
        options |= {name: database[key] for key, name in _LIBPQ_NAMES.items() if database[key]}
        if _is_testing() and str(database["NAME"]) == guarded_names.get(self.alias):
            options["dbname"] = database["TEST"]["NAME"] or f"test_{database['NAME']}"
        if role := database["OPTIONS"].get("assume_role"):
            escaped = re.sub(r"([\\ ])", r"\\\1", role)
            options["options"] = f"{options.get('options', '')} -c role={escaped}".lstrip()
        return _url(self.alias, *((k, str(v)) for k, v in options.items() if v is not None))


def note_use(alias: str) -> None:
    if _is_testing():
        guarded_names.pop(alias, None)


def _is_testing() -> bool:
    """Whether Django's test environment is set up, which holds even if it made no database."""
    utils = sys.modules.get("django.test.utils")
    return hasattr(getattr(utils, "_TestState", None), "saved_data")


@functools.lru_cache(maxsize=8)  # every enqueue asks
def _url(alias: str, *parameters: tuple[str, str]) -> str:
    url = f"postgresql://?{urlencode(parameters, quote_via=quote)}"
    return read(f"DATABASES[{alias!r}], as a URL,", readers.outbox_url, url, ImproperlyConfigured)
