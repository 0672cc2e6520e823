"""`manage.py aqworker`, and `aqworker -A aqworker.integrations.django`."""

import json
import signal

import pytest

from aqworker import App
from tests.support import processes
from tests.support.django_project import Project
from tests.support.waiting import until

pytestmark = [pytest.mark.libraries, pytest.mark.slow]

TASKS = """
import logging, os, sys
from django.conf import settings
from aqworker.integrations.django import app
from orders.models import Order

@app.task(name="flavour", queue="special")
def flavour() -> str:
    logging.getLogger("orders").warning("asked")
    logging.getLogger("django.dispatch").error("a receiver failed")
    return settings.FLAVOUR

@app.task(name="kill_the_worker", queue="special")
async def kill_the_worker() -> str:
    if "aqworker.cli.serving" in sys.modules:
        os._exit(1)
    return settings.FLAVOUR
"""
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"own": {"format": "OWN %(name)s %(message)s"}},
    "handlers": {
        "file": {"class": "logging.FileHandler", "filename": "own.log", "formatter": "own"}
    },
    "loggers": {"orders": {"handlers": ["file"]}},
}
DJANGO = ["-A", "aqworker.integrations.django"]


@pytest.fixture
def project(tmp_path):
    options = {"BROKER_URL": f"sqlite:///{tmp_path}/queue.db", "WORKER_CONCURRENCY": 1}
    project = Project(tmp_path, options, FLAVOUR="plain", LOGGING=LOGGING)
    project.write("orders/tasks.py", TASKS)
    project.write("elsewhere/other.py", "from shop.settings import *\nFLAVOUR = 'other'")
    return project


@pytest.fixture
async def ask(tmp_path):
    async def ask():
        return await (await app.send("flavour", queue="special")).result(60)

    async with App(broker=f"sqlite:///{tmp_path}/queue.db") as app:
        yield ask


async def test_help_version_and_mistakes_are_aqworkers(project):
    assert (await project.manage("aqworker", "--version")).stdout.startswith("aqworker ")
    assert "manage.py aqworker [OPTIONS]" in (await project.manage("help", "aqworker")).stdout
    assert "--queues" in (await project.manage("aqworker", "run", "-h")).stdout
    assert "leave out -A" in (await project.manage("aqworker", "-A", "x", "run", status=2)).stderr
    output = await project.script("""
        import io
        from django.core.management import CommandError, call_command
        call_command("aqworker", "queues", "--json", stdout=(out := io.StringIO()))
        try:
            call_command("aqworker", "migrate")
        except CommandError as error:
            print(f"[{out.getvalue()}, {error.returncode}]")
    """)
    queues, status = json.loads(output)
    assert (set(queues), status) == ({"default", "special"}, 2)


async def test_what_keeps_a_worker_from_starting_is_told_without_a_traceback(project):
    async def refusal(*command, **variables):
        run = project.run if command[0] == processes.COMMAND else project.manage
        said = (await run(*command, "run", "--check", status=2, **variables)).stderr
        assert "Traceback" not in said
        return said

    assert "set DJANGO_SETTINGS_MODULE" in await refusal(processes.COMMAND, *DJANGO)
    said = await refusal(processes.COMMAND, *DJANGO, DJANGO_SETTINGS_MODULE="shop.setings")
    assert "no such module" in said

    project.append("orders/models.py", "class Bad(models.Model):\n    x_ = models.TextField()\n")
    assert "fields.E001" in await refusal("aqworker")
    await project.manage("aqworker", "run", "--check", "--skip-checks")

    project.append("orders/tasks.py", "import no_such_module")
    said = await refusal("aqworker")
    assert said.startswith("Error: cannot import 'orders.tasks': ModuleNotFoundError")
    assert "orders/tasks.py, line" in said

    project.append("shop/settings.py", "AQWORKER['QUEUES'] = []")
    assert (await refusal("aqworker")).startswith("Error: AQWORKER['QUEUES'] is not a setting")
    project.append("shop/settings.py", "\nAQWORKER = {'APP': 'shop.queu:app'}")
    assert "No module named 'shop.queu'" in await refusal("aqworker")


async def test_pool_processes_and_restarts_keep_djangos_options(project, ask, tmp_path):
    djangos = ["--settings", "other", "--pythonpath=elsewhere"]
    async with project.worker("-Q", "special", *djangos, "--autoreload") as worker:
        assert await ask() == "other"
        await until(lambda: (tmp_path / "own.log").read_text() == "OWN orders asked\n")
        await worker.logs("a receiver failed")
        worker.signal(signal.SIGHUP)
        await until(lambda: worker.log.count("\nready\n") == 2, timeout=60)
        project.append("elsewhere/other.py", "\nFLAVOUR = 'changed'")
        await until(lambda: worker.log.count("\nready\n") == 3, timeout=60)
        assert await ask() == "changed"
        assert "Traceback" not in worker.log
        project.append("orders/models.py", "\nnot_yet")
        await worker.logs("Waiting for a change")
        project.append("orders/models.py", " = 1")
        await until(lambda: worker.log.count("\nready\n") == 4, timeout=60)
        worker.signal(signal.SIGTERM)
        assert await worker.exit_status() == 0


async def test_multi_starts_detached_workers_through_manage_py(project, ask):
    options = ["one", "--settings=other", "--pythonpath", "elsewhere"]
    try:
        await project.manage("aqworker", "multi", "start", *options)
        assert await ask() == "other"
    finally:
        assert "stopped" in (await project.manage("aqworker", "multi", "stopwait", *options)).stdout


@pytest.mark.faults
async def test_a_suspect_runs_in_a_process_that_has_django(project, tmp_path):
    async with App(broker=f"sqlite:///{tmp_path}/queue.db") as app:
        job = await app.send("kill_the_worker", queue="special")
        for _ in range(2):
            async with project.worker(wait=False) as doomed:
                assert await doomed.exit_status(60) == 1
        async with project.worker("--settings=other", "--pythonpath=elsewhere"):
            assert await job.result(60) == "other"
