"""The worker's connections to kombu's pidbox, the exchanges that carry requests and replies.

The names and declarations are those of the installed kombu, since they differ between versions.
"""

import asyncio
import functools
import json
import logging
import secrets
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar, cast

import kombu
from celery import Celery
from celery.app.control import Control
from kombu import Connection
from kombu.clocks import LamportClock

from aqworker.formats.message import Undecodable
from aqworker.formats.records import clip
from aqworker.integrations.celery.connections import ThreadedConnection
from aqworker.integrations.celery.control import requests
from aqworker.integrations.celery.control.requests import JSON, ControlRequest, Greeting
from aqworker.integrations.celery.outages import as_outage
from aqworker.runtime.timing import mark_retrieved

logger = logging.getLogger("aqworker")

T = TypeVar("T")

_READ_TIMEOUT = 0.1
"""How long the listening thread waits at a time, and so how long it can delay a shutdown."""
_NO_WAIT = 0.001
_MAX_AT_ONCE = 100
_GREETING_POLL = 0.1
_GREETING_POLLS = 80
"""Celery waits for one second. A worker that is busy takes longer, and is still worth hearing."""


class Pidbox:
    def __init__(self, app: Celery, node: str) -> None:
        self._node, self._clock = node, clock_in(app)
        # A mailbox of its own, so that its reply queue is not that of the app's own callers.
        self._mailbox = cast(Any, Control(app)).mailbox
        self.accepts_json = not {"json", JSON}.isdisjoint(app.conf.accept_content)
        """If not, as when the app wants signed messages, no request can be obeyed."""
        self._inbound = ThreadedConnection.for_read("control", app)
        self._outbound = ThreadedConnection.for_write("replies", app)
        self._subscribed: Connection | None = None
        self._arrived: list[kombu.Message] = []

    async def receive(self) -> list[ControlRequest]:
        """Return the requests that arrive within a moment. After this, later ones are heard too."""
        return await self._inbound.call(self._receive)

    async def reply(self, request: ControlRequest, body: bytes) -> None:
        exchange = self._mailbox.reply_exchange
        if request.reply_to is not None and request.reply_to.exchange == exchange.name:
            key, ticket = request.reply_to.routing_key, request.ticket
            publish = functools.partial(self._publish, body, exchange, key, ticket)
            await self._outbound.send(publish)

    async def greet(self, node: str, revoked: list[str]) -> AsyncGenerator[Greeting]:
        """Send `hello`, and yield the replies that come in the next few seconds."""
        mailbox, key = self._mailbox, secrets.token_hex(16)
        queue = mailbox.get_reply_queue()
        queue.name, queue.routing_key = f"{key}.{mailbox.reply_exchange.name}", key
        hello = {
            "method": "hello",
            "arguments": {"from_node": node, "revoked": revoked},
            "ticket": key,
            "reply_to": {"exchange": mailbox.reply_exchange.name, "routing_key": key},
        }

        def ask(connection: Connection) -> None:
            queue(connection.default_channel).declare()
            self._publish(json.dumps(hello).encode(), mailbox.exchange, "", None, connection)

        def collect(connection: Connection) -> list[Greeting]:
            get = functools.partial(queue(_reading_channel(connection)).get, no_ack=True)
            replies = self._read_all(requests.read_greetings, list(iter(get, None)))
            return [greeting for reply in replies for greeting in reply]

        def delete(connection: Connection) -> None:
            queue(connection.default_channel).delete()

        await self._outbound.send(ask)
        try:
            for _ in range(_GREETING_POLLS):
                await asyncio.sleep(_GREETING_POLL)
                for greeting in await self._outbound.call(collect):
                    yield greeting
        finally:  # not awaited, or a silent server would hold up a shutdown
            self._outbound.call(delete).add_done_callback(mark_retrieved)

    async def close(self) -> None:
        await asyncio.gather(self._inbound.close(), self._outbound.close())

    def _receive(self, connection: Connection) -> list[ControlRequest]:
        if connection is not self._subscribed:
            self._subscribe(connection)
        try:
            for _ in range(_MAX_AT_ONCE):
                connection.drain_events(timeout=_NO_WAIT if self._arrived else _READ_TIMEOUT)
        except TimeoutError:
            pass
        except Exception as error:
            if as_outage(error) or isinstance(error, connection.channel_errors):
                raise
            log_ignored(f"kombu cannot read it: {type(error).__name__}")
        connection.heartbeat_check()
        if connection.transport.driver_type == "redis":  # which has pings in place of heartbeats
            cast(Any, connection.transport).cycle.maybe_check_subclient_health()
        arrived, self._arrived[:] = self._arrived[:], []
        return self._read_all(requests.read_request, arrived)

    def _subscribe(self, connection: Connection) -> None:
        name = self._node
        if connection.transport.driver_type == "amqp":
            # Two of our workers may have one name, and RabbitMQ would not give both the queue.
            name = f"{name[:100]}.{secrets.token_hex(4)}"
        queue = self._mailbox.get_queue(name)
        channel = _reading_channel(connection)
        kombu.Consumer(channel, [queue], no_ack=True, on_message=self._arrived.append).consume()
        self._subscribed = connection

    def _read_all(
        self, read: Callable[[kombu.Message], T], messages: list[kombu.Message]
    ) -> list[T]:
        found = []
        for message in messages:
            self._clock.adjust(requests.clock_of(message))
            try:
                found.append(read(message))
            except Undecodable as error:
                log_ignored(str(error))
        return found

    def _publish(
        self,
        body: bytes,
        exchange: kombu.Exchange,
        key: str,
        ticket: str | None,
        connection: Connection,
    ) -> None:
        """kombu's own way to reply tries again for ever while the server is down."""
        kombu.Producer(connection.default_channel, auto_declare=False).publish(
            body,
            exchange=exchange,
            routing_key=key,
            declare=[exchange],
            headers={"ticket": ticket, "clock": self._clock.forward()},
            content_type=JSON,
            content_encoding="utf-8",
        )


class _NeverDecompressed(kombu.Message):
    """kombu would decompress a body without a bound. Celery compresses no control message."""

    def __init__(self, *, headers: dict[str, Any] | None = None, **rest: Any) -> None:
        headers = {name: value for name, value in (headers or {}).items() if name != "compression"}
        super().__init__(headers=headers, **rest)


def _reading_channel(connection: Connection) -> Any:
    channel: Any = connection.default_channel
    if not issubclass(channel.Message, _NeverDecompressed):
        channel.Message = type("Message", (channel.Message, _NeverDecompressed), {})
    return channel


def clock_in(app: Celery) -> LamportClock:
    """Return the clock that stamps the app's requests, replies and events."""
    return cast(LamportClock, cast(Any, app).clock)


def log_ignored(reason: str) -> None:
    logger.warning("ignored a Celery control message, because %s", clip(reason, 300))
