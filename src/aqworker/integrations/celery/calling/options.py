"""The options of a call to Celery. They are written and checked as aqworker's own are."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypedDict
from uuid import UUID

from aqworker.client.options import NO_OPTIONS
from aqworker.config import names, units
from aqworker.context import running_job
from aqworker.errors import InvalidArgument

_HIGHEST_PRIORITY = 255


class CeleryOptions(TypedDict, total=False):
    """The options of a call to Celery. For any other, send a signature that has it set."""

    countdown: units.Duration | None
    """Wait this long before running."""
    eta: datetime | str | None
    """Run at this time: a datetime or ISO 8601 text, with a zone."""
    expires: units.Duration | datetime | None
    """Do not start after this time, or this long after the call."""
    queue: str | None
    """Use this Celery queue instead of the one that the task or the Celery app's routes name."""
    priority: int | None
    """Celery's priority. On Redis 0 goes first, and on RabbitMQ it goes last."""
    id: str | UUID | int | None
    """Give the task this id. Celery does not check whether it is in use."""


def for_celery(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of `apply_async`. Raises InvalidArgument for a bad option."""
    known = CeleryOptions.__annotations__
    for name in given.keys() - known.keys():
        hint = names.suggestion("id" if name == "task_id" else name, known)
        raise InvalidArgument(f"{name!r} is not an option of a call to Celery.{hint}")
    priority = given.get("priority")
    if priority is not None and not (
        names.is_integer(priority) and 0 <= int(priority) <= _HIGHEST_PRIORITY
    ):
        raise InvalidArgument(
            f"the option 'priority' must be a whole number from 0 to {_HIGHEST_PRIORITY}, "
            f"not {priority!r:.80}"
        )
    checked = NO_OPTIONS.merged({**given, "priority": None})
    options = {
        "countdown": checked.countdown,
        "eta": checked.eta,
        "expires": checked.expires,
        "queue": checked.queue,
        "task_id": checked.id,
        "priority": None if priority is None else int(priority),
    }
    return {name: value for name, value in options.items() if value is not None}


def lineage() -> dict[str, str]:
    """Return the options that make a Celery task a child of the running job."""
    job = running_job.get()
    return {"parent_id": job.id, "root_id": job.root_id} if job else {}
