"""Running as a container's first process, which inherits every orphan and has to reap it.

A worker cannot do that itself: waiting for any child would steal the exit statuses that its tasks'
`subprocess` calls are waiting for. So the process forks, and its first half becomes `reaper.py`.
"""

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path

import psutil

from aqworker.cli import daemon
from aqworker.cli.output import warn

_PR_SET_PDEATHSIG = 1
_PR_GET_CHILD_SUBREAPER = 37


def leave_to_init() -> None:
    """If this process inherits orphans, have it only reap them, and return in a fork of it."""
    if sys.platform != "linux" or not _inherits_orphans():
        return
    if psutil.Process().num_threads() > 1:
        warn(
            "This script has started threads, which a fork would lose, so orphaned processes are "
            "not reaped. Start it as `aqworker -A MODULE`, or with `docker run --init`"
        )
        return
    daemon.flush_streams()
    # Blocked signals wait, across the exec, until reaper.py can pass them on.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if child := os.fork():
        reaper = Path(__file__).with_name("reaper.py")
        os.execv(sys.executable, [sys.executable, "-I", "-S", str(reaper), str(child)])
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    _leave_process_group()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _inherits_orphans() -> bool:
    is_subreaper = ctypes.c_int()
    ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper))
    return os.getpid() == 1 or bool(is_subreaper.value)


def _leave_process_group() -> None:
    """Otherwise one Ctrl-C would arrive twice, directly and through reaper.py, and stop tasks."""
    group = os.getpgrp()
    os.setpgid(0, 0)
    for stream in range(3):
        with contextlib.suppress(OSError):  # it is not the terminal
            if os.tcgetpgrp(stream) == group:
                os.tcsetpgrp(stream, os.getpgrp())
