"""Finding a project's Celery app, and checking that a worker can serve it. Nothing connects."""

import pkgutil
import sys
from typing import Any

from celery import Celery
from celery.app.utils import find_app

from aqworker.errors import ImproperlyConfigured

_TRANSPORTS = frozenset(
    {"redis", "rediss", "redis+socket", "socket", "sentinel", "amqp", "amqps", "pyamqp"}
)


def find(reference: str) -> Celery:
    """Import an app as `celery -A` does, from `proj`, `proj.celery` or `proj.celery:app`."""
    try:
        # `find_app` would report a missing attribute as a missing module.
        found: object = pkgutil.resolve_name(reference) if ":" in reference else find_app(reference)
    except AttributeError as error:
        if error.name != "celery":
            raise
        raise ImproperlyConfigured("that module has no Celery app") from None
    if not isinstance(found, Celery):
        raise ImproperlyConfigured(
            f"that is not a Celery app, but of the type {type(found).__name__}"
        )
    return found


def module_of(reference: str) -> list[str]:
    """Return the module that `find` has imported. `proj.celery.app` is a reference too."""
    whole = reference.partition(":")[0]
    return [name for name in (whole, whole.rpartition(".")[0]) if name in sys.modules][:1]


def check_broker(celery_app: Celery) -> None:
    if not (url := celery_app.conf.broker_read_url):
        raise ImproperlyConfigured(
            "the Celery app has no broker. Set its broker_url, or CELERY_BROKER_URL"
        )
    first: Any = url if isinstance(url, str) else url[0]
    transport = str(celery_app.conf.broker_transport or first.partition("://")[0])
    if transport not in _TRANSPORTS:
        named = f"is {transport!r:.40}" if "://" in first else "has a URL with no scheme"
        raise ImproperlyConfigured(
            f"the Celery app's broker {named}, and aqworker can take from Redis and RabbitMQ only"
        )
    try:
        celery_app.connection_for_read().release()
    except ValueError:  # whose text may quote a part of the password
        raise ImproperlyConfigured(
            "the Celery app's broker URL is malformed. Check its port and its options, "
            "and that the password is percent-encoded"
        ) from None


def check_serializer(celery_app: Celery) -> None:
    """With any other, a worker would turn a whole queue into dead letters, and miss revocations."""
    if (name := celery_app.conf.task_serializer) != "json":
        raise ImproperlyConfigured(
            f"the Celery app's task_serializer is {name!r:.40}, and aqworker reads only JSON. "
            "Set it to 'json' in Celery's workers and producers first"
        )
