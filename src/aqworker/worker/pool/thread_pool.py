"""Pools that run plain functions inside the worker's own process."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, TypeVar

from aqworker.runtime import green

T = TypeVar("T")


class Pool(ABC):
    """Subclass this for `--pool module:Class`. The worker never has more calls in it than its size.

    The worker cannot stop a call, so time limits and `terminate` do not apply in such a pool.
    """

    fixed_size: ClassVar[int | None] = None
    """Set this if the pool can have only one size."""

    def __init__(self, size: int) -> None:
        self.size = size
        """The most calls that the worker has in the pool at once."""

    async def start(self) -> None:  # noqa: B027
        """Called once, before any `run`."""

    @abstractmethod
    async def run(self, call: Callable[[], T]) -> T:
        """Make the call off the event loop, and return what it returns. It does not raise."""

    def resize(self, size: int) -> None:
        """Called when autoscaling or a control command changes the size."""
        self.size = size

    async def close(self) -> None:  # noqa: B027
        """Called once, at shutdown."""


class ThreadPool(Pool):
    """A thread for each task that is running."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        kind = green.RealThreads if green.is_patched() else ThreadPoolExecutor
        self._threads = kind(self.fixed_size or 2**16, "aqworker-task")

    async def run(self, call: Callable[[], T]) -> T:
        """Make the call in a thread, and return what it returns."""
        return await asyncio.wrap_future(self._threads.submit(call))

    async def close(self) -> None:
        """Let idle threads end, without waiting for the busy ones."""
        self._threads.shutdown(wait=False, cancel_futures=True)


class SoloPool(ThreadPool):
    """One thread beside the event loop."""

    fixed_size = 1
