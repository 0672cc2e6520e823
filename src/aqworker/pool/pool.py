"""Keeping a number of children alive, and lending them out."""

import asyncio
import contextlib
import logging
from collections import deque

from aqworker.errors import ImproperlyConfigured
from aqworker.pool.process import Child, ChildDied, OnNote
from aqworker.timing import spawn, stop

logger = logging.getLogger("aqworker")

_EXIT_GRACE = 5.0
_RESTART_PAUSE = 2.0


class ProcessPool:
    """Children are numbered from 1, and one that ends is replaced under the same number.

    Each runs the function that `entry` names as `module:function`. It is sent `setup`, and replies
    with nothing once it is ready, or else with the reason why it cannot be.
    """

    def __init__(self, size: int, entry: str, setup: bytes, on_note: OnNote) -> None:
        self.size = size
        self._entry = entry
        self._setup = setup
        self._on_note = on_note
        self._children: dict[int, Child] = {}
        self._idle: deque[Child] = deque()
        self._available = asyncio.Event()
        self._keepers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Return when every child is ready. Raises ImproperlyConfigured if one cannot be."""
        indexes = range(1, self.size + 1)
        for failure in await asyncio.gather(*map(self._spawn, indexes), return_exceptions=True):
            if failure is not None:
                raise failure
        self._keepers = [spawn(self._keep(index)) for index in indexes]

    async def acquire(self) -> Child:
        while True:
            while self._idle:
                if (child := self._idle.popleft()).usable:
                    return child
            self._available.clear()
            await self._available.wait()

    def release(self, child: Child) -> None:
        if child.usable:
            child.on_note = self._on_note
            self._idle.append(child)
            self._available.set()

    async def close(self) -> None:
        await stop(*self._keepers)
        children = list(self._children.values())
        try:
            for child in children:
                child.dismiss() if child in self._idle else child.kill()
            await _until_ended(children, _EXIT_GRACE)
        finally:
            for child in children:
                child.kill()
        await _until_ended(children, _EXIT_GRACE)

    async def _spawn(self, index: int) -> None:
        try:
            self._children[index] = child = Child(index, self._entry, self._on_note)
            await child.connect()
            refusal = await child.ask(self._setup)
        except (ChildDied, OSError) as error:
            raise ImproperlyConfigured(f"a pool process could not start: it {error}") from None
        if refusal:
            child.kill()
            raise ImproperlyConfigured(refusal.decode())
        self.release(child)

    async def _keep(self, index: int) -> None:
        while True:
            child = self._children[index]
            await asyncio.wait([child.ended])
            with contextlib.suppress(ValueError):
                self._idle.remove(child)
            try:
                await self._spawn(index)
            except ImproperlyConfigured as error:
                logger.error("could not replace pool process %d: %s", index, error)
                await asyncio.sleep(_RESTART_PAUSE)


async def _until_ended(children: list[Child], seconds: float) -> None:
    if children:
        await asyncio.wait([child.ended for child in children], timeout=seconds)
