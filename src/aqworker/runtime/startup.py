"""How this process was started, for the interpreters that it starts in turn.

An app may change the environment or the working directory when it is imported. A process that
imports the app again must begin where this one began, or it would make each change twice.
"""

import contextlib
import os
import subprocess
import sys
from typing import NamedTuple


class Startup(NamedTuple):
    """Arguments for a new process. None leaves it this process's present value."""

    directory: str | None = None
    environment: dict[str, str] | None = None


_startup = Startup()
_path = list(sys.path)


def remember() -> None:
    """Note the directory and environment. The command line calls this before it imports the app."""
    global _startup
    _startup = Startup(working_directory(), dict(os.environ))


def recall() -> Startup:
    """Return what was noted, without the directory if that can no longer be entered."""
    usable = _startup.directory is not None and os.access(_startup.directory, os.X_OK)
    return _startup if usable else _startup._replace(directory=None)


def working_directory() -> str | None:
    """Return the present working directory, or None if it has been deleted."""
    with contextlib.suppress(FileNotFoundError):
        return os.getcwd()  # noqa: PTH109
    return None


def import_path() -> list[str]:
    """Return `sys.path` with later additions last, so that no app's module hides one of ours."""
    return list(dict.fromkeys(map(str, (*_path, *sys.path))))


def interpreter() -> list[str]:
    """Return the command that starts Python with this process's flags, such as -O and -W."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # That leaves out -u, and before Python 3.14 most -X options.
    for name, value in sys._xoptions.items():
        if (option := name if value is True else f"{name}={value}") not in flags:
            flags += ["-X", option]
    unbuffered = getattr(sys.__stdout__, "write_through", False)
    return [sys.executable, *flags, *(["-u"] if unbuffered else [])]
