"""`run --celery`. The integration is loaded by name, since nothing else may depend on it."""

import pkgutil
from collections.abc import Callable

from aqworker.cli.app_source import allow_local_imports, in_one_line
from aqworker.config.plugins import require_extra
from aqworker.errors import ImproperlyConfigured
from aqworker.worker.bridge import Bridge


def to_celery(reference: str, queues: list[str] | None, exclude: list[str]) -> Bridge:
    if not (reference := reference.strip()):
        raise ImproperlyConfigured("--celery needs a Celery app, such as proj.celery:app")
    require_extra("celery", "--celery", "celery")
    make: Callable[..., Bridge] = pkgutil.resolve_name("aqworker.integrations.celery:CeleryBridge")
    allow_local_imports()
    with in_one_line(f"--celery {reference!r}", reference.partition(":")[0]):
        return make(reference, queues, exclude=exclude)
