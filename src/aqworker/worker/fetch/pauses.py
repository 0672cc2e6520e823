"""Which queues a worker knows to be paused. The store decides, and a broadcast is only quicker."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NoReturn

from aqworker.control import pausing
from aqworker.drivers.store import Store
from aqworker.errors import BrokerUnavailable
from aqworker.runtime.batching import Batcher


class Pauses:
    def __init__(self, store: Store) -> None:
        self.queues: frozenset[str] = frozenset()
        self.on_change: Callable[[], None] = lambda: None
        self._store = store
        self._heard_during_read: set[str] = set()
        # One read at a time, so that an older answer never replaces a newer one.
        self._reads: Batcher[None, None] = Batcher(self._read)

    def add(self, queue: str) -> None:
        """Obey a broadcast at once, even if this worker cannot reach the store."""
        self._heard_during_read.add(queue)
        self._set(self.queues | {queue})

    async def refresh(self) -> None:
        """Return once `queues` shows every change that was stored before this call."""
        await self._reads.submit(None)

    async def run(self) -> NoReturn:
        """Notice the changes that were stored, but whose broadcast was never sent."""
        while True:
            await asyncio.sleep(pausing.REREAD_INTERVAL)
            with contextlib.suppress(BrokerUnavailable):
                await self.refresh()

    async def close(self) -> None:
        await self._reads.close()

    async def _read(self, requests: list[None]) -> list[None]:
        self._heard_during_read.clear()
        stored = await self._store.paused_queues()
        self._set(frozenset(stored | self._heard_during_read))
        return requests

    def _set(self, queues: frozenset[str]) -> None:
        if queues != self.queues:
            self.queues = queues
            self.on_change()
