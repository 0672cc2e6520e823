"""Pid files, going into the background, and restarting under the same process id."""

import atexit
import contextlib
import fcntl
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from aqworker.errors import ImproperlyConfigured
from aqworker.runtime import startup

if TYPE_CHECKING:
    from aqworker.worker.observe.logs import LogTarget

_DETACHED = "_AQWORKER_DETACHED"
_EARLY_SIGNALS = (signal.SIGHUP, signal.SIGUSR1)
_CLOCK_SLACK = 2.0
_EXIT_HANDLER_TIME = 3.0


@dataclass
class Launch:
    """Tells the log, and the process that waits for a detached worker, that it is ready."""

    launcher: int | None = None
    """A pipe to the process that waits in the foreground."""
    log: "LogTarget | None" = None
    _terminal: int | None = None

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        """Redirect output before pool children inherit it. Restore stderr if the start fails."""
        if self.launcher is None:
            yield
            return
        self._terminal = os.dup(2)
        with Path((self.log and self.log.path) or os.devnull).open("ab") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        try:
            yield
        finally:
            if self._terminal is not None:
                os.dup2(self._terminal, 2)

    def ready(self, banner: str) -> None:
        """Write the banner, and let the process in the foreground exit."""
        if self.log is not None:
            self.log.announce(banner)
        if self.launcher is not None and self._terminal is not None:
            os.close(self._terminal)
            self._terminal = None
            with contextlib.suppress(BrokenPipeError):
                os.write(self.launcher, b"ready")
            os.close(self.launcher)


def detach() -> Launch:
    """Fork, and return in the child. The parent exits once the child is ready, or has failed."""
    if os.environ.get(_DETACHED) == str(os.getpid()):  # a restart
        return Launch()
    from_child, to_parent = os.pipe()
    if child := os.fork():
        os.close(to_parent)
        ready = os.read(from_child, 5)
        os._exit(0 if ready else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) or 1)
    os.close(from_child)
    os.setsid()
    os.environ[_DETACHED] = str(os.getpid())
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return Launch(to_parent)


def outlive_early_signals() -> None:
    """SIGHUP and SIGUSR1 would kill a worker that has not installed its handlers yet."""
    for signum in _EARLY_SIGNALS:
        signal.signal(signum, lambda *_: None)


def restart() -> NoReturn:
    """Run the same command again, under the same process id."""
    _run_exit_handlers()
    for signum in _EARLY_SIGNALS:  # SIG_IGN survives exec, and a handler does not
        signal.signal(signum, signal.SIG_IGN)
    directory, environment = startup.recall()
    os.chdir(directory or os.curdir)
    detached = {_DETACHED: os.environ[_DETACHED]} if _DETACHED in os.environ else {}
    os.execve(sys.executable, own_command(), {**(environment or os.environ), **detached})


def own_command() -> list[str]:
    """Return the command that started this program."""
    # A script's `__file__` is absolute, so it still holds if the script has changed directory.
    script = getattr(sys.modules["__main__"], "__file__", None)
    words = sys.orig_argv[1:]
    if script and sys.argv[0] in words and Path(script).name == Path(sys.argv[0]).name:
        words[words.index(sys.argv[0])] = script
    return [sys.executable, *words]


def exit_now() -> NoReturn:
    """Exit without waiting for threads."""
    _run_exit_handlers()
    os._exit(0)


def live_pid(path: Path) -> int | None:
    """Return the process that a pid file names, unless it has ended or its id has been reused."""
    try:
        process = psutil.Process(int(path.read_bytes()))
        is_the_writer = process.create_time() <= path.stat().st_mtime + _CLOCK_SLACK
    except (FileNotFoundError, ValueError, OverflowError, psutil.NoSuchProcess):
        return None
    except OSError as error:
        raise ImproperlyConfigured(f"cannot read the pid file {path}: {error.strerror}") from None
    return process.pid if is_the_writer and is_running(process.pid) else None


def is_running(pid: int) -> bool:
    """Whether a process exists and is not a zombie."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def pid_file(path: Path | None) -> Iterator[None]:
    """Keep this process's id in a file for the length of a block, unless a live worker has it."""
    if path is None:
        yield
        return
    path = path.absolute()
    try:
        _claim(path)
    except OSError as error:
        raise ImproperlyConfigured(f"cannot write the pid file {path}: {error.strerror}") from None
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def _claim(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # so that two workers cannot both claim the file
        file.seek(0)
        if (content := file.read(100).strip()) and not content.isdigit():
            raise ImproperlyConfigured(f"{path} is not a pid file, so it is left alone")
        if (pid := live_pid(path)) not in (None, os.getpid()):
            raise ImproperlyConfigured(f"a worker is running already: {path} names process {pid}")
        file.truncate(0)
        file.write(b"%d\n" % os.getpid())


def _run_exit_handlers() -> None:
    """Error reporters and log queues send what they still hold, and the liveness process ends."""

    def interrupt(*_: object) -> NoReturn:
        raise TimeoutError("an exit handler is taking too long")

    # A handler may be waiting for the very thread that could not be stopped.
    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, _EXIT_HANDLER_TIME, _EXIT_HANDLER_TIME)
    atexit._run_exitfuncs()
    signal.setitimer(signal.ITIMER_REAL, 0)
    flush_streams()


def flush_streams() -> None:
    """Write what has been printed, which an exec or `os._exit` would lose."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
