"""A broker, its store and its outbox, chosen by URL."""

import contextlib
import functools
import logging
from typing import ClassVar

from aqworker.config.settings import Settings
from aqworker.config.urls import Url
from aqworker.drivers.driver import load_driver
from aqworker.drivers.outbox import Outbox
from aqworker.errors import ImproperlyConfigured

logger = logging.getLogger("aqworker")

SETTINGS_OF_ONE_DRIVER = {
    "redis_min_replicas": ("redis", "Redis as the broker or the store"),
    "redis_address_remap": ("redis", "a Redis Cluster or Sentinel"),
    "control_queue_durable": ("amqp", "RabbitMQ"),
}


class Backend:
    """Belongs to the event loop on which it was made. Nothing connects until it is used."""

    forbidden: ClassVar[str | None] = None
    """Why no backend may be made in this process just now, if there is a reason."""
    stand_in_outboxes: ClassVar[dict[Url, Outbox]] = {}
    """The outbox of each open test harness, by the URL of its private broker."""

    def __init__(
        self, settings: Settings, broadcast_backlog: int | None = None, *, acks: bool = False
    ) -> None:
        """A worker `acks` on the strength of what it has stored, which must outlast a failover."""
        if self.forbidden:
            raise ImproperlyConfigured(self.forbidden)
        broker_url, store_url = settings.broker, settings.store or settings.broker
        for name, (driver, server) in SETTINGS_OF_ONE_DRIVER.items():
            if getattr(settings, name) and driver not in (broker_url.driver, store_url.driver):
                raise ImproperlyConfigured(f"{name} needs {server}")
        if settings.broker_url is None:
            _warn_of_embedded_broker(broker_url)
        self.shares_connection = settings.store == broker_url and broker_url.topology != "cluster"
        """If so, requests that are made together reach broker and store together, in order."""
        self.needs_relay = not (settings.outbox == broker_url == store_url)
        """If not, a transaction can put a plain job straight into its queue."""
        self._cleanup = contextlib.AsyncExitStack()
        self._drivers = {
            url: load_driver(url)(url, settings, self._cleanup)
            for url in dict.fromkeys([broker_url, store_url, settings.outbox or broker_url])
        }
        self.broker = self._drivers[broker_url].broker(broadcast_backlog)
        self._cleanup.push_async_callback(self.broker.close)
        self.store = self._drivers[store_url].store(durable=acks or not self.shares_connection)
        self._cleanup.push_async_callback(self.store.close)
        self.outbox = self.stand_in_outboxes.get(broker_url)
        if url := settings.outbox:
            self.outbox = self._drivers[url].outbox(direct=not self.needs_relay)

    async def connect(self) -> None:
        """Reach the servers that every task needs."""
        await self.broker.connect()
        await self.store.connect()

    async def connect_all(self) -> None:
        await self.connect()
        if self.outbox is not None:
            await self.outbox.connect()

    async def check_server(self) -> None:
        for driver in self._drivers.values():
            await driver.check_server()

    async def close(self) -> None:
        await self._cleanup.aclose()


@functools.cache  # once in each process
def _warn_of_embedded_broker(url: Url) -> None:
    logger.warning(
        "no broker URL is set, so tasks go through %s. "
        "Set broker= or AQWORKER_BROKER_URL to choose a broker",
        url.address,
    )
