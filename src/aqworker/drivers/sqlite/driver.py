"""Opens the SQLite file, and makes the broker and the store that share it."""

from dataclasses import dataclass

from aqworker.drivers.driver import BaseDriver
from aqworker.drivers.sqlite.broker.broker import SqliteBroker
from aqworker.drivers.sqlite.connection.connection import SqliteConnection
from aqworker.drivers.sqlite.connection.leases import SqliteLeases
from aqworker.drivers.sqlite.store.store import SqliteStore


@dataclass
class Driver(BaseDriver):
    def __post_init__(self) -> None:
        self._sqlite = SqliteConnection(self.url, self.settings.broker_connection_timeout)
        self.cleanup.push_async_callback(self._sqlite.close)
        self._leases = SqliteLeases(self._sqlite, self.settings.worker_lease)
        self.cleanup.push_async_callback(self._leases.close)

    def broker(self, backlog: int | None) -> SqliteBroker:
        return SqliteBroker(self._sqlite, self._leases, self.settings)

    def store(self, durable: bool) -> SqliteStore:
        return SqliteStore(self._sqlite, self._leases, self.settings.namespace)
