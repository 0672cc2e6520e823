"""Whose arguments a listing hides, besides those of jobs that are marked as hidden."""

from collections.abc import Callable, Container
from typing import NamedTuple

from aqworker.formats.message import Message
from aqworker.formats.records import Record


class Secrecy(NamedTuple):
    is_hidden: Callable[[str], bool]
    """Tells whether a task is known to hide its arguments."""
    confirmed: Container[str] | None = None
    """The tasks that are known to hide nothing. If given, a job that cannot say must be of one."""

    def hides(self, job: Message | Record) -> bool:
        if self.is_hidden(job.task):
            return True
        return self.confirmed is not None and _cannot_say(job) and job.task not in self.confirmed


def _cannot_say(job: Message | Record) -> bool:
    """A sender by name does not know the task, and the first release's records have no mark."""
    return job.by_name or (isinstance(job, Record) and job.sent is None and not job.args)
