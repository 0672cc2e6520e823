"""What a driver provides.

A driver is a folder here whose `driver.py` has a class `Driver`. To add one, write that folder and
list its URL schemes in config/urls.py.
"""

import contextlib
import importlib
from abc import ABC, abstractmethod
from dataclasses import dataclass

from aqworker.config.settings import Settings
from aqworker.config.urls import Url
from aqworker.drivers.broker import Broker
from aqworker.drivers.outbox import Outbox
from aqworker.drivers.store import Store


@dataclass
class BaseDriver(ABC):
    """One server or cluster, with whatever a broker and a store on it share."""

    url: Url
    settings: Settings
    cleanup: contextlib.AsyncExitStack

    @abstractmethod
    def broker(self, backlog: int | None) -> Broker:
        """RabbitMQ drops broadcasts rather than keep more than `backlog` bytes for a listener."""

    @abstractmethod
    def store(self, durable: bool) -> Store:
        """With `durable`, a write counts only once a failover cannot lose it."""

    def outbox(self, direct: bool) -> Outbox:
        """For a URL that `has_outbox`. With `direct`, it is the broker and the store as well."""
        raise NotImplementedError

    async def check_server(self) -> None:  # noqa: B027 (most servers never evict)
        """Raise ImproperlyConfigured if the server is too old, or may discard what it has taken."""


def load_driver(url: Url) -> type[BaseDriver]:
    """Import a driver, and with it its client library, only now that its URL is used."""
    driver: type[BaseDriver] = importlib.import_module(f"{__package__}.{url.driver}.driver").Driver
    return driver
