"""Connects to PostgreSQL, and makes the broker, the store and the outbox that share it."""

import logging
from dataclasses import dataclass

from aqworker.drivers.broker import Broker
from aqworker.drivers.driver import BaseDriver
from aqworker.drivers.postgres.broker.broker import PostgresBroker
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.postgres.connection.risks import risks
from aqworker.drivers.postgres.connection.writes import Writes
from aqworker.drivers.postgres.leases import PostgresLeases
from aqworker.drivers.postgres.old_snapshots import report_old_snapshots
from aqworker.drivers.postgres.outbox.outbox import PostgresOutbox
from aqworker.drivers.postgres.store.store import PostgresStore
from aqworker.drivers.postgres.sweeper import Sweeper
from aqworker.drivers.store import Store
from aqworker.runtime.timing import spawn, stop

logger = logging.getLogger("aqworker")


@dataclass
class Driver(BaseDriver):
    def __post_init__(self) -> None:
        settings = self.settings
        timeout = settings.broker_connection_timeout
        self._postgres = PostgresConnection(self.url, settings.namespace, timeout)
        self.cleanup.push_async_callback(self._postgres.close)
        self._writes = Writes(self._postgres)
        self.cleanup.push_async_callback(self._writes.close)
        self._leases = PostgresLeases(self._postgres, settings.worker_lease)
        self.cleanup.push_async_callback(self._leases.close)
        self._sweeper = Sweeper(self._postgres)
        self.cleanup.push_async_callback(self._sweeper.close)

    def broker(self, backlog: int | None) -> Broker:
        return PostgresBroker(self._postgres, self._writes, self._leases, self.settings)

    def store(self, durable: bool) -> Store:
        return PostgresStore(self._postgres, self._writes, self._leases)

    async def check_server(self) -> None:
        for risk in await risks(self._postgres):
            logger.warning("%s %s", self.url, risk)
        # Every worker comes here, whatever it uses the database for.
        self._sweeper.start()
        self.cleanup.push_async_callback(stop, spawn(report_old_snapshots(self._postgres)))

    def outbox(self, direct: bool) -> PostgresOutbox:
        outbox = PostgresOutbox(self._postgres, direct)
        self.cleanup.push_async_callback(outbox.close)
        return outbox
