"""The liveness process itself."""

import asyncio
import contextlib
import os
import pkgutil
import signal
import socket
import sys

import psutil
import uvloop

from aqworker.runtime.forks import WORKER_SIGNALS
from aqworker.runtime.timing import spawn, stop, wait_for_event

_LOOK_INTERVAL = 0.25
_LONGEST_LINE = 16 * 2**20


def is_stopped(pid: int) -> bool:
    """Whether a process is suspended, as by SIGSTOP. Unlike a busy one, it counts as silent."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def main() -> None:
    """Serve the worker that the command line names, until that worker ends."""
    for signum in WORKER_SIGNALS:  # a supervisor may send them to all the worker's processes
        signal.signal(signum, signal.SIG_IGN)
    with socket.socket(fileno=int(sys.argv[1])) as control:
        uvloop.run(_serve(control, parent=int(sys.argv[2])))


async def _serve(control: socket.socket, parent: int) -> None:
    services: set[asyncio.Task[None]] = set()
    hung_up = asyncio.Event()

    def accept() -> None:
        _, fds, _, _ = socket.recv_fds(control, 1, 1)
        if fds:
            services.add(service := spawn(_run(socket.socket(fileno=fds[0]))))
            service.add_done_callback(services.discard)
        else:
            loop.remove_reader(control)
            hung_up.set()

    loop = asyncio.get_running_loop()
    loop.add_reader(control, accept)
    # A fork that was made in C keeps the parent's sockets open, so their end is not the only sign.
    while not await wait_for_event(hung_up, _LOOK_INTERVAL) and os.getppid() == parent:
        pass
    if services:
        await asyncio.wait(services, timeout=_LOOK_INTERVAL)
    await stop(*services)


async def _run(connection: socket.socket) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=_LONGEST_LINE)
    with contextlib.closing(writer), contextlib.suppress(ConnectionError, EOFError):
        entry, request = await reader.readuntil(), await reader.readuntil()
        await pkgutil.resolve_name(entry.decode().strip())(reader, writer, request)
