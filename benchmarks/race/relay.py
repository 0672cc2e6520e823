"""A TCP relay on loopback that puts a server at a distance: `python relay.py PORT SECONDS`.

It holds what a client sends for the whole delay, and passes replies on at once. Neither side can
tell that from half the delay each way, and it takes half as many timers. Any amount can be on its
way at a time, so the delay does not limit throughput.
"""

import contextlib
import select
import selectors
import socket
import statistics
import subprocess
import sys
import time
from collections import deque

_HOST = "127.0.0.1"


class Relay(contextlib.AbstractContextManager):
    """The relay's process."""

    def __init__(self, server_port, delay):
        command = [sys.executable, "-I", __file__, str(server_port), str(delay)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._server_port, self.port = server_port, int(self._process.stdout.readline())

    def __exit__(self, *exc_info):
        self._process.communicate()

    def added(self):
        """The seconds that it adds to the round trip of a PING to Redis."""
        return _ping(self.port) - _ping(self._server_port)

    def held(self):
        """The mean of the seconds for which it has held each request, since the last call."""
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        return float(self._process.stdout.readline())


def _ping(port):
    times = []
    with socket.create_connection((_HOST, port)) as connection:
        for _ in range(50):
            began = time.monotonic()
            connection.sendall(b"PING\r\n")
            connection.recv(100)
            times.append(time.monotonic() - began)
    return statistics.median(times)


class _End:
    """One of the two sockets of a relayed connection."""

    def __init__(self, connection, selector, forward):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
        self._socket, self._selector, self._forward = connection, selector, forward
        self._unsent, self._events = bytearray(), selectors.EVENT_READ
        selector.register(connection, self._events, self._on_ready)

    def send(self, data):
        """No data means that the other end has closed."""
        if not data:
            self._close()
        elif self._events:
            self._unsent += data
            self._flush()

    def _on_ready(self, events):
        if events & self._events & selectors.EVENT_WRITE:
            self._flush()
        if events & self._events & selectors.EVENT_READ:
            try:
                data = self._socket.recv(1 << 16)
            except ConnectionError:
                data = b""
            self._forward(data)
            if not data:
                self._close()

    def _flush(self):
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # which the next read reports
            self._unsent.clear()
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0)
        if events != self._events:
            self._events = events
            self._selector.modify(self._socket, events, self._on_ready)

    def _close(self):
        if self._events:
            self._events = 0
            self._selector.unregister(self._socket)
            self._socket.close()


def _serve(server_port, delay):
    def accept(_):
        def hold(data):
            on_the_way.append((time.monotonic(), server, data))

        client = _End(listener.accept()[0], selector, hold)
        server = _End(socket.create_connection((_HOST, server_port)), selector, client.send)

    def report(_):
        if not sys.stdin.readline():
            sys.exit()
        print(statistics.fmean(holds or [0]), flush=True)
        holds.clear()

    on_the_way, holds, selector = deque(), [], selectors.DefaultSelector()
    listener = socket.create_server((_HOST, 0), backlog=1024)
    selector.register(listener, selectors.EVENT_READ, accept)
    selector.register(sys.stdin, selectors.EVENT_READ, report)
    print(listener.getsockname()[1], flush=True)
    while True:
        while on_the_way and (held := time.monotonic() - on_the_way[0][0]) >= delay:
            _, server, data = on_the_way.popleft()
            server.send(data)
            holds.append(held)
        # epoll rounds a timeout up to a millisecond, and select to a microsecond.
        if not on_the_way or select.select([selector], [], [], delay - held)[0]:
            for key, events in selector.select():
                key.data(events)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), float(sys.argv[2]))
