"""Following entries on a server that can say only that something has changed."""

import asyncio
import time
from abc import abstractmethod
from typing import NoReturn

from aqworker.drivers.subscriptions import Subscriptions, Unsubscribe


class PolledFollowers(Subscriptions):
    """Looks at the followed entries after each change, and tells the followers of changed ones."""

    @abstractmethod
    def _watch(self, event: asyncio.Event) -> Unsubscribe:
        """Set `event` whenever an entry may have changed."""

    @abstractmethod
    async def _expiries(self, ids: list[str]) -> list[float | None]:
        """Every write sets a new time of expiry, which therefore serves as an entry's version."""

    async def _until_changed(self) -> None:
        await self._changed.wait()

    async def _serve(self) -> NoReturn:
        while True:
            await self._changed.wait()
            unwatch = self._watch(self._changed)
            try:
                await self._poll_while_followed()
            finally:
                unwatch()

    async def _poll_while_followed(self) -> None:
        seen: dict[str, float | None] = {}
        while True:
            added, _ = self._take_changes()
            if not (ids := list(self._asked)):
                return
            started = time.monotonic()
            before, seen = seen, dict(zip(ids, await self._expiries(ids), strict=True))
            for id, expires in seen.items():
                if id in added:
                    self._confirm(id)
                elif expires != before[id]:
                    self._deliver(id, b"")
            # However many ids are followed, polling takes at most a third of the time.
            await asyncio.sleep(2 * (time.monotonic() - started))
            await self._until_changed()
