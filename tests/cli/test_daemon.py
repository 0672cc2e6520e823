"""`--pidfile` and `--detach`."""

import os
import signal

import pytest

from tests.support.processes import SAMPLE, is_gone
from tests.support.waiting import lines, until

pytestmark = pytest.mark.on("redis", also=["postgres"])


async def test_a_live_pid_file_refuses_a_second_start_and_a_stale_one_does_not(
    cli, start_worker, tmp_path
):
    flags = ["-c", 1, "-n", "w1@x", "--pidfile", "run/%n.pid"]
    path = tmp_path / "run/w1.pid"
    first = await start_worker(*flags)
    assert "running already" in (await cli("-A", SAMPLE, "run", *flags, status=2)).stderr
    assert lines(path) == [str(first.pid)]
    first.kill()
    second = await start_worker(*flags)
    assert lines(path) == [str(second.pid)]
    second.signal(signal.SIGTERM)
    await second.exit_status()
    assert not path.exists()


async def test_a_detached_worker_is_ready_when_the_command_returns_and_restarts_in_place(
    cli, admin, tmp_path
):
    await cli("-A", SAMPLE, "run", "-c", 1, "-D", "--pidfile", "w.pid", "-f", "w.log")
    pid = int((tmp_path / "w.pid").read_text())
    try:
        assert (await admin.ask("stats"))["pid"] == pid
        os.kill(pid, signal.SIGHUP)
        # At every stage of the restart, a signal that is not meant to kill must not.
        await until(
            lambda: (
                os.kill(pid, signal.SIGUSR1)
                or (tmp_path / "w.log").read_text().count("    ready") == 2
            )
        )
        assert (await admin.ask("stats"))["pid"] == pid
        await admin.tell("shutdown")
        await until(lambda: is_gone(pid))
    finally:
        if not is_gone(pid):
            os.kill(pid, signal.SIGKILL)
    failed = await cli("-A", SAMPLE, "-b", "redis://127.0.0.1:1", "worker", "-D", status=69)
    assert "cannot reach" in failed.stderr
