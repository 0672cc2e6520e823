"""A raw connection, on which requests are pipelined."""

import asyncio
import contextlib
import socket
from collections import deque
from urllib.parse import urlsplit

import tally

_WORTH_A_WRITE = 50


def dial():
    url = urlsplit(tally.URL)
    connection = socket.create_connection((url.hostname, url.port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


class Pipeline(asyncio.Protocol):
    """Half of a hundred callers' requests leave at a time, so that both ends work at once."""

    def __init__(self):
        self.unanswered, self._unsent = deque(), []
        self._loop = asyncio.get_running_loop()
        self._is_shared = tally.callers() > 1

    @contextlib.asynccontextmanager
    async def over(self, connection):
        self._transport, _ = await self._loop.create_connection(lambda: self, sock=connection)
        yield self
        self._transport.close()

    def request(self, data):
        """A subclass sets the future's result when the server has answered."""
        self.unanswered.append(answer := self._loop.create_future())
        self._unsent.append(data)
        if not self._is_shared or len(self._unsent) == _WORTH_A_WRITE:
            self._flush()
        elif len(self._unsent) == 1:
            self._loop.call_soon(self._flush)
        return answer

    def _flush(self):
        self._transport.write(b"".join(self._unsent))
        self._unsent.clear()
