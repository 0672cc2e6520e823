"""A worker as a process of its own: its banner, log and signals."""

import asyncio
import os
import signal
import socket

import pytest

from tests.support.waiting import lines, until

ESCAPES = "\x1b[2J[bold]\x07\r"
OWN_LOGGING = """
import logging, os, pathlib, signal
from aqworker import App

app = App()
logging.basicConfig(level="INFO", format="own %(task_name)s %(message)s")

@app.task
async def speak(): logging.info("hello")

if "SLOW" in os.environ:
    app.task(lambda: None)
    if os.getppid() != int(os.environ["SLOW"]):
        pathlib.Path("importing").touch()
        signal.pause()
"""


@pytest.mark.on("redis", also=["sqlite", "postgres"])
async def test_a_debug_log_shows_no_argument(sample, start_worker, app):
    worker = await start_worker("-c", 1, "-l", "debug", task_unknown_grace=0)
    for name in ("echo", "echo_in_pool", "square", "unheard_of"):
        job = await app.send(name, ["private"])
        await worker.logs(f"{name}[{job.id}]")
        await asyncio.gather(job.result(20), return_exceptions=True)
    worker.signal(signal.SIGTERM)
    await worker.exit_status()
    assert "private" not in worker.log


@pytest.mark.on("amqp")
async def test_the_banner_and_the_log_name_things_but_show_no_password_or_argument(
    sample, start_worker, rabbit_server, conf
):
    rabbit_server.ctl("add_user", conf["namespace"], "hunter2#/@")
    rabbit_server.ctl("set_permissions", conf["namespace"], ".*", ".*", ".*")
    url = rabbit_server.url.replace("guest:guest", f"{conf['namespace']}:hunter2%23%2F%40")
    flags = ["-b", url, "-n", "w1@%h", "-Q", "default", "-c", 1, "--coroutines", 7, "-l", "DEBUG"]
    worker = await start_worker(*flags)
    quiet = await sample.echo.enqueue("private")
    on_loop = await sample.chatter.enqueue(f"hello{ESCAPES}\nforged")
    in_pool = await sample.chatter_in_pool.enqueue("hello")
    for job in (quiet, on_loop, in_pool):
        await job.result(20)
    worker.signal(signal.SIGTERM)
    await worker.exit_status()

    for expected in (
        f"node    w1@{socket.gethostname()}\n",
        f":***@127.0.0.1:{rabbit_server.port}//\n",
        "queues  default\n",
        "slots   7 coroutines, 1 process\n",
        "square (process)\n",
        f"echo[{quiet.id}] succeeded in",
        f"WARNING chatter[{on_loop.id}]: hello",
        f"ERROR chatter_in_pool[{in_pool.id}]: hello",
    ):
        assert expected in worker.log
    for unwanted in ("hunter2", "private", "\x1b", "\nforged"):
        assert unwanted not in worker.log


@pytest.mark.on("sqlite")
async def test_an_exit_in_a_tasks_own_helper_task_does_not_end_the_worker(cli, start_worker):
    await start_worker("-c", 1)
    assert "SystemExit: 3" in (await cli("call", "exit_in_helper", "-t", 20, status=1)).stderr
    assert (await cli("call", "add", "-a", "[1, 2]", "-t", 20)).stdout == "3\n"


@pytest.mark.on("sqlite")
async def test_an_apps_own_log_format_and_level_are_kept(cli, start_worker, tmp_path):
    (tmp_path / "own.py").write_text(OWN_LOGGING)
    worker = await start_worker(app="own")
    await cli("call", "own.speak")
    await worker.logs("own own.speak hello")


@pytest.mark.on("sqlite")
async def test_a_signal_stops_a_worker_that_is_still_starting(start_worker, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN_LOGGING)
    monkeypatch.setenv("SLOW", str(os.getpid()))  # only a pool child hangs in its import
    worker = await start_worker("-c", 1, app="own", wait=False)
    await until((tmp_path / "importing").exists)
    worker.signal(signal.SIGINT)
    assert await worker.exit_status() == 0
    assert "ready" not in worker.log


@pytest.mark.on("redis", also=["postgres"])
async def test_hup_restarts_warmly_unless_term_follows_and_usr1_logs_stacks(
    sample, start_worker, log, gate
):
    worker = await start_worker("-c", 1)
    for then_term in (False, True):
        await until(lambda: worker.log.count("\nready\n") == 1 + then_term)  # noqa: B023
        job = await sample.hold.enqueue(log, gate)
        await until(lambda: job.id in "".join(lines(log)))  # noqa: B023
        worker.signal(signal.SIGUSR1)
        await worker.logs("in hold\n")
        worker.signal(signal.SIGHUP)
        await until(lambda: worker.log.count("restarting on SIGHUP") == 1 + then_term)  # noqa: B023
        if then_term:
            worker.signal(signal.SIGTERM)
            await worker.logs("warm shutdown:")
        gate.touch()
        assert await job.result(20) == 1
        gate.unlink()
    assert await worker.exit_status() == 0
    assert (worker.log.count("\nready\n"), "Thread MainThread" in worker.log) == (2, True)
