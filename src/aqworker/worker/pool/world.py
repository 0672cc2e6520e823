"""The process-wide state that a child takes over from its worker."""

import contextlib
import locale
import os
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Self

from msgspec import Struct

from aqworker.runtime import startup


class World(Struct):
    """Text is held as bytes, because the system allows text that JSON does not."""

    argv: list[bytes]
    path: list[bytes]
    directory: bytes
    environment: list[tuple[bytes, bytes]]
    locale: str
    recursion_limit: int
    socket_timeout: float | None
    ignores_sigpipe: bool

    @classmethod
    def of_this_process(cls) -> Self:
        """Return the state as it is now."""
        return cls(
            argv=[os.fsencode(str(word)) for word in sys.argv],
            path=[os.fsencode(str(entry)) for entry in sys.path],
            directory=os.fsencode(startup.working_directory() or ""),
            environment=list(os.environb.items()),
            locale=locale.setlocale(locale.LC_ALL),
            recursion_limit=sys.getrecursionlimit(),
            socket_timeout=socket.getdefaulttimeout(),
            ignores_sigpipe=signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN,
        )

    @contextlib.contextmanager
    def around_imports(self) -> Iterator[None]:
        """Let the app's modules be found and read the command line, and then take over the rest.

        Importing repeats what those modules did in the worker. The rest is what the worker did
        elsewhere, as under a `__main__` guard or in a resource.
        """
        sys.argv[:] = map(os.fsdecode, self.argv)
        found_at = (os.path.join(self.directory, entry) for entry in self.path)  # noqa: PTH118
        sys.path[:] = map(os.fsdecode, found_at)
        yield
        sys.path[:] = map(os.fsdecode, self.path)
        with contextlib.suppress(OSError):  # it has been deleted
            os.chdir(self.directory)
        environment = dict(self.environment)
        for name in os.environb.keys() - environment.keys():
            del os.environb[name]
        os.environb.update(environment.items() - os.environb.items())
        locale.setlocale(locale.LC_ALL, self.locale)
        sys.setrecursionlimit(self.recursion_limit)
        socket.setdefaulttimeout(self.socket_timeout)
        if self.ignores_sigpipe:
            signal.signal(signal.SIGPIPE, signal.SIG_IGN)
