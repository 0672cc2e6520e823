"""Obeying Celery's remote control: `celery inspect` and `control`, `app.control`, and Flower."""

from aqworker.integrations.celery.control.listener import ControlListener

__all__ = ["ControlListener"]
