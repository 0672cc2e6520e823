"""Background work whose errors must stop the program, rather than pass unseen."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from aqworker.runtime.batching import BatchQueue
from aqworker.runtime.timing import spawn

T = TypeVar("T")


@dataclass
class Supervisor:
    """Starts background work, and passes its errors to `on_fatal`."""

    on_fatal: Callable[[Exception], None]

    def spawn(self, service: Coroutine[Any, Any, NoReturn]) -> asyncio.Task[NoReturn]:
        """Start a service that is meant to run until it is cancelled."""
        task = spawn(service)
        task.add_done_callback(self._on_done)
        return task

    def batch_queue(self, handle: Callable[[list[T]], Awaitable[None]]) -> BatchQueue[T]:
        """Return a queue that goes on with the next batch after an error."""

        async def guarded(batch: list[T]) -> None:
            try:
                await handle(batch)
            except Exception as error:
                self.on_fatal(error)

        return BatchQueue(guarded)

    def _on_done(self, task: asyncio.Task[NoReturn]) -> None:
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self.on_fatal(error)
