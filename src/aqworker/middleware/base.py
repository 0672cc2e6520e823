"""The seam around enqueueing and around running."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from aqworker.context import CurrentJob


class NewJob(NamedTuple):
    id: str
    task: str
    queue: str


@dataclass(frozen=True, slots=True)
class Enqueueing:
    """One call of `enqueue` or `enqueue_many`, or one tick of a schedule."""

    jobs: Sequence[NewJob]
    """For a workflow, the steps that start at once."""
    headers: dict[str, str] = field(default_factory=dict)
    """What is put here travels with the jobs, their retries and their workflows' later steps."""


class Middleware:
    """Each method returns a context manager, so one class serves coroutines and the pool alike."""

    def around_enqueue(self, enqueueing: Enqueueing) -> AbstractContextManager[object]:
        """The block ends when the broker has the jobs, or with the error."""
        return nullcontext()

    def around_run(self, job: CurrentJob) -> AbstractContextManager[object]:
        """The block is one attempt, in the process and thread that run the task."""
        return nullcontext()
