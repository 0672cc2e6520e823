"""Settings as they may be shown. Celery's own filter misses URLs under most names, and lists."""

import re
from collections.abc import Mapping
from typing import Any

from celery.app.utils import HIDDEN_SETTINGS  # type: ignore[attr-defined]
from kombu.utils.encoding import safe_repr

from aqworker.integrations.celery.outages import without_passwords

MASK = "*" * 8

_ALSO_HIDDEN = re.compile("DSN|CREDENTIAL|AUTH|PWD", re.IGNORECASE)
_MAX_DEPTH = 20


def censored(value: object, depth: int = 0) -> Any:
    """Return plain data, without the values of secret names or the passwords of URLs."""
    if value is None or isinstance(value, bool | int | float):
        return value
    if depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, Mapping):
        return {
            censored(str(key)): MASK if _is_secret(str(key), each) else censored(each, depth + 1)
            for key, each in value.items()
        }
    if isinstance(value, list | tuple | set | frozenset):
        return [censored(each, depth + 1) for each in value]
    text = str.__str__(value) if isinstance(value, str) else safe_repr(value)
    return without_passwords(text)


def _is_secret(name: str, value: object) -> bool:
    return value is not None and bool(HIDDEN_SETTINGS.search(name) or _ALSO_HIDDEN.search(name))
