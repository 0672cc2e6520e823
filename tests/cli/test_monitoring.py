import json
import signal
import sys

import httpx
import pytest

from tests.support import processes
from tests.support.servers import free_port
from tests.support.waiting import lines, until

pytestmark = pytest.mark.slow

CAMERA = """
from aqworker import Camera

class Printer(Camera):
    def on_shutter(self, state):
        print("results", [task.result for task in state.tasks.values()], flush=True)
"""

WITHOUT_EXTRAS = (
    "import sys; from aqworker.cli import main; "
    "sys.modules.update(dict.fromkeys("
    "['textual', 'uvicorn', 'prometheus_client', 'opentelemetry'])); main()"
)


@pytest.fixture
def start(conf, tmp_path):
    started = []

    async def start(*arguments, ready):
        log = tmp_path / f"{arguments[0]}.log"
        started.append(processes.WorkerProcess(arguments, log, processes.environment(**conf)))
        await started[-1].logs(ready)
        return started[-1]

    yield start
    for process in started:
        process.kill()


async def test_dump_prints_json_lines(app, double, start, tmp_path):
    async with app.worker():
        dump = await start("events", "--dump", "--type", "task-succeeded", ready="Listening")
        await double.options(id="\x1b[2J\u202e").enqueue(21)
        await dump.logs('"42"')
    dump.signal(signal.SIGINT)
    assert await dump.exit_status() == 0
    _, line = lines(tmp_path / "events.log")
    assert line.isprintable()
    assert json.loads(line)["uuid"] == "\x1b[2J\u202e"


@pytest.mark.on("redis", also=["postgres"])
async def test_a_camera_runs_from_the_command_line(app, double, start, tmp_path):
    (tmp_path / "cams.py").write_text(CAMERA)
    async with app.worker():
        camera = await start("events", "-c", "cams.Printer", "-F", "50ms", ready="results []")
        await double.enqueue(21)
        await camera.logs("results ['42']")


@pytest.mark.on("redis")
async def test_the_dashboard_serves_loopback_until_it_is_stopped(start):
    port = free_port()
    dashboard = await start("dashboard", "--port", port, ready=f"http://127.0.0.1:{port}/")
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        assert (await client.get("/api/status")).json()["problem"] is None
    dashboard.signal(signal.SIGTERM)
    await until(lambda: not dashboard.alive)
    assert (dashboard.process.returncode, "Traceback" in dashboard.log) == (0, False)


@pytest.mark.on("sqlite")
@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("dashboard --host 0.0.0.0", "needs a token"),
        ("events", "needs a terminal"),
        ("events --camera json:JSONDecoder", "subclass of aqworker.Camera"),
    ],
)
async def test_what_cannot_work_is_refused(cli, command, reason):
    assert reason in (await cli(*command.split(), status=2)).stderr


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("events", "monitor"),
        ("dashboard", "monitor"),
        (f"-A {processes.SAMPLE} run --http-port 1", "monitor"),
        ("call add", "otel"),
    ],
)
async def test_a_missing_extra_gives_one_line(tmp_path, command, extra):
    env = processes.environment(tracing=extra == "otel")
    arguments = (sys.executable, "-c", WITHOUT_EXTRAS, *command.split())
    done = await processes.run(*arguments, cwd=tmp_path, env=env)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line.endswith(f"pip install '.[{extra}]'")) == (2, True)
