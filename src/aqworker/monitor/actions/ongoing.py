"""Actions that may take longer than a browser or a proxy waits for an answer."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from aqworker.runtime.timing import mark_retrieved, spawn, stop

ANSWER_WITHIN = 15.0

_MAX_ENDED = 100


class OngoingActions:
    """Each has a subject, such as a job's id, and a name, such as "Revoking"."""

    def __init__(self) -> None:
        self._tasks: dict[tuple[str, str], asyncio.Task[str]] = {}

    async def run(
        self, subject: str, name: str, action: Callable[[], Coroutine[Any, Any, str]]
    ) -> str:
        """Return the action's report, or else say that it goes on. A repeated request joins it."""
        ended = [key for key, task in self._tasks.items() if task.done()]
        for key in {*ended[:-_MAX_ENDED], *(key for key in ended if key[0] == subject)}:
            del self._tasks[key]
        if (task := self._tasks.get(key := (subject, name))) is None:
            task = self._tasks[key] = spawn(action())
            task.add_done_callback(mark_retrieved)
        await asyncio.wait([task], timeout=ANSWER_WITHIN)
        if not task.done():
            return _report(name, task)
        self._tasks.pop(key, None)
        return task.result()

    def reports(self, subject: str) -> Iterator[str]:
        """Say what is under way, and how the actions ended that no request saw to their end."""
        return (_report(name, task) for (of, name), task in self._tasks.items() if of == subject)

    async def close(self) -> None:
        await stop(*self._tasks.values())
        self._tasks.clear()


def _report(name: str, task: asyncio.Task[str]) -> str:
    if not task.done() or task.cancelled():
        return f"{name} is under way. It goes on for as long as the dashboard runs."
    if error := task.exception():
        return f"{name} did not finish: {error}"
    return task.result()
