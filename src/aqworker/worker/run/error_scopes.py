"""Keeping what one job tells an error reporter out of the reports of other jobs."""

import contextlib
import sys
from collections.abc import Iterator

from aqworker.formats.message import Message
from aqworker.runtime import blocks


def are_needed() -> bool:
    """Return whether the app uses Sentry. Nothing here ever imports it."""
    return "sentry_sdk" in sys.modules and hasattr(sys.modules["sentry_sdk"], "isolation_scope")


@blocks.contextmanager
def scope_for(job: Message) -> Iterator[None]:
    """Give a job its own tags, user and breadcrumbs.

    A job has its own context variables, but Sentry's variable holds one object that all of them
    would share, and change.
    """
    if not are_needed():
        yield
        return
    # Closing shows Sentry's block no exception, to which contextlib would assign.
    with contextlib.closing(contextlib.ExitStack()) as stack:
        scope = stack.enter_context(sys.modules["sentry_sdk"].isolation_scope())
        scope.clear_breadcrumbs()
        scope.set_tag("task_name", job.task)
        scope.set_tag("task_id", job.id)
        yield
