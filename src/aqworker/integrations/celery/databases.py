"""Celery's result backends that are databases. Nothing here imports their optional libraries."""

import contextlib
import sys
from typing import Any


def is_sqlalchemy(backend: object) -> bool:
    return _is_from("celery.backends.database", backend)


def is_django(backend: object) -> bool:
    """Whether it is `django-db`, of django-celery-results."""
    return _is_from("django_celery_results.backends.database", backend)


def release_django_connections(*, are_needed_soon: bool = False) -> None:
    """Do for this thread what Django does after a request, since nothing else would."""
    for each in _django_connections():
        if not are_needed_soon or getattr(each, "pool", None):
            with contextlib.suppress(Exception):  # the check below finds a broken one
                each.close_if_unusable_or_obsolete()
        each.health_check_enabled, each.health_check_done = True, False


def close_django_connections() -> None:
    """Close this thread's. They open again when they are next needed."""
    for each in _django_connections():
        with contextlib.suppress(Exception):  # it is gone in any case
            each.close()


def _django_connections() -> list[Any]:
    if "django.db" not in sys.modules or not sys.modules["django.conf"].settings.configured:
        return []
    return list(sys.modules["django.db"].connections.all(initialized_only=True))


def _is_from(module: str, backend: object) -> bool:
    return any(each.__module__ == module for each in type(backend).__mro__)
