"""What Celery has said of a task, read as plain data: no exception is rebuilt."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from celery import states

from aqworker.errors import AqworkerError, ResultUnavailable, TaskFailed, TaskRevoked
from aqworker.formats.records import clip

SAFE_CONTENT = ("application/json", "application/x-msgpack")
"""Decoding these runs no code, whatever else the Celery app accepts."""


@dataclass(frozen=True, slots=True)
class TaskMeta:
    state: str = states.PENDING
    value: Any = None
    """The result, or else the exception as Celery stores it."""
    traceback: str = ""
    unavailable: str = ""
    """Why no result can be had, if that is so."""

    @classmethod
    def of(cls, stored: object) -> "TaskMeta":
        if not (isinstance(stored, Mapping) and isinstance(stored.get("status"), str)):
            return cls.unreadable("it has no status")
        return cls(stored["status"], stored.get("result"), str(stored.get("traceback") or ""))

    @classmethod
    def unreadable(cls, why: object) -> "TaskMeta":
        return cls(unavailable=f"what Celery has for it cannot be read: {clip(str(why))}")

    @property
    def is_final(self) -> bool:
        return self.state in states.READY_STATES or bool(self.unavailable)


@dataclass(eq=False)
class WatchedTask:
    """One task, whose `meta` a reading thread replaces until it is final."""

    id: str
    meta: TaskMeta = TaskMeta()

    def update(self, meta: TaskMeta) -> None:
        if not self.meta.is_final:
            self.meta = meta

    def error(self) -> AqworkerError | None:
        """Return what to raise, if the task has ended with no result."""
        meta = self.meta
        if meta.unavailable:
            return ResultUnavailable(f"job {self.id!r} has no result here: {meta.unavailable}")
        if meta.state == states.FAILURE:
            return TaskFailed(self.id, *_type_and_text(meta.value), meta.traceback)
        if meta.state == states.REVOKED:
            return TaskRevoked(f"job {self.id!r} was revoked: {_type_and_text(meta.value)[1]}")
        return None


def _type_and_text(stored: object) -> tuple[str, str]:
    """Celery keeps an exception's arguments, so word them as `str(exception)` usually does."""
    if isinstance(stored, BaseException):  # from a task that ran eagerly
        return type(stored).__name__, clip(str(stored))
    if not isinstance(stored, Mapping):
        return "Exception", clip(str(stored))
    text = stored.get("exc_message", "")
    if isinstance(text, list | tuple):
        text = tuple(text) if len(text) > 1 else "".join(map(str, text))
    return str(stored.get("exc_type", "Exception")), clip(str(text))
