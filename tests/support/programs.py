"""A program of the test's own making, whose function `look` is a task on every executor."""

import subprocess
import textwrap

from aqworker.drivers.broker import Lane
from aqworker.formats.message import Message, encode, new_id
from aqworker.worker.suspects import SUSPECT_AFTER
from tests.support import processes
from tests.support.drivers import publish
from tests.support.waiting import until_state

PLACES = ("loop", "thread", "process", "suspect")

_TASKS = """
from aqworker import App

app = App("program")

@app.task(name="loop")
async def on_loop():
    return look()

@app.task(name="thread", executor="thread")
def in_thread():
    return look()

@app.task(name="process")
def in_process():
    return look()
"""


class Program(processes.WorkerProcess):
    """Writes tasks.py and runs a command beside it. Leaving its block kills what has started."""

    def __init__(self, folder, conf, head, *command, tail="", stdin=None, **variables):
        (folder / "tasks.py").write_text(textwrap.dedent(head) + _TASKS + textwrap.dedent(tail))
        self._log = folder / "program.log"
        with self._log.open("wb") as output:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=stdin or subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env=processes.environment(**conf, worker_concurrency=1) | variables,
                start_new_session=True,
            )
        self.pid = self.process.pid

    async def __aenter__(self):
        try:
            await self.logs("\nready\n")
        except BaseException:
            self.kill()
            raise
        return self

    async def __aexit__(self, *_):
        self.kill()
        print(self.log[-6000:])  # shown if the test fails


def worker(folder, conf, head, *options, **more):
    return Program(folder, conf, head, processes.COMMAND, "-A", "tasks", "run", *options, **more)


async def call(app, task):
    return await (await app.send(task)).result(40)


async def as_suspect(app, task):
    """Run a task as if it had been in workers that died, and so in a child of its own."""
    body = encode(Message(1, id=(id := new_id()), task=task, deaths=SUSPECT_AFTER))
    await publish(app.backend().broker, body, lane=Lane("default", "suspect"))
    await until_state(app.job(id), "SUCCESS", 40)
    return await app.job(id).result(40)


async def looks(app):
    """Return what `look` returns in each of PLACES."""
    seen = {place: await call(app, place) for place in PLACES[:-1]}
    return seen | {"suspect": await as_suspect(app, "loop")}
