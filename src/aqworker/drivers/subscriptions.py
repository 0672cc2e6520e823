"""Listening to topics across reconnections, whatever the server."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NoReturn, Protocol

from aqworker.errors import AqworkerError, BrokerUnavailable
from aqworker.runtime.timing import Backoff, Deadline, spawn, stop

Unsubscribe = Callable[[], None]


class Listener(Protocol):
    """Is told about one topic. Its methods run on the event loop, and must not block or raise."""

    def on_listening(self) -> None:
        """Messages will arrive from now on. Called again after every gap."""

    def on_message(self, body: bytes) -> None: ...

    def on_lost(self, error: AqworkerError) -> None:
        """Messages may be missed until the next `on_listening`."""


class Alarm(asyncio.Event):
    """A listener that is set whenever something was, or may have been, published."""

    def on_listening(self) -> None:
        self.set()

    def on_message(self, body: bytes) -> None:
        self.set()

    def on_lost(self, error: AqworkerError) -> None:
        pass


class OnNews:
    """A listener that calls back whenever something was, or may have been, published."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def on_listening(self) -> None:
        self._callback()

    def on_message(self, body: bytes) -> None:
        self._callback()

    def on_lost(self, error: AqworkerError) -> None:
        pass


class AwaitedListener(ABC):
    """A listener whose owner waits, before it publishes or goes on, until messages will arrive."""

    def __init__(self) -> None:
        self.error: AqworkerError | None = None
        """Why the broker cannot be heard just now. Messages from such a time are missed."""
        self._has_news = asyncio.Event()

    @property
    def is_listening(self) -> bool:
        return self._has_news.is_set() and self.error is None

    async def until_listening(self, timeout: float = math.inf) -> None:
        """Raise if the next try to subscribe fails. Earlier failures do not count."""
        if self.error is not None:
            self._has_news.clear()
        try:
            async with Deadline(timeout):
                await self._has_news.wait()
        except TimeoutError:
            raise BrokerUnavailable("the broker did not confirm a subscription") from None
        if self.error is not None:
            raise self.error

    def on_listening(self) -> None:
        self.error = None
        self._has_news.set()

    @abstractmethod
    def on_message(self, body: bytes) -> None: ...

    def on_lost(self, error: AqworkerError) -> None:
        self.error = error
        self._has_news.set()


class Subscriptions(ABC):
    """Any number of listeners on one connection, which is opened when the first one comes."""

    def __init__(self) -> None:
        self._listeners: dict[str, set[Listener]] = {}
        self._asked: set[str] = set()
        self._confirmed: set[str] = set()
        self._touched: set[str] = set()
        self._changed = asyncio.Event()
        self._this_round, self._next_round = asyncio.Event(), asyncio.Event()
        self._backoff = Backoff()
        self._task: asyncio.Task[None] | None = None

    def add(self, topic: str, listener: Listener) -> Unsubscribe:
        self._listeners.setdefault(topic, set()).add(listener)
        if topic in self._confirmed:
            listener.on_listening()
        self._touch(topic)
        if self._task is None:
            self._task = spawn(self._run())
        return lambda: self._remove(topic, listener)

    async def catch_up(self) -> None:
        """Return once the listeners have every earlier message, or have been told of a gap."""
        self._changed.set()
        await self._next_round.wait()

    async def close(self) -> None:
        await stop(self._task)
        self._lose(BrokerUnavailable("the connection was closed"))

    @abstractmethod
    async def _serve(self) -> NoReturn:
        """Connect, and go from `_take_changes` to `_end_round` again and again, until it fails."""

    def _take_changes(self) -> tuple[set[str], set[str]]:
        """Return the topics to subscribe to and those to leave. `_changed` says there are some."""
        touched, self._touched = self._touched, set()
        self._changed.clear()
        self._this_round, self._next_round = self._next_round, asyncio.Event()
        wanted = {topic for topic in touched if topic in self._listeners}
        added, removed = wanted - self._asked, (touched - wanted) & self._asked
        self._asked -= removed
        self._asked |= added
        self._confirmed -= removed
        return added, removed

    def _end_round(self) -> None:
        """The server has answered a request that was made after `_take_changes`."""
        self._this_round.set()

    def _confirm(self, topic: str) -> None:
        self._backoff.reset()
        if topic in self._asked:
            self._confirmed.add(topic)
            for listener in tuple(self._listeners.get(topic, ())):
                listener.on_listening()

    def _deliver(self, topic: str, body: bytes) -> None:
        for listener in tuple(self._listeners.get(topic, ())):
            listener.on_message(body)

    def _remove(self, topic: str, listener: Listener) -> None:
        if listeners := self._listeners.get(topic):
            listeners.discard(listener)
            if not listeners:
                del self._listeners[topic]
                self._touch(topic)

    def _touch(self, topic: str) -> None:
        self._touched.add(topic)
        self._changed.set()

    async def _run(self) -> None:
        async for _ in self._backoff:
            try:
                await self._serve()
            except AqworkerError as error:
                self._lose(error)

    def _lose(self, error: AqworkerError) -> None:
        self._asked.clear()
        self._confirmed.clear()
        self._touched = set(self._listeners)
        self._changed.set()
        for listener in [each for group in self._listeners.values() for each in group]:
            listener.on_lost(error)
        self._end_round()
        self._next_round.set()
        self._next_round = asyncio.Event()
