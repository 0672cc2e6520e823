"""Where the Redis driver is entered."""

from dataclasses import dataclass

from aqworker.config import plugins
from aqworker.drivers.driver import BaseDriver
from aqworker.drivers.redis.broker.broker import RedisBroker
from aqworker.drivers.redis.connection import Dialer, connect
from aqworker.drivers.redis.connection.leases import RedisLeases
from aqworker.drivers.redis.store.store import RedisStore
from aqworker.errors import ImproperlyConfigured


@dataclass
class Driver(BaseDriver):
    def __post_init__(self) -> None:
        url, settings = self.url, self.settings
        remap = None
        if settings.redis_address_remap:
            if {settings.broker.topology, (settings.store or url).topology} == {"single"}:
                raise ImproperlyConfigured("redis_address_remap needs a Redis Cluster or Sentinel")
            remap = plugins.load("redis_address_remap", settings.redis_address_remap)
        timeout, replicas = settings.broker_connection_timeout, settings.redis_min_replicas
        self._redis = connect(Dialer(url, remap), settings.namespace, timeout, replicas)
        self.cleanup.push_async_callback(self._redis.close)
        self._leases = RedisLeases(self._redis, settings.worker_lease)
        self.cleanup.push_async_callback(self._leases.close)

    def broker(self, backlog: int | None) -> RedisBroker:
        return RedisBroker(self._redis, self._leases, self.settings)

    def store(self, durable: bool) -> RedisStore:
        return RedisStore(self._redis, self._leases, durable, self.settings.history_successes)

    async def check_server(self) -> None:
        await self._redis.check_server(self.settings.broker_allow_eviction)
