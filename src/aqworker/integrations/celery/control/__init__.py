"""Obeying Celery's remote control: `celery inspect` and `control`, `app.control`, and Flower."""

from aqworker.integrations.celery.control.mailbox import Mailbox

__all__ = ["Mailbox"]
