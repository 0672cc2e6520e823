"""The time limits in a Celery message.

A producer sends its app's or its task's limits with every call, just as it sends a call's own. The
usual ones are treated like a worker's `task_time_limit`, and a call's own are never ignored.
"""

import logging

from celery import Celery

from aqworker.formats.message import Message
from aqworker.integrations.celery.intake.envelopes import Unreadable
from aqworker.worker.run.loaded_tasks import LoadedTask

logger = logging.getLogger("aqworker")


class TimeLimits:
    def __init__(self, celery_app: Celery) -> None:
        self._celery_app = celery_app
        self._warned_of: set[str] = set()

    def apply(self, job: Message, task: LoadedTask, hard: float | None, soft: float | None) -> None:
        """Give a job its limits. Raises Unreadable if they are its own and cannot be enforced."""
        limits = {"time_limit": hard, "soft_time_limit": soft}
        for name, seconds in limits.items():
            if not seconds:
                continue
            is_usual = seconds in self._usual(job.task, name)
            if task.stoppable and not task.spec.batch:
                if not (is_usual and getattr(task.declared.spec, name)):
                    setattr(job, name, seconds)
                continue
            how = "in batches" if task.spec.batch else "in a thread, which cannot be stopped"
            if not is_usual:
                raise Unreadable(
                    f"it has a {name}, and {job.task} runs {how}. "
                    "Send it without, or let each call run as a coroutine or in a process"
                )
            if job.task not in self._warned_of:
                self._warned_of.add(job.task)
                logger.warning("Celery's time limits do not apply to %s: it runs %s", job.task, how)

    def _usual(self, task: str, name: str) -> tuple[object, object]:
        declared = self._celery_app.tasks.get(task)
        return self._celery_app.conf[f"task_{name}"], getattr(declared, name, None)
