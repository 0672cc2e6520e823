"""Deadlines, clocks, retries and background tasks for code that talks to servers."""

import asyncio
import contextlib
import contextvars
import random
from collections.abc import Awaitable, Coroutine, Sequence
from datetime import UTC, datetime
from types import TracebackType
from typing import Any, Self, TypeVar

T = TypeVar("T")

_TICK = 0.25
_SHARED_TICK = 0.05


class Deadline:
    """Like `asyncio.timeout`, but it counts only the time in which the event loop is not blocked.

    When a coroutine blocks the loop, the server's answer waits unread in the socket. A wall-clock
    timeout would blame the server, drop a healthy connection and have its tasks run twice.
    """

    __slots__ = ("_left", "_timeout", "_timer")

    def __init__(self, seconds: float) -> None:
        self._left = seconds
        self._timeout = asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._tick()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(kind, error, traceback)

    def _tick(self) -> None:
        loop = asyncio.get_running_loop()
        if self._left <= 0:
            self._timeout.reschedule(loop.time())
        else:
            self._timer = loop.call_later(min(self._left, _TICK), self._tick)
            self._left -= _TICK


class Deadlines:
    """Like `Deadline`, for many short requests. They share one timer, and can be a tick late."""

    def __init__(self) -> None:
        self._left: dict[asyncio.Timeout, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def within(self, seconds: float, work: Awaitable[T]) -> T:
        """Raises TimeoutError."""
        async with asyncio.timeout(None) as timeout:
            self._left[timeout] = seconds
            if self._timer is None:
                self._timer = asyncio.get_running_loop().call_later(_SHARED_TICK, self._tick)
            try:
                return await work
            finally:
                self._left.pop(timeout, None)

    def _tick(self) -> None:
        loop = asyncio.get_running_loop()
        for timeout, left in list(self._left.items()):
            if left > 0:
                self._left[timeout] = left - _SHARED_TICK
            else:
                del self._left[timeout]
                timeout.reschedule(loop.time())
        self._timer = loop.call_later(_SHARED_TICK, self._tick) if self._left else None


class LogicalClock:
    """A Lamport clock: each tick is later than every value that this process has seen."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0

    def tick(self, heard: int = 0) -> int:
        """Return the next value. `heard` is a value that another process has sent."""
        self.value = (self.value if self.value > heard else heard) + 1
        return self.value


def as_iso(moment: float) -> str | None:
    """Return a Unix time in ISO 8601, or None if it is out of range."""
    with contextlib.suppress(ValueError, OverflowError, OSError):
        return datetime.fromtimestamp(moment, UTC).isoformat()
    return None


class Backoff:
    """The retry loop: `async for failures in Backoff():` pauses before every try but the first.

    The pauses are short at first, and grow to about `longest` seconds.
    """

    def __init__(self, longest: float = 1.0) -> None:
        self._longest = longest
        self._tries = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> int:
        if self._tries:
            share = min(0.05 * 2 ** min(self._tries - 1, 5), 1)
            await asyncio.sleep(self._longest * share * random.uniform(0.7, 1))
        self._tries += 1
        return self._tries - 1

    def reset(self) -> None:
        """After a success: count the try in progress as the first."""
        self._tries = 1


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> bool:
    """Wait until the event is set or the time is up, and say whether it is set."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a background task with an empty context, so that no caller's variables leak in."""
    return asyncio.get_running_loop().create_task(coroutine, context=contextvars.Context())


def mark_retrieved(future: asyncio.Future[Any]) -> None:
    """A done callback for work whose caller may have gone, so that asyncio logs no error of it."""
    if not future.cancelled():
        future.exception()


async def together(work: Sequence[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but a lone coroutine costs no task."""
    return await asyncio.gather(*work) if len(work) > 1 else [await each for each in work]


async def stop(*tasks: asyncio.Task[Any] | None) -> None:
    """Cancel tasks and wait until they have ended."""
    started = [task for task in tasks if task is not None]
    for task in started:
        task.cancel()
    await asyncio.gather(*started, return_exceptions=True)
