"""An app's connections on one event loop."""

import asyncio

from aqworker.backend import Backend
from aqworker.client.producer import Producer
from aqworker.client.recorder import Recorder
from aqworker.client.replies import Replies
from aqworker.settings import Settings
from aqworker.timing import spawn


class Session:
    """It closes when the loop cancels its tasks."""

    def __init__(self, settings: Settings) -> None:
        self.backend = Backend(settings)
        self.recorder = Recorder(self.backend, settings)
        self._replies = Replies(self.backend.broker, 2 * settings.broker_connection_timeout)
        self.producer = Producer(self.backend, self.recorder, self._replies, settings)
        self.caller: object = None
        """Remote control's end of this session, once it has been used."""
        self.users = 0
        """How many `async with app` blocks are open on this loop."""
        self._closing = asyncio.Event()
        self._keeper = spawn(self._keep())

    @property
    def closed(self) -> bool:
        return self._keeper.done()

    def begin_closing(self) -> None:
        self._closing.set()

    async def close(self) -> None:
        self.begin_closing()
        await asyncio.shield(self._keeper)

    async def _keep(self) -> None:
        try:
            await self._closing.wait()
            await self.producer.flush()
        finally:
            self._replies.close()
            await self.producer.close()
            await self.backend.close()
