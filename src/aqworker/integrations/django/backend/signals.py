"""Sending Django's three signals, so that no receiver can change what becomes of a task.

Django's `send_robust` reports a receiver's error to a logger that by default prints nothing in
production. Its `asend_robust` always takes a thread, and loses `sys.exc_info()` on the way there.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django.dispatch import Signal
from django.tasks import signals as django_signals

from aqworker.config import callables
from aqworker.integrations.django.backend.options import TaskResult

logger = logging.getLogger("aqworker")


@dataclass(frozen=True, slots=True)
class TaskSignal:
    signal: Signal
    sender: type
    result: TaskResult
    error: BaseException | None = None
    """What receivers find in `sys.exc_info()`."""

    def send(self) -> None:
        if (error := self.error) is None:
            return self._call_receivers()
        traceback, context = error.__traceback__, error.__context__
        try:
            raise error
        except BaseException:
            error.__traceback__, error.__context__ = traceback, context
            return self._call_receivers()

    async def asend(self) -> None:
        """Django's own receivers only log. But a failure's line may be mailed to the admins."""
        plain, coroutines = self.signal._live_receivers(self.sender)
        modules = {getattr(each, "__module__", "") for each in plain}
        if self.error or modules - {django_signals.__name__}:
            await sync_to_async(self.send)()
            return
        for receiver in plain:
            with self._contained(receiver):
                self._call(receiver)
        for receiver in coroutines:
            with self._contained(receiver):
                await self._call(receiver)

    def _call_receivers(self) -> None:
        plain, coroutines = self.signal._live_receivers(self.sender)
        for receiver in plain:
            with self._contained(receiver):
                self._call(receiver)
        for receiver in coroutines:
            with self._contained(receiver):
                self._call(async_to_sync(receiver))

    def _call(self, receiver: Callable[..., Any]) -> Any:
        return receiver(signal=self.signal, sender=self.sender, task_result=self.result)

    @contextlib.contextmanager
    def _contained(self, receiver: Callable[..., object]) -> Iterator[None]:
        try:
            yield
        except Exception:
            template = "%s[%s]: the receiver %s failed, which changes nothing"
            about = self.result.task.module_path, self.result.id, callables.describe(receiver)
            logger.exception(template, *about)
