"""The worker's handle on one child process."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from typing import cast

from msgspec import DecodeError

from aqworker.context import CurrentJob, running_job
from aqworker.errors import ImproperlyConfigured
from aqworker.formats.message import encode
from aqworker.runtime import green, startup
from aqworker.runtime.forks import close_kept, keep_from_forks
from aqworker.worker.pool import protocol
from aqworker.worker.pool.child_main import HEADER, frame
from aqworker.worker.pool.log_relay import receiver

OnNote = Callable[[protocol.ProgressNote | protocol.RunNote | protocol.EndNote], None]

EXIT_GRACE = 5.0

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[4:]; "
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


class Child(asyncio.Protocol):
    """A fresh interpreter that runs `entry(parent)`. It never inherits the worker's threads."""

    def __init__(self, index: int, entry: str, on_note: OnNote | None = None) -> None:
        self.index = index
        self.on_note = on_note
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[int] = self._loop.create_future()
        self.usable = True
        self.requests = 0
        self.jobs: dict[str, CurrentJob] = {}
        """What it is running, by id, for the log filters that call `current_job()`."""
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()
        self._reply: asyncio.Future[bytes] | None = None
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
        fds = (far_end.fileno(), lifeline)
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
            self.tell(encode(receiver.describe_output()))
            refusal = await self.ask(setup)
        except (ChildDied, OSError) as error:
            raise ImproperlyConfigured(f"a pool process could not start: it {error}") from None
        if refusal:
            self.kill()
            raise ImproperlyConfigured(refusal.decode())

    def ask(self, request: bytes) -> asyncio.Future[bytes]:
        """Return the reply, or raise ChildDied."""
        self.requests += 1
        self.jobs = {job.id: job} if (job := running_job.get()) else {}
        self._reply = self._loop.create_future()
        if self.ended.done():
            self._reply.set_exception(ChildDied(self.ended.result()))
        else:
            self.tell(request)
        return self._reply

    def tell(self, request: bytes) -> None:
        """Send a request that is answered by notes, if at all."""
        if self.usable and self._transport is not None and not self._transport.is_closing():
            self._transport.write(frame(request))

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
            del buffer[:end]
            if is_note:
                self._take_note(protocol.decode_note(body))
            elif self._reply is not None and not self._reply.done():
                self.jobs = {}
                self._reply.set_result(body)

    def _take_note(self, note: protocol.Note) -> None:
        if isinstance(note, protocol.LogNote):
            receiver.receive(note, self.index, self.jobs)
        elif isinstance(note, protocol.FinalFailureNote):
            self.tell(b"")  # which a child that has been signalled or dismissed never gets
        elif self.on_note is not None:
            self.on_note(note)

    def _reap(self) -> None:
        status = self._process.wait()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._on_exit, status)

    def _on_exit(self, status: int) -> None:
        self.kill()  # whatever it had started
        with contextlib.suppress(OSError, DecodeError):  # its last output, which may be a reply
            while data := self._socket.recv(2**16):
                self.data_received(data)
        self._release()
        if self._reply is not None and not self._reply.done():
            self._reply.set_exception(ChildDied(status))
        self.ended.set_result(status)

    def _release(self) -> None:
        close_kept(self._lifeline)
        if self._transport is not None:
            self._transport.abort()
        self._socket.close()
