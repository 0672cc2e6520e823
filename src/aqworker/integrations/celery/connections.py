"""Connections to Celery's broker that open when they are needed, and reopen after an error."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Any, Self, TypeVar

from celery import Celery
from kombu import Connection

from aqworker.errors import BrokerUnavailable, ServerRefused
from aqworker.integrations.celery.outages import BROKER, as_outage, without_passwords
from aqworker.integrations.celery.threads import CallThread

T = TypeVar("T")

_TIMEOUT = 15.0
_TIMEOUT_OPTIONS = "socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout"


def transport_options(app: Celery, timeout: float = _TIMEOUT) -> dict[str, Any]:
    """Return the app's options with timeouts, since kombu waits for a silent server for ever."""
    return dict.fromkeys(_TIMEOUT_OPTIONS, timeout) | (app.conf.broker_transport_options or {})


class LazyConnection:
    """Every method blocks, and all must be called on one thread."""

    def __init__(self, new: Callable[[], Connection]) -> None:
        self._new = new
        self.current: Connection | None = None

    def open(self) -> Connection:
        """Return the connection. A new one tries each of the broker's URLs once."""
        if self.current is None:
            self.current = self._new()
            other_urls = max(len(self.current.alt) - 1, 0)
            self.current.ensure_connection(
                max_retries=other_urls, interval_start=0, interval_step=0
            )
        return self.current

    def drop(self) -> None:
        """Close the socket without the closing handshake, since the server may be silent."""
        connection, self.current = self.current, None
        if connection is not None:
            with contextlib.suppress(Exception):  # closing a broken connection can fail in any way
                # kombu makes its argument the whole process's default timeout for a moment.
                connection.collect(socket.getdefaulttimeout())

    def close(self) -> None:
        if self.current is not None:
            with contextlib.suppress(Exception):
                self.current.release()
        self.drop()


class ThreadedConnection:
    """A lazy connection on a thread of its own, for use from the event loop."""

    def __init__(self, name: str, new: Callable[[], Connection]) -> None:
        self._connection = LazyConnection(new)
        self._thread = CallThread(name)

    @classmethod
    def for_read(cls, name: str, app: Celery) -> Self:
        """Its user must call `heartbeat_check` regularly."""
        options = {
            "heartbeat": app.conf.broker_heartbeat,
            "transport_options": transport_options(app),
        }
        return cls(name, lambda: app.connection_for_read(**options))

    @classmethod
    def for_write(cls, name: str, app: Celery) -> Self:
        options = transport_options(app)
        return cls(name, lambda: app.connection_for_write(transport_options=options))

    def call(self, use: Callable[[Connection], T]) -> asyncio.Future[T]:
        """Call a function on the connection's thread. Raises BrokerUnavailable in an outage."""
        return self._thread.call(self._use, use)

    async def send(self, publish: Callable[[Connection], object]) -> None:
        """Like `call`, with a second try, since an idle connection may have ended unnoticed."""
        try:
            await self.call(publish)
        except BrokerUnavailable:
            await self.call(publish)

    async def close(self) -> None:
        await self._thread.close(self._connection.close)

    def _use(self, use: Callable[[Connection], T]) -> T:
        try:
            return use(self._connection.open())
        except Exception as error:
            if (outage := as_outage(error) or self._as_refusal(error)) is None:
                raise
            self._connection.drop()
            raise outage from None

    def _as_refusal(self, error: Exception) -> ServerRefused | None:
        used = self._connection.current
        if used is not None and isinstance(error, used.connection_errors + used.channel_errors):
            return ServerRefused(f"{BROKER} refused: {without_passwords(str(error))}")
        return None
