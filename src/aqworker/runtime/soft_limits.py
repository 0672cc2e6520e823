"""Raising SoftTimeLimitExceeded in a coroutine, wherever it is waiting."""

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator
from contextvars import ContextVar
from typing import Any

from aqworker.errors import SoftTimeLimitExceeded


class _SoftCancellation(SoftTimeLimitExceeded, asyncio.CancelledError):
    """Also a cancellation, so that the locks, queues and task groups it passes clean up."""


_SoftCancellation.__name__ = _SoftCancellation.__qualname__ = SoftTimeLimitExceeded.__name__
_SoftCancellation.__module__ = SoftTimeLimitExceeded.__module__


class SoftLimit:
    """Only a cancellation can interrupt a wait, so this cancels, and throws in the error."""

    def __init__(self, seconds: float) -> None:
        self.on_expiry: Callable[[BaseException], None] | None = None
        self.passed_earlier = False
        """Whether earlier runs of a durable job have used up the time, so that no timer is set."""
        self._seconds = seconds
        self._runner: asyncio.Task[Any] | None = None
        self._due: BaseException | None = None

    def expire(self) -> None:
        """A durable job's replay calls this too, where an earlier run has met the limit."""
        if self._runner is not None and self._due is None:
            self._due = _SoftCancellation(f"the soft time limit of {self._seconds:g} s passed")
            if self.on_expiry is not None:
                self.on_expiry(self._due)
            self._runner.cancel()

    @types.coroutine
    def around(self, coroutine: Coroutine[Any, Any, Any], ran: float) -> Generator[Any, Any, Any]:
        """Await a coroutine that has used up `ran` seconds before a suspension."""
        self._runner = runner = asyncio.current_task()
        assert runner is not None
        current_limit.set(self)
        left = self._seconds - ran
        self.passed_earlier = left <= 0
        timer = None if self.passed_earlier else runner.get_loop().call_later(left, self.expire)
        thrown: BaseException | None = None
        try:
            while True:
                try:
                    awaited = coroutine.send(None) if thrown is None else coroutine.throw(thrown)
                except StopIteration as end:
                    return end.value
                try:
                    thrown = None
                    yield awaited
                except BaseException as error:
                    thrown = error
                    if self._due and isinstance(error, asyncio.CancelledError):
                        if runner.uncancel() == 0:  # a real cancellation beside it comes first
                            thrown = self._due
                        self._due = None
        finally:
            self._runner = self._due = self.on_expiry = None
            if timer is not None:
                timer.cancel()


current_limit: ContextVar[SoftLimit | None] = ContextVar("aqworker_soft_limit", default=None)
