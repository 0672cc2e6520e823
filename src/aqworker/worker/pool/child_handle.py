"""The worker's handle on one child process."""

import asyncio
import contextlib
import fcntl
import logging
import os
import signal
import socket
import subprocess
import sys
import termios
import threading
from typing import cast

from msgspec import DecodeError

from aqworker.context import CurrentJob
from aqworker.errors import ImproperlyConfigured
from aqworker.formats.message import encode
from aqworker.runtime import green, startup
from aqworker.runtime.forks import close_kept, keep_from_forks
from aqworker.worker.pool import protocol
from aqworker.worker.pool.child_main import HEADER, frame
from aqworker.worker.pool.log_relay import receiver
from aqworker.worker.pool.tickets import Tickets

logger = logging.getLogger("aqworker")

EXIT_GRACE = 5.0

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[5:]; "
    "from aqworker.worker.pool.child_main import main; main()"
)


class ChildDied(Exception):
    """A child ended before it replied."""

    def __init__(self, status: int) -> None:
        if status >= 0:
            super().__init__(f"exited with status {status}")
        else:
            names = {int(member): member.name for member in signal.Signals}
            super().__init__(f"was killed by {names.get(-status, f'signal {-status}')}")


class Listener:
    """Hears what a child sends. This one ignores it all."""

    def on_reply(self, body: bytes) -> None: ...

    def on_note(self, note: protocol.JobNote) -> None: ...

    def on_death(self, death: ChildDied) -> None:
        """Called after all that the child had sent."""

    def find_job(self, id: str) -> CurrentJob | None:
        """Return a job that the child is running, for the log filters that call `current_job()`."""


class _SetupListener(Listener):
    def __init__(self) -> None:
        self.refusal: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        """Empty if the child is ready."""

    def on_reply(self, body: bytes) -> None:
        if not self.refusal.done():
            self.refusal.set_result(body)

    def on_death(self, death: ChildDied) -> None:
        self.on_reply(f"a pool process could not start: it {death}".encode())


class Child(asyncio.Protocol):
    """A fresh interpreter that runs `entry(parent)`. It never inherits the worker's threads."""

    def __init__(self, index: int, entry: str) -> None:
        self.index = index
        self._setup = _SetupListener()
        self.listener: Listener = self._setup
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[int] = self._loop.create_future()
        self.usable = True
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()
        if not green.can_start_processes():
            raise ImproperlyConfigured(
                "gevent lets only the main thread start processes, so the pool cannot start here. "
                "Run the worker or harness on the main thread's event loop, or use the threads pool"
            )
        try:
            self._launch(entry)
        except OSError as error:
            raise ImproperlyConfigured(f"a pool process could not start: {error}") from None

    def _launch(self, entry: str) -> None:
        self._socket, far_end = socket.socketpair()
        self._socket.setblocking(False)
        lifeline, self._lifeline = os.pipe()
        keep_from_forks(self._lifeline)  # or a fork would keep the child alive
        keep_from_forks(self._socket.fileno())
        self.tickets = Tickets()
        fds = (far_end.fileno(), lifeline, self.tickets.reader)
        arguments = (entry, *map(str, fds), *startup.import_path())
        directory, environment = startup.recall()
        try:
            self._process = subprocess.Popen(
                [*startup.interpreter(), "-c", _BOOTSTRAP, *arguments],
                cwd=directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,
            )
        except OSError:
            self._release()
            raise
        finally:
            far_end.close()
            os.close(lifeline)
        # The socket cannot show the child's death, since a task's own forks may hold it open.
        threading.Thread(target=self._reap, name="aqworker-reaper", daemon=True).start()

    @property
    def pid(self) -> int:
        """The child's process id, which is also the id of its process group."""
        return self._process.pid

    def resident_bytes(self) -> int:
        """Return the child's resident memory, or 0 if it has ended."""
        import psutil

        try:
            return psutil.Process(self.pid).memory_info().rss
        except psutil.Error:
            return 0

    async def set_up(self, setup: bytes) -> None:
        """Return when the child is ready. Raises ImproperlyConfigured if it cannot be."""
        try:
            # The loop gets a copy, so that the original can still be read after the child's end.
            await self._loop.create_unix_connection(lambda: self, sock=self._socket.dup())
        except OSError as error:
            raise ImproperlyConfigured(f"a pool process could not start: it {error}") from None
        self.tell(encode(receiver.describe_output()), setup)
        if refusal := await self._setup.refusal:
            self.kill()
            raise ImproperlyConfigured(refusal.decode())

    def tell(self, *requests: bytes) -> None:
        """Send requests, in one write."""
        if self.usable and self._transport is not None and not self._transport.is_closing():
            self._transport.write(b"".join(map(frame, requests)))

    def read_now(self) -> None:
        """Pass on all that the child has sent so far, without waiting for the loop to see it."""
        data = b""
        with contextlib.suppress(OSError):
            data = self._socket.recv(self._count_unread())
        self.data_received(data)

    def dismiss(self) -> None:
        """Let the child exit and run its exit handlers. It is killed if that takes too long."""
        self.usable = False
        killer = self._loop.call_later(EXIT_GRACE, self.kill)
        self.ended.add_done_callback(lambda _: killer.cancel())
        if self._transport is None:
            self.kill()
        elif not self._transport.is_closing():
            self._transport.write_eof()

    def kill(self, signum: int = signal.SIGKILL) -> None:
        """Send a signal to the child and to the processes that it has started."""
        self.usable = False
        if not self.ended.done():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signum)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.usable = False
        if exc is not None and not isinstance(exc, OSError):  # we could not read what it sent
            self.kill()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= HEADER.size:
            is_note, length = HEADER.unpack_from(buffer)
            if len(buffer) < (end := HEADER.size + length):
                return
            body = bytes(buffer[HEADER.size : end])
            del buffer[:end]  # first, since a listener may call `read_now`
            if is_note:
                self._take_note(body)
            else:
                self.listener.on_reply(body)

    def _take_note(self, body: bytes) -> None:
        try:
            note = protocol.decode_note(body)
        except DecodeError:
            logger.exception("pool process %d is killed for what it sent", self.index)
            return self.kill()
        if isinstance(note, protocol.LogNote):
            return receiver.receive(note, self.index, self.listener.find_job)
        if isinstance(note, protocol.FinalFailureNote):
            return self.tell(b"")  # which a child that has been signalled or dismissed never gets
        return self.listener.on_note(note)

    def _count_unread(self) -> int:
        """Reading until nothing is left might never end, if a task logs without pause."""
        count = fcntl.ioctl(self._socket, termios.FIONREAD, bytes(4))
        return int.from_bytes(count, sys.byteorder)

    def _reap(self) -> None:
        status = self._process.wait()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._on_exit, status)

    def _on_exit(self, status: int) -> None:
        self.kill()  # whatever it had started
        self.read_now()  # its last output, which may be replies
        try:
            self.listener.on_death(ChildDied(status))
        finally:
            self._release()
            self.ended.set_result(status)

    def _release(self) -> None:
        close_kept(self._lifeline)
        self.tickets.close()
        if self._transport is not None:
            self._transport.abort()
        self._socket.close()
