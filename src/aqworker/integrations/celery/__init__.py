"""Serving a Celery app beside Celery's own workers, and calling its tasks."""

# ruff: noqa: E402 (without the extra, the imports below would fail with no advice)
from aqworker.config.plugins import require_extra

require_extra("celery", __name__, "celery")

from aqworker.integrations.celery.bridge import CeleryBridge
from aqworker.integrations.celery.calling.client import CeleryClient, CeleryTask
from aqworker.integrations.celery.calling.handles import CeleryJob
from aqworker.integrations.celery.calling.options import CeleryOptions

__all__ = ["CeleryBridge", "CeleryClient", "CeleryJob", "CeleryOptions", "CeleryTask"]
