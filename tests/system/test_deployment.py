"""The deployment files agree with the product, and the example runs with one command."""

import contextlib
import io
import json
import re
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import pytest
import yaml
from PIL import Image

from aqworker.config import units
from tests.support import processes
from tests.support.processes import ROOT
from tests.support.servers import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.slow

ENV = processes.environment() | {"PYTHONPATH": str(ROOT / "examples")}


def compose():
    worker = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["worker"]
    command = json.loads(re.search(r"^CMD (.*)", (ROOT / "Dockerfile").read_text(), re.M)[1])
    variables = {k: re.sub(r"\${\w+:-(.*)}", r"\1", v) for k, v in worker["environment"].items()}
    return command, variables, worker["stop_grace_period"]


def systemd():
    unit = (ROOT / "deploy/aqworker.service").read_text()
    variables = dict(re.findall(r"^Environment=(\w+)=(.*)", unit, re.M))
    values = dict(re.findall(r"^(\w+)=(.*)", unit, re.M))
    return values["ExecStart"].split(), variables, values["TimeoutStopSec"]


def kubernetes():
    pod = yaml.safe_load((ROOT / "deploy/kubernetes.yaml").read_text())["spec"]["template"]["spec"]
    (worker,) = pod["containers"]
    command = worker["command"] + worker["args"]
    assert str(worker["ports"][0]["containerPort"]) == command[command.index("--http-port") + 1]
    variables = {each["name"]: each["value"] for each in worker["env"]}
    return command, variables, pod["terminationGracePeriodSeconds"]


@pytest.mark.parametrize("read", [compose, systemd, kubernetes])
async def test_a_worker_accepts_the_command_and_can_stop_within_the_grace(read, tmp_path):
    (_, *arguments), variables, grace = read()
    command = [processes.COMMAND, *arguments, "--check"]
    done = await processes.run(*command, cwd=tmp_path, env=ENV | variables)
    assert done.returncode == 0, done.stderr
    assert units.seconds(grace) >= units.seconds(variables["AQWORKER_WORKER_SHUTDOWN_TIMEOUT"]) + 40


def test_the_compose_file_names_its_own_postgres_and_the_image_has_the_driver():
    text = (ROOT / "docker-compose.yml").read_text()
    url = urlsplit(re.search(r"BROKER=(postgresql://[^;]+)", text)[1])
    login = yaml.safe_load(text)["services"][url.hostname]["environment"]
    assert (url.username, url.password) == (login["POSTGRES_USER"], login["POSTGRES_PASSWORD"])
    assert url.path == f"/{url.username}"
    assert "postgres" in re.search(r"/project\[(.*)]", (ROOT / "Dockerfile").read_text())[1]


async def test_the_photo_service_runs_with_one_command_and_stops_warmly(tmp_path):
    port, log = free_port(), tmp_path / "log"
    Image.new("RGB", (800, 600)).save(picture := io.BytesIO(), "JPEG")
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(log.open("w"))
        command = [sys.executable, "-m", "photos", str(port)]
        service = subprocess.Popen(command, cwd=tmp_path, env=ENV, stdout=output, stderr=output)
        stack.enter_context(service)
        stack.callback(service.kill)
        await until(lambda: "Uvicorn running" in log.read_text() or service.poll() is not None, 60)
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False)
        stack.enter_context(client)
        job = client.post("/customers/acme/photos", content=picture.getvalue()).json()
        last = json.loads(client.get(job["events"]).text.strip().rpartition("data: ")[2])
        assert client.get(last["thumbnails"][0]["url"]).headers["content-type"] == "image/jpeg"
        service.send_signal(signal.SIGTERM)
        assert service.wait(30) == 0
    assert "heard from request" in log.read_text()
    assert "Traceback" not in log.read_text()
