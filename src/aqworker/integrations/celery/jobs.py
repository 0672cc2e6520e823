"""A Celery message as an aqworker job: where the job waits, and what it keeps of the message."""

from typing import Any, TypeGuard

import kombu
from celery.app.task import Context
from kombu.utils import json
from msgspec import Raw

from aqworker.config import names
from aqworker.formats.message import Foreign, Message

SYSTEM = "celery"
PREFIX = "celery."
NO_REQUEST = Foreign(SYSTEM, Raw(b"null"))
"""For a call that `celery.map` makes. It keeps its result and its exception, and has no sender."""


def is_name(value: object) -> TypeGuard[str]:
    """Whether a value from Celery can be the id of a job or the name of a task."""
    try:
        return bool(names.name(value))
    except ValueError:
        return False


def queue_for(celery_queue: str) -> str:
    """Return the aqworker queue in which jobs from a Celery queue wait."""
    return names.key(PREFIX + celery_queue)


def shown_name(source: kombu.Queue) -> str:
    """Return the name by which people know a queue. A Broadcast's own changes with each start."""
    return getattr(source, "alias", None) or source.name


def is_private(source: kombu.Queue) -> bool:
    """Whether a queue is one worker's own, as a Broadcast is, so that its jobs must run there."""
    return source.exchange is not None and source.exchange.type == "fanout" and source.auto_delete


def queue_of(source: kombu.Queue, hostname: str) -> str:
    """Like `queue_for`, for a queue that may be private."""
    return queue_for(f"{shown_name(source)}.{hostname}" if is_private(source) else source.name)


def as_foreign(request: dict[str, Any]) -> Foreign:
    """Keep the fields of Celery's `self.request`, apart from the arguments."""
    is_passed_on = any(map(request.get, ("chain", "callbacks", "chord")))
    wants_result = is_passed_on or not request.get("ignore_result")
    # As a string, because kombu's JSON has NaN and integers that a strict parser refuses.
    return Foreign(SYSTEM, Raw(json.dumps(json.dumps(request)).encode()), wants_result)


def request_of(message: Message) -> Context | None:
    """Return what a Celery worker would have as `self.request`, if the job came from Celery."""
    if message.foreign is None or message.foreign.system != SYSTEM:
        return None
    if message.foreign.request == NO_REQUEST.request:
        return None
    return Context(fields_of(message))


def fields_of(job: Message) -> dict[str, Any]:
    """Return what `as_foreign` was given."""
    assert job.foreign is not None
    fields: dict[str, Any] = json.loads(json.loads(bytes(job.foreign.request)))
    return fields
