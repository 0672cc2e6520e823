"""The scheduler. Any number may run at once, and none needs to know of the others."""

from aqworker.scheduler.scheduler import Clock, Scheduler

__all__ = ["Clock", "Scheduler"]
