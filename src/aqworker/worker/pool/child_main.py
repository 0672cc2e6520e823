"""Where every child process starts, and the frames that pass over its socket."""

import fcntl
import os
import pkgutil
import signal
import socket
import struct
import sys
import threading
from collections.abc import Iterator

from aqworker.runtime import green
from aqworker.worker.pool import tickets

HEADER = struct.Struct("!?I")
"""Whether a frame is a note, which may come at any time, rather than a reply; and its length."""

_NEVER_SPLIT = 512
"""A socket takes a write of up to this many bytes whole or not at all."""
_ALL_SIGNALS = tuple(map(int, signal.valid_signals()))
_mask_signals = green.native("_signal", "pthread_sigmask")
"""The public one is written in Python, so a signal's handler could keep it from unblocking."""


def frame(body: bytes, *, note: bool = False) -> bytes:
    """Return a body with its header, ready to be sent."""
    return HEADER.pack(note, len(body)) + body


class Parent:
    """The child's connection to the worker. Every request that runs takes one reply."""

    def __init__(self, connection: socket.socket, tickets: int) -> None:
        connection.setblocking(True)  # whatever `socket.setdefaulttimeout` says, here or there
        self._socket = connection
        self._reader = connection.makefile("rb")
        self._tickets = tickets
        self._sending = threading.RLock()
        self._pid = os.getpid()

    @property
    def is_in_fork(self) -> bool:
        """Whether the caller is a task's fork, which shares the socket and must leave it alone."""
        return os.getpid() != self._pid

    def requests(self) -> Iterator[bytes]:
        """Yield requests until the pool lets this child go. The first is its set-up."""
        while header := self._reader.read(HEADER.size):
            yield self._reader.read(HEADER.unpack(header)[1])

    def take_ticket(self) -> bool:
        """Claim the next request that was sent ahead, unless the worker has recalled it."""
        return bool(tickets.take(self._tickets, 1))

    def send(self, body: bytes, *, note: bool = False) -> None:
        """Send a reply or a note, from any thread."""
        if not self.is_in_fork:
            with self._sending:
                self._send_whole(frame(body, note=note))
        elif not note:  # a module has forked while it was imported
            os._exit(0)

    def _send_whole(self, data: bytes) -> None:
        """A signal would cut the write short, and its handler might raise, or log, in mid-frame."""
        if len(data) <= _NEVER_SPLIT:
            self._socket.sendall(data)
            return
        usual = _mask_signals(signal.SIG_BLOCK, ())
        try:
            _mask_signals(signal.SIG_BLOCK, _ALL_SIGNALS)
            self._socket.sendall(data)
        finally:
            _mask_signals(signal.SIG_SETMASK, usual)


def main() -> None:
    """Call the entry point that the command line names, with the connection to the worker."""
    entry, (socket_fd, lifeline, tickets_fd) = sys.argv[1], map(int, sys.argv[2:5])
    for fd in socket_fd, lifeline, tickets_fd:
        os.set_inheritable(fd, False)
    _die_with_parent(lifeline)
    pkgutil.resolve_name(entry)(Parent(socket.socket(fileno=socket_fd), tickets_fd))


def _die_with_parent(lifeline: int) -> None:
    """Have this whole process group killed when the pipe, whose other end the parent holds, ends.

    On Linux the kernel sends the signal, even if a task is stuck in C code. Unlike
    PR_SET_PDEATHSIG, this also reaches the subprocesses that tasks have started.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:  # elsewhere, and for a parent that had died already
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    green.start_unlisted_thread(watch)
