"""What a worker knows to be revoked, and how it comes to know after a start or a gap."""

import asyncio
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import filterfalse, islice
from pathlib import Path

from aqworker.config.settings import Settings
from aqworker.drivers.store import Store
from aqworker.errors import BrokerUnavailable, ImproperlyConfigured
from aqworker.formats import revocations
from aqworker.formats.message import Message, Undecodable
from aqworker.runtime.batching import Batcher
from aqworker.runtime.timing import wait_for_event

FRESH = 0.5
"""A caller who revokes waits longer than this before it takes a silent worker to hold nothing."""

_SHORTEST_BETWEEN_SYNCS = 1.0
_LONGEST_BETWEEN_SYNCS = 600.0
_SHORTEST_TRUST = 60.0
"""A lasting revocation must not lapse in memory only because the next sync is a little late."""

Snapshot = Callable[[], dict[str, float]]


class StateFile:
    """The file that `--statedb` names."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._saves: Batcher[Snapshot, None] = Batcher(self._save_latest)

    def __str__(self) -> str:
        return f"the state file {self._path}"

    def load(self) -> dict[str, float]:
        try:
            body = self._path.read_bytes()
            return revocations.decode_expiries(body) if body.strip() else {}
        except FileNotFoundError:
            return {}
        except (OSError, Undecodable) as error:
            raise ImproperlyConfigured(f"cannot read {self}: {error}") from None

    async def save(self, snapshot: Snapshot) -> None:
        """Return once the state, as it is now or later, is on disk."""
        await self._saves.submit(snapshot)

    async def _save_latest(self, snapshots: list[Snapshot]) -> list[None]:
        body = revocations.encode_expiries(snapshots[-1]())
        try:
            await asyncio.to_thread(self._replace, body)
        except OSError as error:
            raise ImproperlyConfigured(f"cannot write {self}: {error}") from None
        return [None] * len(snapshots)

    def _replace(self, body: bytes) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_name(f"{self._path.name}.{os.getpid()}.part")
        with draft.open("wb") as file:
            file.write(body)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)


@dataclass
class RevocationCache:
    settings: Settings
    store: Store
    state: StateFile | None
    hear_broadcasts: Callable[[], Awaitable[None]]
    refresh_pauses: Callable[[], Awaitable[None]]
    """Pauses come by the same broadcast, so whatever makes up for a gap has to read them too."""

    def __post_init__(self) -> None:
        self.in_sync = True
        """False from a gap in the broadcast until the store's revocations have been read again."""
        self.heard_at = 0.0
        """Every broadcast sent before this monotonic time has arrived, unless there was a gap."""
        self.usual_lifetime = self.settings.worker_revoke_expires
        self._capacity = self.settings.worker_revoke_max
        self._trust = max(self.usual_lifetime, _SHORTEST_TRUST)
        self._synced_at = 0.0
        self.expiries: dict[str, float] = {}
        self._lasting: dict[str, float] = {}
        """The true ends of the keys that `expiries` cuts short, in case the clock jumps."""
        self._is_loaded = False
        self._deaf = False
        self._gaps = 0
        self._sync_wanted = asyncio.Event()
        self.must_look_up = False
        """Whether the store may have revocations that are not in memory."""

    def covers(self, message: Message) -> bool:
        if not (self.expiries or self._lasting):
            return False
        return self.has_any(revocations.covering(message))

    def was_given_up(self, message: Message) -> bool:
        """Whether a caller ended the job as having no worker, while this worker was cut off."""
        return revocations.of_vanished(message.id, message.token) in self.expiries

    def covers_workflow(self, id: str) -> bool:
        return self.has_any(revocations.of_workflow(id))

    def has_any(self, keys: Iterable[str]) -> bool:
        now, expiries, lasting = time.time(), self.expiries, self._lasting
        return any(expiries.get(key, 0) > now or lasting.get(key, 0) > now for key in keys)

    async def look_up(self, messages: Sequence[Message]) -> list[bool]:
        keys = list(map(revocations.covering, messages))
        revoked = await self.store.revoked_among([key for each in keys for key in each])
        return [not revoked.isdisjoint(each) for each in keys]

    def add(self, lifetimes: Mapping[str, float]) -> None:
        now = time.time()
        for key, lifetime in lifetimes.items():
            if lifetime > self._trust:  # the store may shorten it, so it is read again
                self._lasting[key], lifetime = now + lifetime, self._trust
            self.expiries[key] = max(now + lifetime, self.expiries.pop(key, 0))

    async def let_lapse(self, running: Sequence[Message]) -> None:
        """A job that is running is not queued, so its revocation need not last long."""
        keys = [revocations.of_job(each.id, each.token) for each in running]
        await self.store.let_lapse(keys, self.usual_lifetime)

    async def save(self) -> None:
        if self.state is not None and self._is_loaded:  # or it would replace what it has not read
            await self.state.save(lambda: dict(self.expiries))

    def on_gap(self, deaf: bool) -> None:
        self._deaf = deaf
        self._gaps += 1
        self.must_look_up = True
        self.in_sync = False
        if not deaf:
            self._sync_wanted.set()

    def sync_soon(self) -> None:
        self._sync_wanted.set()

    async def catch_up(self) -> None:
        if self.in_sync:
            asked = time.monotonic()
            await self.hear_broadcasts()
            self.heard_at = max(self.heard_at, asked)

    async def covers_surely(self, message: Message) -> bool:
        """Like `covers`, but it counts a revocation that is still on its way here."""
        await self.catch_up()
        if self.in_sync:
            return self.covers(message)
        await self.refresh_pauses()  # which cancels the caller's run, if its queue is paused
        return (await self.look_up([message]))[0]

    async def load(self) -> dict[str, float]:
        """Read the state file, and return the store's revocations for the caller to `add`."""
        if self.state is not None:
            self.expiries = self.state.load() | self.expiries
        self._is_loaded = True
        return await self._sync()

    async def next_sync(self) -> dict[str, float]:
        """Wait for a gap to end or an interval to pass, and return the store's revocations."""
        interval = min(self.usual_lifetime / 3, _LONGEST_BETWEEN_SYNCS)
        await wait_for_event(self._sync_wanted, max(interval, _SHORTEST_BETWEEN_SYNCS))
        while True:
            self._sync_wanted.clear()
            try:
                return await self._sync()
            except BrokerUnavailable:
                self.must_look_up |= time.time() > self._synced_at + self._trust / 2
                await asyncio.sleep(1)

    def forget_excess(self) -> None:
        """Drop the oldest keys. Without a store to ask, keep every single-job revocation."""
        if len(self.expiries) <= self._capacity:
            return
        if self.store.keeps_records:
            spare = list(islice(self.expiries, len(self.expiries) - self._capacity))
            self.must_look_up = True
        else:
            broad = list(filterfalse(revocations.is_of_one_job, self.expiries))
            spare = broad[: max(0, len(broad) - self._capacity)]
        for key in spare:
            del self.expiries[key]
            self._lasting.pop(key, None)

    async def _sync(self) -> dict[str, float]:
        gaps, now = self._gaps, time.time()
        self.expiries = {key: end for key, end in self.expiries.items() if end > now}
        most = self._capacity + 1 if self.store.keeps_records else sys.maxsize
        await self.refresh_pauses()
        kept = await self.store.revocations(most)
        self._lasting = {}
        self.must_look_up = self._deaf or gaps != self._gaps
        self.in_sync = not self.must_look_up
        self._synced_at = now
        return dict(reversed(kept.items()))  # so the first to be forgotten are the first to end
