"""A program that passes signals on to one child, reaps all others, and ends as that child ends.

orphans.py starts it with every signal blocked. It runs by path and imports nothing of aqworker,
so that it takes little memory.
"""

import os
import signal
import sys


def supervise(child: int) -> int:
    """Return the child's exit status, or as a shell does, 128 plus the signal that killed it."""
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                status = os.waitstatus_to_exitcode(ended[1])
                return status if status >= 0 else 128 - status
        if (signum := signal.sigwait(signal.valid_signals())) != signal.SIGCHLD:
            os.kill(child, signum)


if __name__ == "__main__":
    sys.exit(supervise(int(sys.argv[1])))
