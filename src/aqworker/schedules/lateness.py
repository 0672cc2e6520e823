"""Noticing an `app.schedule` that no scheduler will ever see.

A scheduler knows the declarations that its own process has made by the time that it starts. Any
process may yet start one, and `beat` imports the same modules and calls the same factory. So a
declaration is refused only where none of that can save it.
"""

import logging

from aqworker.client import Client
from aqworker.config import origins
from aqworker.context import running_job
from aqworker.errors import ImproperlyConfigured

logger = logging.getLogger("aqworker")

HOLDER = "a scheduler"
"""What a running scheduler holds the app's settings as."""

_ADVICE = "To add or change a schedule at run time, use `await app.schedules.save(...)`"


class Lateness:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._is_made_on_demand = _occasion() is not None
        """If so, a task or a request has called the app's factory, and its declarations are due."""

    def check(self, name: str, is_declared: bool) -> None:
        is_importing = origins.is_importing()
        if is_importing and is_declared:  # its module is being reloaded
            return
        if self._client.settings._is_held_by(HOLDER):
            raise _never_fires(name, "after the scheduler had started")
        if is_importing:
            return
        if not self._is_made_on_demand and (occasion := _occasion()):
            raise _never_fires(name, f"{occasion}, where no scheduler can see it")
        if self._client.has_been_used:
            logger.warning(
                "the schedule %r was declared while the app was in use, so only a scheduler that "
                "this process starts later will send it. %s",
                name,
                _ADVICE,
            )


def _occasion() -> str | None:
    if (job := running_job.get()) is not None:
        return f"in the task {job.task}"
    return "in a web request" if origins.is_serving_request() else None


def _never_fires(name: str, when: str) -> ImproperlyConfigured:
    return ImproperlyConfigured(
        f"the schedule {name!r} would never fire, since app.schedule was called {when}. {_ADVICE}"
    )
