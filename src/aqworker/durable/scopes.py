"""Where in a durable task the current asyncio task is."""

from contextvars import ContextVar
from typing import NamedTuple


class Scope(NamedTuple):
    """A stretch of a task's code. It has the same name whenever the task is replayed."""

    name: str
    """The step whose function is running, or else the last one that this code has awaited."""
    inside: bool


START = Scope("", inside=False)

current_scope: ContextVar[Scope] = ContextVar("aqworker_scope", default=START)
