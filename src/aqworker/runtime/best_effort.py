"""Questions whose answers help, but are not worth waiting out an outage for."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from aqworker.errors import BrokerUnavailable
from aqworker.runtime.timing import Deadline, mark_retrieved, spawn

T = TypeVar("T")

_PATIENCE = 2.0


class BestEffort:
    """While one question is overdue, no other is asked, so a silent server delays few callers."""

    def __init__(self) -> None:
        self._overdue: set[asyncio.Task[Any]] = set()

    async def ask(self, question: Callable[[], Coroutine[Any, Any, T]]) -> T | None:
        """Return None if the server is down or slow."""
        if self._overdue:
            return None
        asking = spawn(question())
        asking.add_done_callback(mark_retrieved)
        with contextlib.suppress(BrokerUnavailable, TimeoutError):
            async with Deadline(_PATIENCE):
                return await asyncio.shield(asking)
        if not asking.done():
            self._overdue.add(asking)
            asking.add_done_callback(self._overdue.discard)
        return None
