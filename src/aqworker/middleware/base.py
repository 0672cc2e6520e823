"""The seam around enqueueing and around running."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from aqworker.context import CurrentJob


class NewJob(NamedTuple):
    """A job that is about to be enqueued."""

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
    """Subclass this for `app.add_middleware`. Each method is a plain generator that yields once.

    An error before the `yield` fails the enqueue or the attempt. One after it is only logged, and
    catching the error that the `yield` raises does not undo it.
    """

    def around_enqueue(self, enqueueing: Enqueueing) -> Iterator[None]:
        """The `yield` returns when the broker or a `deferred` block has the jobs, or raises."""
        yield

    def around_run(self, job: CurrentJob) -> Iterator[None]:
        """The `yield` is one attempt, in the process and thread that run the task.

        Raise RetryLater or Reject, before or after it, to steer the job as its task could.
        """
        yield
