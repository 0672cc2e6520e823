"""Counting the outbox's rows in the background, for a worker's metrics."""

import asyncio
import time
from typing import NoReturn

from aqworker.drivers.outbox import Backlog, Outbox
from aqworker.errors import AqworkerError

_SHORTEST_PAUSE = 2.0
_LONGEST_PAUSE = 30.0
_SHARE = 0.02
"""Every worker counts, so each gives that at most this share of its time."""


class BacklogCounter:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self.latest: dict[str, Backlog] | None = None
        """Each queue's backlog. None while the outbox cannot be read."""

    async def run(self) -> NoReturn:
        while True:
            began = time.monotonic()
            try:
                self.latest = await self._outbox.backlog()
            except AqworkerError:
                self.latest = None
            cost = time.monotonic() - began
            await asyncio.sleep(min(max(_SHORTEST_PAUSE, cost / _SHARE), _LONGEST_PAUSE))
