"""What a worker knows to be revoked, and how it comes to know after a start or a gap."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import NoReturn

from aqworker import revocations
from aqworker.control.caller import Audience, Caller
from aqworker.errors import BrokerUnavailable, ServerRefused
from aqworker.message import Message
from aqworker.settings import Settings
from aqworker.stores.base import Store
from aqworker.timing import wait_for_event
from aqworker.worker.state_file import StateFile

logger = logging.getLogger("aqworker")

_LONGEST_BETWEEN_SYNCS = 600.0
_SHORTEST_TRUST = 60.0
"""A lasting revocation must not lapse in memory only because the next sync is a little late."""


class Revoker:
    def __init__(
        self, settings: Settings, store: Store | None, peers: Caller, state: StateFile | None
    ) -> None:
        self._usual_lifetime = settings.worker_revoke_expires
        self._capacity = settings.worker_revoke_max
        self._store = store
        self._peers = peers
        self._state = state
        self._expiries: dict[str, float] = {}
        self._deaf = False
        self._gaps = 0
        self._sync_wanted = asyncio.Event()
        self.must_ask_store = False
        """Whether the store may have revocations that are not in memory."""
        self.on_change: Callable[[], None] = lambda: None

    def covers(self, message: Message) -> bool:
        if not (expiries := self._expiries):
            return False
        now = time.time()
        return any(expiries.get(key, 0) > now for key in revocations.covering(message))

    def covers_id(self, id: str) -> bool:
        return any(self._expiries.get(key, 0) > time.time() for key in revocations.of_workflow(id))

    async def stored_among(self, messages: Sequence[Message]) -> list[bool]:
        assert self._store is not None
        keys = list(map(revocations.covering, messages))
        revoked = await self._store.revoked_among([key for each in keys for key in each])
        return [not revoked.isdisjoint(each) for each in keys]

    def lifetimes(self) -> dict[str, float]:
        now = time.time()
        return {key: expiry - now for key, expiry in self._expiries.items() if expiry > now}

    def add(self, lifetimes: Mapping[str, float]) -> None:
        now = time.time()
        for key, lifetime in lifetimes.items():
            if self._store is not None:  # which may shorten it, so it is read again meanwhile
                lifetime = min(lifetime, max(self._usual_lifetime, _SHORTEST_TRUST))
            self._expiries[key] = max(now + lifetime, self._expiries.pop(key, 0))
        self.on_change()
        if (excess := len(self._expiries) - self._capacity) > 0:
            for key in list(islice(self._expiries, excess)):
                del self._expiries[key]
            self.must_ask_store = self._store is not None

    async def let_lapse(self, running: Sequence[Message]) -> None:
        """These are not waiting, so their revocations need not last for ever."""
        if running and self._store is not None:
            keys = [revocations.of_job(message.id, message.token) for message in running]
            await self._store.let_lapse(keys, self._usual_lifetime)

    async def save(self) -> None:
        if self._state is not None:
            await self._state.save(lambda: dict(self._expiries))

    def on_gap(self, deaf: bool) -> None:
        self._deaf = deaf
        self._gaps += 1
        self.must_ask_store = self._store is not None
        if not deaf:
            self._sync_wanted.set()

    async def load(self) -> None:
        if self._state is not None:
            now = time.time()
            self.add({key: end - now for key, end in self._state.load().items() if end > now})
        try:
            await self._sync()
        except ServerRefused as error:
            if self._store is not None:
                raise
            # A broker that is too full to pass the question on needs workers to drain it.
            logger.warning("%s. Other workers' revocations are unknown until it recovers", error)
            self._sync_wanted.set()
        await self.save()

    async def run(self) -> NoReturn:
        interval = min(self._usual_lifetime / 3, _LONGEST_BETWEEN_SYNCS)
        while True:
            after_gap = await wait_for_event(self._sync_wanted, interval)
            self._sync_wanted.clear()
            now = time.time()
            self._expiries = {key: end for key, end in self._expiries.items() if end > now}
            try:
                if after_gap or self._store is not None:
                    await self._sync()
            except BrokerUnavailable:
                await asyncio.sleep(1)
                self._sync_wanted.set()

    async def _sync(self) -> None:
        if self._store is not None:
            gaps = self._gaps
            stored = await self._store.revocations(self._capacity + 1)
            self.must_ask_store = self._deaf or gaps != self._gaps
            self.add(stored)
            return
        answers = await self._peers.ask("_revocations", {}, Audience())
        for reply in answers.replies.values():
            with contextlib.suppress(KeyError, TypeError):  # an error reply
                self.add(reply["lifetimes"])
