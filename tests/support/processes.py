"""The `aqworker` command, as real processes."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
SAMPLE = "tests.support.sample"
CLUSTER = "tests.support.cluster"
COMMAND = str(Path(sys.executable).with_name("aqworker"))

_STALL = re.compile(
    r"(.* cannot renew its lease: .*\n)?.* is renewing its lease again\n"
    r"|.* is blocking the event loop, .*\n"
)


def environment(**settings):
    variables = {f"AQWORKER_{name.upper()}": str(value) for name, value in settings.items()}
    return os.environ | {"PYTHONPATH": str(ROOT), "COLUMNS": "200"} | variables


async def run(*command, cwd, env=None, stdin=""):
    return await asyncio.to_thread(
        subprocess.run,
        list(map(str, command)),
        cwd=cwd,
        env=env or environment(),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=60,
    )


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class WorkerProcess:
    def __init__(self, arguments, log, env, program=COMMAND):
        self._log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [program, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=log.parent,
                env=env,
                start_new_session=True,
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return self._log.read_text()

    @property
    def alive(self):
        return self.process.poll() is None

    def children(self):
        """The processes that run its tasks."""
        return self._running("aqworker.worker.pool.child_main")

    def liveness_process(self):
        return next(iter(self._running("aqworker.drivers.liveness.child")), None)

    def _running(self, module):
        found = []
        for child in psutil.Process(self.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if module in " ".join(child.cmdline()):
                    found.append(child.pid)
        return found

    def kill_with_descendants(self):
        """As a container is killed: none of them gets to act on the death of another."""
        family = [self.pid, *(each.pid for each in psutil.Process(self.pid).children(True))]
        for signum in (signal.SIGSTOP, signal.SIGKILL):
            for pid in family:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signum)
        self.process.wait()

    def signal(self, signum):
        self.process.send_signal(signum)

    async def logs(self, text):
        await until(lambda: text in self.log or not self.alive, timeout=40)
        assert text in self.log, self.log

    async def logs_nothing_after(self, text):
        """Except that a busy machine has held it up, and that it has got over that."""
        try:
            await until(lambda: _STALL.sub("", self.log).endswith(text))
        except AssertionError as error:
            error.add_note(self.log)
            raise

    async def exit_status(self, timeout=20):
        await until(lambda: not self.alive, timeout)
        return self.process.returncode

    def kill(self):
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self.process.wait()
