"""Code that runs around every enqueue and every task."""

from aqworker.middleware.base import Enqueueing, Middleware, NewJob
from aqworker.plugins import require_extra
from aqworker.settings import Settings

__all__ = ["Enqueueing", "Middleware", "NewJob", "load"]


def load(settings: Settings) -> Middleware | None:
    """Return None where there is none, so that it costs nothing per task."""
    if not settings.tracing:
        return None
    require_extra("otel", "the setting tracing", "opentelemetry")
    from aqworker.middleware.tracing import Tracing

    return Tracing()
