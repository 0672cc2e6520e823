"""The first release's own code, from the repository's history, beside today's."""

import asyncio
import compileall
import functools
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import processes
from tests.support.waiting import lines, until

FIRST_RELEASE = "15385b6"
HERE = Path(__file__).parent


class Sender:
    """shop.py as a process. Its functions are this object's methods."""

    def __init__(self, process):
        self.process = process

    def __getattr__(self, name):
        return functools.partial(self._request, name)

    async def _request(self, name, *args, **kwargs):
        self.process.stdin.write(json.dumps([name, args, kwargs]).encode() + b"\n")
        reply = await self.process.stdout.readline()
        assert reply, f"the sender has exited in {name}"
        return json.loads(reply)


class Release:
    def __init__(self, name, env, log):
        self.name, self._env, self._log = name, env | {"LOG": str(log)}, log
        self._numbers = itertools.count(1)
        self._senders, self._workers = [], []

    async def sender(self):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "shop"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self._log.parent,
            env=self._env,
        )
        self._senders.append(process)
        return Sender(process)

    async def worker(self, *options):
        command = ["-m", "aqworker", "-A", "shop", "run", "-n", f"{self.name}@shop"]
        output = self._log.with_name(f"{self.name}-{next(self._numbers)}.log")
        command += ["-c", 1, "--coroutines", 20, *options]
        worker = processes.WorkerProcess(command, output, self._env, program=sys.executable)
        self._workers.append(worker)
        await worker.logs("\nready\n")
        return worker

    def started(self):
        """The labels of the jobs that its workers have started."""
        starts = [line.split(" ", 1) for line in lines(self._log)]
        return sorted(label for release, label in starts if release == self.name)

    async def starts(self, *labels):
        try:
            await until(lambda: {*labels} <= {*self.started()}, timeout=40)
        except AssertionError as error:
            error.add_note(f"{self.name} has not started { ({*labels} - {*self.started()}) }")
            raise

    async def close(self):
        for worker in self._workers:
            worker.kill()
            print(worker.log[-6000:])  # shown if the test fails
        for sender in self._senders:
            if sender.returncode is None:
                sender.kill()
            await sender.communicate(b"")


@pytest.fixture(scope="session")
def first_source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first-release")
    command = ["git", "archive", FIRST_RELEASE, "src"]
    archive = subprocess.run(command, cwd=processes.ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"it needs a full clone of the repository: {archive.stderr.decode()}")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    compileall.compile_dir(folder, quiet=2)
    return folder / "src"


@pytest.fixture
async def old(conf, log, first_source):
    env = {f"AQWORKER_{name.upper()}": value for name, value in conf.items()}
    release = Release("old", env | {"PYTHONPATH": f"{first_source}{os.pathsep}{HERE}"}, log)
    yield release
    await release.close()


@pytest.fixture
async def new(conf, log):
    release = Release("new", processes.environment(**conf) | {"PYTHONPATH": str(HERE)}, log)
    yield release
    await release.close()
