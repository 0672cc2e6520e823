"""The worker. A task's way through it: intake, triage, slots, an executor, a verdict, settler."""

from aqworker.worker.worker import Worker

__all__ = ["Worker"]
