"""A TCP proxy in front of a test's own server, which can cut, hold or swallow what passes."""

import asyncio
import contextlib
import re
import socket

from tests.support.servers import free_port


class Proxy:
    def __init__(self, url):
        self.upstream = int(re.search(r"127\.0\.0\.1:(\d+)", url)[1])
        self.upstream_url = url
        self.port = free_port()
        self.url = url.replace(f":{self.upstream}", f":{self.port}")
        self.requests = 0
        """How many times a client has written something."""
        self.addresses = set()
        """Those from which the server has seen this proxy connect."""
        self.refusing = False
        self.observe = lambda data: None
        """Is called with what either end has written, before that is passed on."""
        self._links, self._tasks = set(), set()
        self._flowing = asyncio.Event()
        self._flowing.set()

    async def __aenter__(self):
        # asyncio's own server leaks a connection that it accepts just before it is closed.
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._listener.setblocking(False)
        asyncio.get_running_loop().add_reader(self._listener, self._accept)
        return self

    async def __aexit__(self, *exc_info):
        asyncio.get_running_loop().remove_reader(self._listener)
        self._listener.close()
        self._flowing.set()
        self.go_down()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @property
    def connections(self):
        return len(self._links)

    def cut(self):
        for link in self._links:
            for writer in link.writers:
                writer.transport.abort()

    def go_down(self):
        self.refusing = True
        self.cut()

    def come_up(self):
        self.refusing = False

    @contextlib.contextmanager
    def stalled(self):
        """Hold all traffic, and deliver it late, even if its sender has hung up meanwhile."""
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    def half_close(self, *, client):
        """Send one end of each connection an end-of-file, and leave the other direction open."""
        for link in self._links:
            if len(link.writers) == 2 and not (writer := link.writers[not client]).is_closing():
                link.drops = (link.drops[0] or not client, link.drops[1] or client)
                with contextlib.suppress(OSError):
                    writer.write_eof()

    def swallow(self, *, requests=True, replies=True):
        """Silently drop the traffic of the connections that are open now."""
        for link in self._links:
            link.drops = (requests, replies)

    def _accept(self):
        with contextlib.suppress(BlockingIOError, ConnectionError):
            client, _ = self._listener.accept()
            self._tasks.add(task := asyncio.create_task(self._serve(client)))
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, client):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reader, writer = await asyncio.open_connection(sock=client)
        link = _Link(writer)
        self._links.add(link)
        try:
            with contextlib.suppress(OSError):
                if not self.refusing:
                    far_reader, far_writer = await asyncio.open_connection(
                        "127.0.0.1", self.upstream
                    )
                    link.writers.append(far_writer)
                    self.addresses.add("{}:{}".format(*far_writer.get_extra_info("sockname")))
                    await asyncio.gather(
                        self._pipe(link, 0, reader, far_writer),
                        self._pipe(link, 1, far_reader, writer),
                    )
        finally:
            self._links.discard(link)
            for each in link.writers:
                each.transport.abort()

    async def _pipe(self, link, direction, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(2**20):
                self.requests += direction == 0
                self.observe(data)
                await self._flowing.wait()
                if not link.drops[direction] and not writer.is_closing():
                    writer.write(data)
        writer.close()


class _Link:
    def __init__(self, writer):
        self.writers = [writer]
        self.drops = (False, False)
