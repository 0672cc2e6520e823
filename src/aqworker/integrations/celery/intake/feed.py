"""A source on its own thread and connection, which is made anew after an error."""

import asyncio
import contextlib
import functools
import selectors
import socket
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import kombu
from celery import Celery
from celery.utils.quorum_queues import detect_quorum_queues

from aqworker.errors import ImproperlyConfigured, ServerRefused
from aqworker.integrations.celery.connections import ThreadedConnection
from aqworker.integrations.celery.intake.amqp_source import AmqpSource
from aqworker.integrations.celery.intake.redis_source import RedisSource
from aqworker.integrations.celery.intake.sources import MessageSource, Quotas
from aqworker.runtime.timing import mark_retrieved

P = ParamSpec("P")
T = TypeVar("T")

_LOOK_INTERVAL = 0.2
"""How soon a message is found that no socket announces, and a queue that has been resumed."""


class Feed:
    def __init__(self, celery_app: Celery) -> None:
        self.source = _source_for(celery_app)
        self._connection = ThreadedConnection.for_read("intake", celery_app)
        self._opened: kombu.Connection | None = None
        self._declared: dict[str, kombu.Queue] = {}
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._is_closed = False

    def call(
        self, method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        """Call one of the source's methods. Raises BrokerUnavailable, and can then be repeated."""
        return self._connection.call(functools.partial(self._use, lambda: method(*args, **kwargs)))

    async def declare(self, queue: kombu.Queue) -> None:
        """Declare a queue now and on each new connection. Raises ImproperlyConfigured."""
        await self.call(lambda: None)  # so that a refusal is about the queue
        try:
            await self.call(self._declare, queue)
        except ServerRefused as error:
            if error.outcome_unknown:  # the server is full, which can pass
                raise
            raise ImproperlyConfigured(f"cannot use the queue {queue.name!r}: {error}") from None

    def wait(self, quotas: Quotas) -> asyncio.Future[None]:
        """Wait a short while for a message. Other calls wait behind this one, until a `wake`."""
        return self.call(self._wait, quotas)

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # the socket is full of wake-ups, or is closed
            self._wakeup_writer.send(b"!")

    async def close(self) -> None:
        """Requeue the messages that have not been acknowledged."""
        if self._is_closed:
            return
        self._is_closed = True
        self._wakeup_writer.close()  # which ends any wait
        try:
            if self._opened is not None:
                self.call(self.source.requeue_unacked).add_done_callback(mark_retrieved)
            await self._connection.close()
        finally:
            self.source.close()
            self._wakeup_reader.close()

    def _use(self, work: Callable[[], T], connection: kombu.Connection) -> T:
        try:
            if self._opened is not connection:
                self._opened = connection
                self.source.open(connection)
                for queue in self._declared.values():
                    self.source.declare(queue)
            return work()
        except Exception:
            self._opened = None
            self.source.close()
            raise

    def _declare(self, queue: kombu.Queue) -> None:
        self.source.declare(queue)
        self._declared[queue.name] = queue

    def _wait(self, quotas: Quotas) -> None:
        if (sockets := self.source.watch(quotas)) is not None:
            with selectors.DefaultSelector() as selector:
                for each in (self._wakeup_reader, *sockets):
                    selector.register(each, selectors.EVENT_READ)
                if any(
                    key.fileobj is self._wakeup_reader for key, _ in selector.select(_LOOK_INTERVAL)
                ):
                    self._wakeup_reader.recv(4096)


def _source_for(celery_app: Celery) -> MessageSource:
    with celery_app.connection_for_read() as unopened:
        driver = unopened.transport.driver_type
    if driver == "redis":
        return RedisSource()
    has_quorum_queue, _ = detect_quorum_queues(celery_app, driver)
    queue_type = celery_app.conf.broker_native_delayed_delivery_queue_type
    return AmqpSource(queue_type if has_quorum_queue else None)
