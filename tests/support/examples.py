"""The examples in a page of the manual, or in a part of one, as files and processes.

A Python block that starts with `# path/name.py` is added to that file. The other Python blocks make
up the script, which may await at the top level. Each `$` line of a console block is a command.
"""

import contextlib
import json
import re
import shlex
import sys

from tests.support import processes
from tests.support.waiting import until

RUN_WITH_AWAIT = (
    "import ast, asyncio, sys; "
    "asyncio.run(eval(compile(sys.stdin.read(), 'page', 'exec', ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)))"
)
PROGRAMS = {
    "aqworker": [processes.COMMAND],
    "python": [sys.executable],
    "celery": [sys.executable, "-m", "celery"],
    "pytest": [sys.executable, "-m", "pytest"],
    "gunicorn": [sys.executable, "-m", "gunicorn"],
    "uvicorn": [sys.executable, "-m", "uvicorn"],
}


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands_in(text):
    lines = re.findall(r"^\$ (.*)", "".join(blocks(text, "console")), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def as_program(command):
    """Return a page's command as one that runs in the tests' environment."""
    return [*PROGRAMS[command[0]], *command[1:]]


class Examples:
    def __init__(self, text, folder, language="python", **variables):
        self.folder = folder
        self.env = processes.environment() | variables
        self.script = ""
        for block in blocks(text, language):
            if name := re.match(r"# ([\w/]+\.py)\n", block):
                (folder / name[1]).parent.mkdir(parents=True, exist_ok=True)
                with (folder / name[1]).open("a") as file:
                    file.write(block)
            else:
                self.script += block
        self.commands = commands_in(text)
        self.start = next((each for each in self.commands if "run" in each), None)
        if self.start:
            self.commands.remove(self.start)

    @contextlib.asynccontextmanager
    async def worker(self, subfolder=""):
        """Run the command that starts a worker, or else a worker for `tasks.py`."""
        arguments = self.start[1:] if self.start else ["-A", "tasks", "run"]
        worker = processes.WorkerProcess(
            arguments, self.folder / subfolder / "worker.log", self.env
        )
        try:
            await worker.logs("\nready\n")
            yield worker
        finally:
            worker.kill()

    async def run(self, program, *arguments, subfolder="", stdin=""):
        """Run a command that must succeed, and return its output."""
        command = [*PROGRAMS[program], *arguments]
        done = await processes.run(*command, cwd=self.folder / subfolder, env=self.env, stdin=stdin)
        assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
        return done.stdout

    async def dead_letters_when_idle(self):
        """Wait until the worker's app has no job left anywhere, and count its dead letters."""
        counts = {}

        async def is_idle():
            output = await self.run("aqworker", *self.start[1:3], "queues", "--json")
            counts.update(json.loads(output)["default"])
            return not any(counts[state] for state in ("outbox", "ready", "unacked"))

        await until(is_idle, timeout=40)
        return counts["dead"]

    async def run_all(self):
        """Run the script, and then each command but the worker's."""
        if self.script:
            awaiting = f"import asyncio\nawait asyncio.sleep(0)\n{self.script}"
            await self.run("python", "-c", RUN_WITH_AWAIT, stdin=awaiting)
        return [await self.run(*command) for command in self.commands]
