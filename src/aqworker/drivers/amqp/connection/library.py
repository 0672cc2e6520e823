"""What this driver adds to aio-pika's connection and channel, and to the socket beneath them."""

import asyncio
import contextlib
import logging
from typing import Any, cast

import aio_pika
import aiormq
from aio_pika.abc import AbstractQueue, UnderlayChannel
from aio_pika.tools import OneShotCallback
from aiormq.connection import TCPTransportFactory, TLSTransportFactory, TransportFactory

from aqworker.drivers.amqp.connection.errors import declaring, needing
from aqworker.drivers.amqp.connection.relay import open_relayed
from aqworker.drivers.liveness.parent import Streams
from aqworker.runtime.forks import keep_from_forks

# The libraries log what we report ourselves, and at DEBUG every frame, with the tasks' arguments.
for _library in map(logging.getLogger, ("aio_pika", "aiormq")):
    _library.setLevel(_library.level or logging.CRITICAL)

MAX_PENDING_COMMANDS = 32
"""RabbitMQ's `quorum_commands_soft_limit`. Once a quorum queue has yet to write so many commands of
one channel, the server holds that channel's acks back. If the channel then closes, they are lost.
"""

_FRAMES = 1000
"""With aiormq's buffer of ten frames, tasks are received, run and acked only three at a time."""


class PikaConnection(aio_pika.Connection):
    def __del__(self) -> None:
        """aio-pika would close itself here, on the event loop of whichever thread or fork it is."""


class _OutgoingFrames:
    """A channel's view of its connection's bounded queue of frames.

    When the server closes a channel, aiormq drops the reply if that queue is full, and yet reuses
    the channel's number. The server answers that by closing the whole connection.
    """

    def __init__(self, frames: asyncio.Queue[Any]) -> None:
        self._frames, self.put = frames, frames.put

    def put_nowait(self, frame: object) -> None:
        """Exceed the bound rather than wait, since the reply must precede the next open."""
        state = vars(self._frames)
        bound, state["_maxsize"] = state["_maxsize"], 0
        try:
            self._frames.put_nowait(frame)
        finally:
            state["_maxsize"] = bound


class Channel(aio_pika.Channel):
    """Opens and closes itself, because aio-pika's way cannot set the frame buffer, and leaves a
    callback on the connection for every channel that it has ever had. A refusal closes a channel.
    """

    raw: aiormq.Channel
    """For publishing, delivering and acking tasks, where aio-pika's objects cost too much."""

    async def ensure_queue(
        self, name: str, arguments: dict[str, Any], *, private: bool = False
    ) -> AbstractQueue:
        """A private queue belongs to this connection, and ends with it or with its consumer."""
        with declaring("queue", name, forwards="x-dead-letter-exchange" in arguments):
            life: Any = {"exclusive": True, "auto_delete": True} if private else {"durable": True}
            return await self.declare_queue(name, arguments=arguments, **life)

    async def ensure_exchange(
        self, name: str, kind: str = "direct", otherwise: str = "", *, auto_delete: bool = False
    ) -> None:
        """The exchange `otherwise` gets what no binding matches."""
        routes: dict[str, Any] = {"alternate-exchange": otherwise} if otherwise else {}
        with declaring("exchange", name, forwards=bool(otherwise)):
            await self.declare_exchange(
                name, kind, durable=True, auto_delete=auto_delete, arguments=routes
            )

    async def bind(self, queue: str, exchange: str, key: str = "", match: Any = None) -> None:
        with needing({f"queue '{queue}'": "write", f"exchange '{exchange}'": "read"}):
            await (await self.get_queue(queue, ensure=False)).bind(exchange, key, arguments=match)

    async def count_ready(self, queue: str) -> int | None:
        """Count the waiting messages. None if the queue does not exist, or its node is down."""
        with contextlib.suppress(aiormq.ChannelNotFoundEntity):
            return (await self.get_queue(queue)).declaration_result.message_count or 0
        return None

    async def close(self, exc: object = None) -> None:
        await self.raw.close()

    async def _open(self) -> None:
        assert self._connection.transport is not None
        opening = self._connection.transport.connection.channel(
            publisher_confirms=self.publisher_confirms, frame_buffer_size=_FRAMES
        )
        self.raw = cast(aiormq.Channel, await opening)
        self.raw.write_queue = cast(Any, _OutgoingFrames(self.raw.write_queue))
        self._channel = UnderlayChannel(self.raw, OneShotCallback(self._on_close))
        self.raw.closing.add_done_callback(self._channel.close_callback)


class Transport(TransportFactory):
    """Keeps the socket so that it can be aborted: a polite close waits long on a silent server."""

    def __init__(self, relayed_heartbeat: int | None = None) -> None:
        self.last_read: bytes | None = None
        """From the handshake, since aiormq discards a refusal's reason. None with no socket."""
        self._relayed_heartbeat = relayed_heartbeat
        self._reader: asyncio.StreamReader | None = None
        self._writer: asyncio.StreamWriter | None = None

    @property
    def has_ended(self) -> bool:
        """aiormq takes several turns of the loop to notice."""
        return self._reader is None or self._reader.at_eof() or bool(self._reader.exception())

    async def create(self, url: Any, **kwargs: Any) -> Streams:
        if self._relayed_heartbeat is not None:
            reader, writer = await open_relayed(str(url.with_user(None)), self._relayed_heartbeat)
        else:
            factory = TLSTransportFactory() if url.scheme == "amqps" else TCPTransportFactory()
            reader, writer = await factory.create(url, **kwargs)
            keep_from_forks(writer.get_extra_info("socket").fileno())
        self._reader, self._writer, self.last_read, read = reader, writer, b"", reader.readexactly

        async def read_and_record(size: int) -> bytes:
            self.last_read = await read(size)
            return self.last_read

        vars(reader)["readexactly"] = read_and_record
        return reader, writer

    def end_handshake(self) -> None:
        del vars(self._reader)["readexactly"]

    def abort(self) -> None:
        if self._writer is not None:
            self._writer.transport.abort()
