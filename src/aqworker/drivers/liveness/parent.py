"""Starting the liveness process, and giving it work."""

import asyncio
import atexit
import contextlib
import os
import socket
import subprocess
import sys
import threading

from msgspec import json

from aqworker.drivers.liveness.child import is_stopped
from aqworker.runtime import startup
from aqworker.runtime.forks import keep_from_forks

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_EXIT_GRACE = 3.0
# The package's __init__ is skipped: it imports the whole API, which would double the start-up.
_BOOTSTRAP = """
import sys
sys.path[:] = sys.argv[3:]
import importlib.util as util
sys.modules["aqworker"] = util.module_from_spec(util.find_spec("aqworker"))
from aqworker.drivers.liveness.child import main
main()
"""


class _Launcher:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def hand_over(self, far_end: socket.socket) -> None:
        with self._lock:
            self.kill_if_stopped()
            if self._running is None or self._running[0].poll() is not None:
                self.stop()
                self._running = self._start()
            socket.send_fds(self._running[1], [b"."], [far_end.fileno()])

    def kill_if_stopped(self) -> None:
        with self._lock:
            if self._running is not None and is_stopped((process := self._running[0]).pid):
                process.kill()
                process.wait()

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        control, far_end = _socket_pair()
        arguments = (far_end.fileno(), os.getpid(), *startup.import_path())
        with far_end, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(control)
            process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )
            on_failure.pop_all()
        return process, control

    def stop(self) -> None:
        with self._lock:
            if self._running is not None:
                (process, control), self._running = self._running, None
                control.close()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_EXIT_GRACE)
                process.kill()
                process.wait()


_launchers: dict[int, _Launcher] = {}
"""By pid, so that a fork starts a process of its own and leaves its parent's alone."""


async def open_service(entry: str, request: object) -> Streams:
    """Have the liveness process run `await entry(reader, writer, request)`, until either hangs up.

    `entry` is `module:function`, and gets the request as JSON. Raises OSError.
    """
    near_end, far_end = _socket_pair()
    with far_end, contextlib.ExitStack() as on_failure:
        on_failure.enter_context(near_end)
        near_end.sendall(b"%b\n%b\n" % (entry.encode(), json.encode(request)))
        _launchers.setdefault(os.getpid(), _Launcher()).hand_over(far_end)
        on_failure.pop_all()
    return await asyncio.open_unix_connection(sock=near_end)


def kill_if_stopped() -> None:
    """A suspended liveness process serves nobody. Its services end, and can be opened again."""
    if launcher := _launchers.get(os.getpid()):
        launcher.kill_if_stopped()


@atexit.register
def stop() -> None:
    """End the liveness process, if this process has started one."""
    if launcher := _launchers.get(os.getpid()):
        launcher.stop()


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)  # whatever the app has given to `socket.setdefaulttimeout`
        keep_from_forks(end.fileno())
    return ends
