"""One listener's share of the events."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import deque
from typing import Self

from aqworker.config.settings import Settings
from aqworker.control.caller import Audience, Caller
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Member
from aqworker.drivers.subscriptions import Alarm, AwaitedListener
from aqworker.errors import AqworkerError
from aqworker.formats import event_batch
from aqworker.formats.event_batch import Event
from aqworker.formats.message import Undecodable, encode
from aqworker.runtime.timing import spawn, stop

logger = logging.getLogger("aqworker")

MAX_WAITING_BYTES = 16 * 2**20

_REMINDER_INTERVAL = 1.0


class Subscription(AwaitedListener):
    """An async iterator of events, each a dict. Get one from `app.events.subscribe()`.

    Enter it with `async with` before you iterate. If the broker goes down, the subscription waits
    and resumes by itself, and misses the events in between. It has its own connections, so a flood
    of events does not delay the app's other work.
    """

    def __init__(
        self, settings: Settings, types: frozenset[str] | None, wakeup: bool, enable: bool
    ) -> None:
        super().__init__()
        self.dropped = 0
        """How many events were dropped because more than 16 MiB of them were waiting to be read."""
        self._settings = settings
        self._types = types
        self._wakeup = wakeup
        self._enable = enable
        self._waiting: deque[tuple[bytes, float]] = deque()
        self._waiting_bytes = 0
        self._ready: deque[Event] = deque()
        self._changed = asyncio.Event()
        self._unwatched = asyncio.Event()
        self._cleanup: contextlib.AsyncExitStack | None = None

    async def __aenter__(self) -> Self:
        """Return once events will arrive, and workers have answered any wake-up."""
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.enter_context(self._settings._held_by("a subscription or monitor"))
            backend = Backend(self._settings, broadcast_backlog=MAX_WAITING_BYTES)
            cleanup.push_async_callback(backend.close)
            broker = backend.broker
            if self._enable:
                await broker.join(event_batch.MONITORS, Member(secrets.token_hex(8), "monitor"))
                cleanup.callback(broker.subscribe(event_batch.MONITORS, Alarm()))
            cleanup.callback(broker.subscribe(event_batch.TOPIC, self))
            await self.until_listening(2 * self._settings.broker_connection_timeout)
            caller = Caller(broker, self._settings)
            if self._wakeup:
                await caller.ask("heartbeat", {}, Audience())
            if self._enable:
                cleanup.push_async_callback(stop, spawn(self._remind(caller)))
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        cleanup, self._cleanup = self._cleanup, None
        self._changed.set()
        if cleanup is not None:
            await cleanup.aclose()

    def __aiter__(self) -> Self:
        if self._cleanup is None:
            raise RuntimeError("write: async with app.events.subscribe() as events")
        return self

    async def __anext__(self) -> Event:
        while not self._ready:
            await asyncio.sleep(0)  # a long backlog must not starve the loop
            if self._waiting:
                self._unpack()
            elif self._cleanup is None:
                raise StopAsyncIteration
            else:
                self._changed.clear()
                await self._changed.wait()
        return self._ready.popleft()

    def on_message(self, body: bytes) -> None:
        if self._enable and b'"watched":false' in body:
            self._unwatched.set()
        if self._types is not None:
            wanted = [each for each in _decode(body) if str(each.get("type")) in self._types]
            if not wanted:
                return
            body = encode(event_batch.EventBatch(event_batch.VERSION, wanted))
        # Kept as they came, since dicts would take several times the memory.
        self._waiting.append((body, time.time()))
        self._waiting_bytes += len(body)
        while self._waiting_bytes > MAX_WAITING_BYTES:
            self.dropped += len(_decode(self._take()[0]))
        self._changed.set()

    def _take(self) -> tuple[bytes, float]:
        self._waiting_bytes -= len(self._waiting[0][0])
        return self._waiting.popleft()

    def _unpack(self) -> None:
        body, received = self._take()
        for event in _decode(body):
            event["local_received"] = received
            self._ready.append(event)

    async def _remind(self, caller: Caller) -> None:
        """A worker that looked at the roster during a gap believes that nobody is watching."""
        while await self._unwatched.wait():
            await asyncio.sleep(_REMINDER_INTERVAL)
            self._unwatched.clear()
            with contextlib.suppress(AqworkerError):
                await caller.tell("heartbeat", {}, Audience())


def _decode(body: bytes) -> list[Event]:
    try:
        return event_batch.decode_batch(body).events
    except Undecodable as error:
        logger.warning("ignored a message among the events, because %.300s", error)
        return []
