"""A worker process that runs the tasks of heard.py under a test's own logging set-up."""

import asyncio
import json
import signal

from aqworker.drivers.broker import Lane
from aqworker.formats.message import Message, encode, new_id
from aqworker.worker.suspects import SUSPECT_AFTER
from tests.support.drivers import publish
from tests.support.waiting import until

PLACES = ("loop", "thread", "process", "suspect")


class Scene:
    def __init__(self, app, start_worker, folder):
        self._app, self._start_worker, self._folder = app, start_worker, folder

    async def start(self, code, *flags, **settings):
        (self._folder / "scene.py").write_text(f"from tests.support.heard import *\n{code}")
        self.worker = await self._start_worker("-c", 1, *flags, app="scene", wait=False, **settings)

    async def run(self, name, place, text=None):
        """Run a task to its end, in one of `PLACES`, which is also its argument by default."""
        text = text or place
        if place == "suspect":
            message = Message(1, id=new_id(), task=f"{name}_loop", deaths=SUSPECT_AFTER)
            body = encode(message)[:-1] + b',"args":%b}' % encode([text])
            await publish(self._app.backend().broker, body, lane=Lane("default", "suspect"))
            job = self._app.job(message.id)
        else:
            job = await self._app.send(f"{name}_{place}", [text])

        async def has_ended():
            assert not self.worker.process.poll(), self.worker.log
            return (await job.status()).state.final

        await until(has_ended, 60)
        return job.id

    async def run_everywhere(self, name, text=None):
        ids = await asyncio.gather(*(self.run(name, place, text) for place in PLACES))
        return dict(zip(PLACES, ids, strict=True))

    async def stop(self):
        """Return what the worker and its children have written to their stdout and stderr."""
        self.worker.signal(signal.SIGTERM)
        assert await self.worker.exit_status(40) == 0
        assert "Logging error" not in self.worker.log
        return self.worker.log

    def read(self, name):
        return (self._folder / name).read_text()

    def read_json(self, name):
        return [json.loads(line) for line in self.read(name).splitlines()]
