"""The seam around enqueueing and around running."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from aqworker.context import CurrentJob, JobInfo


class NewJob(JobInfo):
    """A job that is about to be enqueued."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Enqueueing:
    """One call of `enqueue` or `enqueue_many`, or one tick of a schedule."""

    jobs: Sequence[NewJob]
    """The jobs that are being sent. For a workflow, these are the steps that start at once."""
    headers: dict[str, str] = field(default_factory=dict)
    """Text to send with the jobs. It also reaches their retries and later workflow steps."""


class Middleware:
    """Subclass this for `app.add_middleware`. Each method is a plain generator that yields once.

    An error that a hook raises before its `yield` fails the enqueue or the attempt. An error that
    it raises afterwards is only logged. If the `yield` itself raises, the enqueue or the attempt
    has failed, even if the hook catches that error.
    """

    def around_enqueue(self, enqueueing: Enqueueing) -> Iterator[None]:
        """Wrap an enqueue. The `yield` returns once the jobs are sent, or held by `deferred`."""
        yield

    def around_run(self, job: CurrentJob) -> Iterator[None]:
        """Wrap one attempt, in the process and thread that run the task.

        `result = yield` gives what the task returned; annotate such a hook as returning
        `Generator[None, Any, None]`. A hook may raise `RetryLater` or `Reject`, before or after
        the `yield`, with the same effect as if the task had raised it.
        """
        yield
