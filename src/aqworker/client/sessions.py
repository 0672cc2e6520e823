"""An app's connections on one event loop."""

import asyncio
import operator
import sys

from aqworker.client import default_file
from aqworker.client.producer import Producer
from aqworker.client.status_writer import StatusWriter
from aqworker.config.settings import CONNECTION_SETTINGS, Settings
from aqworker.drivers.backend import Backend
from aqworker.middleware import Stack
from aqworker.runtime.timing import spawn

_MAX_EARLIER = 8

_key_of = operator.attrgetter(*CONNECTION_SETTINGS)


class Session:
    """Connections for one set of settings. They also close when the loop cancels its tasks."""

    def __init__(self, settings: Settings) -> None:
        self.key = _key_of(settings)
        """The values of the connection settings when the session was made."""
        default_file.adopt(settings)
        self.backend = Backend(settings)
        self.status_writer = StatusWriter(self.backend, settings)
        self.producer = Producer(self.backend, settings)
        self.caller: object = None
        """Remote control's end of this session, once it has been used."""
        self.letter_readers: dict[str, object] = {}
        """What finds a job's dead letter, for each queue in which a job has been resumed."""
        self._closing = asyncio.Event()
        self._lifetime = spawn(self._close_when_asked())

    @property
    def closed(self) -> bool:
        return self._closing.is_set() or self._lifetime.done()

    @property
    def ended(self) -> bool:
        return self._lifetime.done()

    def begin_closing(self) -> None:
        self._closing.set()

    async def close(self) -> None:
        self.begin_closing()
        if not self.ended:
            await asyncio.shield(self._lifetime)

    async def _close_when_asked(self) -> None:
        try:
            await self._closing.wait()
            await self.producer.committer.flush()
        finally:
            # A loop that ends without cancelling its tasks, as IPython's does, can await no more.
            if not isinstance(sys.exception(), GeneratorExit):
                await self.producer.close()
                await self.backend.close()


class Sessions:
    """One loop's session for the present settings, and those for the last few before.

    Calls that began before a change go on in their own session, and replies still reach it.
    """

    def __init__(self, settings: Settings, middleware: Stack) -> None:
        self.users = 0
        """How many `async with app` blocks are open on this loop."""
        self._settings = settings
        self._middleware = middleware
        self._all: list[Session] = []  # the one that was used last is last

    def current(self) -> Session:
        key = _key_of(self._settings)
        if self._all and (session := self._all[-1]).key == key and not session.closed:
            return session
        self._middleware.follow(self._settings)
        live = [each for each in self._all if not each.closed]
        matching = [each for each in live if each.key == key]
        session = matching[0] if matching else Session(self._settings)
        earlier = [each for each in live if each is not session]
        for oldest in earlier[:-_MAX_EARLIER]:
            oldest.begin_closing()
        self._all = [*(each for each in self._all if not (each.ended or each is session)), session]
        return session

    def begin_closing(self) -> None:
        for session in self._all:
            session.begin_closing()

    async def close(self) -> None:
        self.begin_closing()
        for session in self._all:
            await session.close()
