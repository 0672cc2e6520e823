"""Waking other processes with NOTIFY. A ring carries no data, and may be lost."""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import Callable, Iterable

from aqworker.drivers.postgres.connection.link import Link
from aqworker.drivers.postgres.connection.pool import Pool
from aqworker.drivers.postgres.connection.refusals import FAILURES
from aqworker.errors import AqworkerError
from aqworker.runtime.timing import Backoff, Deadline, spawn, stop, wait_for_event

_EVERYTHING = "*"
_MOST_TOPICS = 600
"""As many digests as fit in a notification's 8,000 bytes. Any more, and everyone is woken."""
_PAUSE_PER_RING, _LONGEST_PAUSE = 0.004, 0.025
_PING_INTERVAL = 2.0
_LINGER = 30.0
"""How long the listener's connection outlasts the last watcher."""
_LAST_RING_WITHIN = 0.5


class Doorbell:
    """One channel for a namespace. A notification names its sender, and then digests of topics."""

    def __init__(self, pool: Pool, namespace: str) -> None:
        self.is_heard = False
        """Whether other processes' rings reach this one just now."""
        self._pool = pool
        self._channel = f"aqworker_{_digest(namespace)}"
        self._sender = secrets.token_hex(6)
        self._unsent: set[str] = set()
        self._sending: set[str] = set()
        self._rings = 0
        self._watchers: dict[str, set[asyncio.Event]] = {}
        """By the digest of their topic."""
        self._ringing: asyncio.Task[None] | None = None
        self._listening: asyncio.Task[None] | None = None
        self._closed = False

    def ring(self, topic: str) -> None:
        if self._watchers:
            self._wake([_digest(topic)])
        self._rings += 1
        if len(self._unsent) <= _MOST_TOPICS:
            self._unsent.add(topic)
        if (self._ringing is None or self._ringing.done()) and not self._closed:
            self._ringing = spawn(self._ring())

    def watch(self, topic: str, event: asyncio.Event) -> Callable[[], None]:
        events = self._watchers.setdefault(digest := _digest(topic), set())
        events.add(event)
        if (self._listening is None or self._listening.done()) and not self._closed:
            self._listening = spawn(self._listen())

        def unwatch() -> None:
            events.discard(event)
            if not events and self._watchers.get(digest) is events:
                del self._watchers[digest]

        return unwatch

    async def close(self) -> None:
        """A script that enqueues and exits must not leave its task waiting for the next poll."""
        self._closed = True
        await stop(self._ringing, self._listening)
        self._unsent |= self._sending
        if self._unsent:
            with contextlib.suppress(TimeoutError):
                async with Deadline(_LAST_RING_WITHIN):
                    await self._send()

    async def _ring(self) -> None:
        """Commits that notify take turns, server-wide. So a busier sender pauses for longer."""
        while self._unsent:
            rings, self._rings = self._rings, 0
            await self._send()
            await asyncio.sleep(min(rings * _PAUSE_PER_RING, _LONGEST_PAUSE))

    async def _send(self) -> None:
        self._sending, self._unsent = self._unsent, set()
        digests = map(_digest, self._sending) if len(self._sending) <= _MOST_TOPICS else _EVERYTHING
        payload = " ".join([self._sender, *digests])
        with contextlib.suppress(AqworkerError):  # the watchers poll too
            await self._pool.fetch("SELECT pg_notify($1, $2)", self._channel, payload)
        self._sending = set()

    async def _listen(self) -> None:
        dialer, backoff = self._pool.dialer, Backoff()
        async for _ in backoff:
            # Behind a pooler LISTEN succeeds, but in a session that other clients then get.
            if dialer.is_pooled or not self._watchers:
                return
            if self._pool.is_crowded:
                continue
            with contextlib.suppress(AqworkerError, *FAILURES):
                async with Deadline(dialer.timeout):
                    link = await dialer.open()
                try:
                    if not link.is_pooled:
                        await self._listen_on(link, backoff)
                finally:
                    link.terminate()
                    self._set_heard(False)

    async def _listen_on(self, link: Link, backoff: Backoff) -> None:
        """Return when the link is lost or not needed. It can die with no sign, so ping it."""
        dialer, is_lost = self._pool.dialer, asyncio.Event()
        link.add_termination_listener(lambda _: is_lost.set())
        async with Deadline(dialer.timeout):
            await link.add_listener(self._channel, self._on_notification)
        self._set_heard(True)
        unwatched = 0.0
        while unwatched < _LINGER and not await wait_for_event(is_lost, _PING_INTERVAL):
            if self._pool.is_crowded:
                return
            if self._watchers:
                async with Deadline(dialer.timeout):
                    if await link.fetchval("SHOW transaction_read_only") == "on":
                        return  # the others now ring on another server
            unwatched = 0 if self._watchers else unwatched + _PING_INTERVAL
            backoff.reset()

    def _set_heard(self, is_heard: bool) -> None:
        """Watchers may have missed a ring, or must now poll more often."""
        if is_heard != self.is_heard:
            self.is_heard = is_heard
            self._wake(self._watchers)

    def _on_notification(self, link: object, pid: int, channel: str, payload: object) -> None:
        sender, *digests = str(payload).split(" ")
        if sender != self._sender:
            self._wake(self._watchers if _EVERYTHING in digests else digests)

    def _wake(self, digests: Iterable[str]) -> None:
        for digest in digests:
            for event in self._watchers.get(digest, ()):
                event.set()


def _digest(text: str) -> str:
    return hashlib.blake2s(text.encode(errors="surrogatepass"), digest_size=6).hexdigest()
