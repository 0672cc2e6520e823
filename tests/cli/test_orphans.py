"""A service as the process that inherits orphans. A subreaper stands for PID 1, with no root."""

import os
import pty
import signal
import sys

import psutil
import pytest

from tests.support import processes, programs
from tests.support.programs import call
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.on("redis", also=["postgres"])]

AS_SUBREAPER = (
    *(sys.executable, "-Ic"),
    "import ctypes, fcntl, os, sys, termios; assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0;"
    "os.isatty(0) and fcntl.ioctl(0, termios.TIOCSCTTY, 0); os.execv(sys.argv[1], sys.argv[1:])",
)
SERVICE = (*AS_SUBREAPER, processes.COMMAND, "-A", "tasks")

LEAVES_AN_ORPHAN = """
import subprocess, time

def look():
    shell = subprocess.Popen("sleep 0.01 & echo $!; exit 7", shell=True, stdout=subprocess.PIPE)
    orphan = int(shell.stdout.read())
    time.sleep(0.05)  # in which a careless reaper would take the shell's status
    return orphan, shell.wait()
"""


async def test_orphans_are_reaped_and_tasks_keep_their_exit_statuses(app, conf, tmp_path):
    async with programs.Program(tmp_path, conf, LEAVES_AN_ORPHAN, *SERVICE, "run") as init:
        for place in ("loop", "thread", "process"):
            orphan, status = await call(app, place)
            assert status == 7
            await until(lambda: not psutil.pid_exists(orphan))  # noqa: B023
        init.signal(signal.SIGTERM)
        assert await init.exit_status() == 0
        assert "warm shutdown" in init.log


@pytest.mark.libraries
async def test_a_restart_keeps_one_init_and_a_kill_is_passed_on(conf, tmp_path):
    async with programs.Program(tmp_path, conf, "", *SERVICE, "run", "--autoreload") as init:
        (worker,) = psutil.Process(init.pid).children()
        with (tmp_path / "tasks.py").open("a") as file:
            file.write("# changed\n")
        await until(lambda: init.log.count("\nready\n") == 2)
        await until(lambda: psutil.Process(init.pid).children() == [worker])
        assert "--autoreload" in worker.cmdline()
        worker.kill()
        assert await init.exit_status() == 128 + signal.SIGKILL


@pytest.mark.libraries
async def test_one_ctrl_c_on_a_terminal_is_one_warm_shutdown(app, conf, tmp_path):
    head = """
        import pathlib, time
        def look():
            pathlib.Path("began").touch()
            while not pathlib.Path("gate").exists():
                time.sleep(0.01)
    """
    keyboard, terminal = pty.openpty()
    async with programs.Program(tmp_path, conf, head, *SERVICE, "run", stdin=terminal) as init:
        job = await app.send("thread")
        await until((tmp_path / "began").exists)
        (worker,) = psutil.Process(init.pid).children()
        assert os.tcgetpgrp(keyboard) == worker.pid
        os.write(keyboard, b"\x03")
        await init.logs("warm shutdown")
        (tmp_path / "gate").touch()
        assert (await job.result(20), await init.exit_status()) == (None, 0)
        assert "cold" not in init.log
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.libraries
async def test_a_script_keeps_the_threads_that_it_started(app, conf, tmp_path):
    head = """
        import threading
        (helper := threading.Thread(target=threading.Event().wait, daemon=True)).start()
        look = helper.is_alive
    """
    command = (*AS_SUBREAPER, sys.executable, "tasks.py", "run")
    tail = "if __name__ == '__main__': app.main()"
    async with programs.Program(tmp_path, conf, head, *command, tail=tail):
        assert await call(app, "loop") is True


@pytest.mark.libraries
async def test_beat_ends_with_its_init_and_an_errors_status_is_passed_on(conf, tmp_path):
    tail = "app.schedule('tick', on_loop.call(), every='1h')"
    async with programs.Program(tmp_path, conf, "", *SERVICE, "beat", tail=tail) as init:
        (beat,) = psutil.Process(init.pid).children()
    await until(lambda: processes.is_gone(beat.pid))
    done = await processes.run(*SERVICE, "run", "--loop=none", cwd=tmp_path)
    assert done.returncode == 2
