"""Task ids and stamps, in the forms in which Celery's callers send them."""

from typing import Any

from aqworker.config import names
from aqworker.errors import InvalidArgument, read
from aqworker.integrations.celery.jobs import is_name


def read_ids(task_id: object) -> list[str]:
    """An id that no job can have is left out, so that it does not spoil a list of good ones."""
    given = task_id if isinstance(task_id, list | tuple) else [] if task_id is None else [task_id]
    ids = list(dict.fromkeys(filter(is_name, map(names.as_text, given))))
    if given and not ids:
        read("task_id", names.name, given[0])
    return ids


def read_headers(headers: object) -> dict[str, Any]:
    """Celery's command line sends `["key=value", ...]`."""
    if isinstance(headers, dict):
        return headers
    if not (isinstance(headers, list) and all(isinstance(h, str) and "=" in h for h in headers)):
        raise InvalidArgument("headers must be a dict, or a list of key=value")
    values: dict[str, list[str]] = {}
    for key, _, value in (each.partition("=") for each in headers):
        values.setdefault(key, []).append(value)
    return {key: each if len(each) > 1 else each[0] for key, each in values.items()}
