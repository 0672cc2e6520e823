"""The Redis Streams driver."""

from aqworker.brokers.redis.broker import RedisBroker

__all__ = ["RedisBroker"]
