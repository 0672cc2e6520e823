"""Programs that gevent has patched: a Django site under gunicorn, a worker, and a test suite."""

import asyncio
import contextlib
import re
import socket
import subprocess
import sys

import httpx
import pytest

from aqworker import TaskFailed
from tests.support import processes, programs
from tests.support.marks import EVERY_BROKER
from tests.support.programs import PLACES, call, looks
from tests.support.waiting import until

pytestmark = [pytest.mark.libraries, pytest.mark.slow, pytest.mark.on("redis", also=["postgres"])]

PATCH = "from gevent import monkey; monkey.patch_all()\n"

SITE = """
import django, gevent
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connections
from django.http import JsonResponse
from django.urls import path
from aqworker import App

settings.configure(
    SECRET_KEY="test", ALLOWED_HOSTS=["*"], ROOT_URLCONF=__name__, DEBUG_PROPAGATE_EXCEPTIONS=True,
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
)
app = App("site")

@app.task(name="echo")
async def echo(value): ...

def query():
    # Its own: if Django is imported before the patch, greenlets would share `connection`.
    with connections.create_connection("default").cursor() as cursor:
        return cursor.execute("SELECT 42").fetchone()[0]

def send(request):
    turns = gevent.spawn(query)  # which runs only if this greenlet yields
    job = echo.enqueue_sync(request.GET["value"])
    return JsonResponse({"answers": [turns.value, query()], "job": job.id})

def give_up(request):
    job = echo.options(countdown=3600).enqueue_sync(0)
    with gevent.Timeout(0.05, False):
        job.result_sync()
    return JsonResponse({"answer": query()})

urlpatterns = [path("send", send), path("give_up", give_up)]
application = get_wsgi_application()
echo.enqueue_sync("at import")
"""


@contextlib.contextmanager
def gunicorn(folder, env, *options):
    log = folder / "gunicorn.log"
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as output:
        command = [sys.executable, "-m", "gunicorn", "-kgevent", f"-bfd://{listener.fileno()}"]
        with subprocess.Popen(
            [*command, "--no-control-socket", *options, "site_:application"],
            cwd=folder,
            env=env,
            pass_fds=[listener.fileno()],
            stderr=output,
        ) as server:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.terminate()
                print(log.read_text()[-3000:])  # shown if the test fails
    assert (server.returncode, re.search("Traceback|SIGKILL", log.read_text())) == (0, None)


@EVERY_BROKER
@pytest.mark.parametrize(
    ("head", "options"),
    [("", []), ("", ["--preload"]), (PATCH, ["--preload"])],
    ids=["plain", "preloaded", "patched and preloaded"],
)
async def test_under_gunicorn_a_view_enqueues_and_then_uses_the_orm(
    app, echo, conf, tmp_path, head, options
):
    (tmp_path / "site_.py").write_text(head + SITE)
    by_name = conf["broker_url"].replace("127.0.0.1", "localhost")
    env = processes.environment(**conf | {"broker_url": by_name})
    with gunicorn(tmp_path, env, *options) as url:
        async with httpx.AsyncClient(base_url=url, timeout=40, trust_env=False) as browser:
            pages = await asyncio.gather(*(browser.get(f"/send?value={n}") for n in range(20)))
            assert [page.json()["answers"] for page in pages] == [[42, 42]] * 20
            assert (await browser.get("/give_up")).json() == {"answer": 42}
    assert (await app.queues.stats("default"))["default"].ready == 21


USES_GEVENT = """
import gevent, subprocess, threading, time

def look():
    naps = [gevent.spawn(time.sleep, 0.01) for _ in range(3)]
    (thread := threading.Thread(target=time.sleep, args=[0.01])).start()
    thread.join()
    return len(gevent.joinall(naps)), subprocess.call(["sh", "-c", "exit 7"])
"""

MORE_TASKS = """
@app.task(name="patched")
def patched():
    on_loop.enqueue_sync()
    return monkey.is_module_patched("socket")

@app.task(name="overrun", soft_time_limit=1)
def overrun():
    from aqworker import SoftTimeLimitExceeded
    try:
        on_loop.options(countdown=3600).enqueue_sync().result_sync()
    except SoftTimeLimitExceeded:
        return "interrupted"

@app.task(name="busy")
def busy():
    import aqworker, os
    aqworker.current_job().progress(1)
    while not os.path.exists("gate"):  # which never yields to another greenlet
        pass

@app.task(name="spin", soft_time_limit=0.1)
def spin():
    def never_yield():
        while True:
            pass
    gevent.spawn(never_yield).join()
"""


@pytest.mark.parametrize("loop", ["uvloop", "asyncio"])
async def test_a_task_module_may_patch(app, conf, tmp_path, loop):
    head, options = PATCH + USES_GEVENT, ("--loop", loop)
    async with programs.worker(tmp_path, conf, head, *options, tail=MORE_TASKS) as worker:
        assert await looks(app) == dict.fromkeys(PLACES, (3, 7))
        assert await call(app, "patched") is True
        assert "patch_all() applies to pool processes only" in worker.log
        assert await call(app, "overrun") == "interrupted"
        busy = await app.send("busy")

        async def has_progress():
            return (await busy.status()).progress

        await until(has_progress)
        (tmp_path / "gate").touch()
        await worker.logs_nothing_after("\nready\n")
        with pytest.raises(TaskFailed, match="SoftTimeLimitExceeded"):
            await call(app, "spin")
        worker.process.terminate()
        assert await worker.exit_status() == 0


async def test_a_script_that_has_patched_already_is_told_how_to_start(conf, tmp_path):
    command = (sys.executable, "tasks.py", "run")
    script = programs.Program(tmp_path, conf, PATCH, *command, tail="app.main()")
    assert await script.exit_status() == 2
    assert "Start the worker as `aqworker -A MODULE run`" in script.log


TESTS_ITSELF = """
if __name__ == "__main__":
    from aqworker.testing import Harness
    for processes, sync in (False, True), (False, False), (True, False), (True, True):
        with Harness(app, processes=processes) as harness:
            jobs = [task.enqueue_sync() for task in (in_thread, in_process)]
            harness.drain_sync() if sync else asyncio.run(harness.drain())
            print([job.result_sync() for job in jobs], flush=True)
"""


async def test_the_harness_works_in_a_patched_process(conf, tmp_path):
    head = PATCH + "import asyncio; look = lambda: asyncio._get_running_loop() is None"
    script = programs.Program(tmp_path, conf, head, sys.executable, "tasks.py", tail=TESTS_ITSELF)
    try:
        await script.exit_status(60)
        assert script.log.startswith("[True, True]\n" * 3)
        assert "ImproperlyConfigured: gevent lets only the main thread" in script.log
    finally:
        script.kill()
