"""Serving a Celery app beside Celery's own workers, and calling its tasks."""

from aqworker.integrations.celery.bridge import CeleryBridge
from aqworker.integrations.celery.calling.client import CeleryClient, CeleryTask
from aqworker.integrations.celery.calling.handles import CeleryJob
from aqworker.integrations.celery.calling.options import CeleryOptions

__all__ = ["CeleryBridge", "CeleryClient", "CeleryJob", "CeleryOptions", "CeleryTask"]
