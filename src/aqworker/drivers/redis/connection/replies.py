"""Parsing a socket's replies as its bytes arrive, which spares each a turn of the event loop."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import hiredis
from redis.exceptions import InvalidResponse, ResponseError


class Replies(asyncio.BufferedProtocol):
    """Gives each reply to `on_reply`, and a refusal as a ResponseError."""

    def __init__(self, on_reply: Callable[[Any], None], read_size: int) -> None:
        self.heard_at = time.monotonic()
        """When bytes last came, so that a long reply does not count as silence."""
        self.ended = asyncio.get_running_loop().create_future()
        """Its result is the error that ended the connection, if any did. No reply follows."""
        self._on_reply = on_reply
        self._buffer = memoryview(bytearray(read_size))
        self._parser = hiredis.Reader(InvalidResponse, ResponseError, notEnoughData=...)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.heard_at = time.monotonic()
        self._parser.feed(self._buffer[:nbytes])  # type: ignore[arg-type]
        try:
            while not self.ended.done() and (reply := self._parser.gets()) is not ...:
                self._on_reply(reply)
        except (InvalidResponse, ValueError) as error:
            self.connection_lost(error)

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(exc)
