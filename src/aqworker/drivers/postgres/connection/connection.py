"""What the broker, the store and the outbox on one database share."""

import asyncio
from collections.abc import Callable

from aqworker.config.urls import Url
from aqworker.drivers.postgres.connection.dialer import Dialer
from aqworker.drivers.postgres.connection.doorbell import Doorbell
from aqworker.drivers.postgres.connection.pool import Pool

_POLL_INTERVAL, _POLL_INTERVAL_WITH_RINGS = 0.1, 1.0


class PostgresConnection(Pool):
    """A pool for statements, and a namespace's doorbell."""

    def __init__(self, url: Url, namespace: str, timeout: float) -> None:
        super().__init__(Dialer(url, timeout))
        self.namespace = namespace
        self._doorbell = Doorbell(self, namespace)

    def ring(self, topic: str) -> None:
        """Wake a topic's watchers in every process, soon. Call it after a change has committed."""
        self._doorbell.ring(topic)

    def watch(self, topic: str, event: asyncio.Event) -> Callable[[], None]:
        """Set `event` when a topic is rung, until the returned function is called.

        A ring can be lost, so a watcher also looks every `poll_interval` seconds. The event is also
        set whenever that interval changes.
        """
        return self._doorbell.watch(topic, event)

    @property
    def poll_interval(self) -> float:
        """Short while rings cannot be heard, as behind a pooler, and longer while they can."""
        return _POLL_INTERVAL_WITH_RINGS if self._doorbell.is_heard else _POLL_INTERVAL

    async def close(self) -> None:
        try:
            await self._doorbell.close()
        finally:
            await super().close()
