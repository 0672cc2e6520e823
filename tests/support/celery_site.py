"""A Celery deployment on a test's own servers: its producers, its workers, and ours beside them."""

import asyncio
import contextlib
import functools
import itertools
import json
import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kombu.pools
from celery.backends.redis import RedisBackend

from aqworker.worker.worker import Worker
from tests.support import processes
from tests.support.celery_apps import celery_with

SAMPLE = "tests.support.celery_sample"
OLDEST = Path(sys.prefix, "oldest-celery")
"""Where the Makefile installs the oldest supported Celery, with its own kombu and redis-py."""

_PRODUCER = """\
import json
from celery import chain, chord, group
from tests.support.celery_apps import celery_from_environment
app = celery_from_environment()
app.set_default()
s = app.signature
def main():
{body}
print(json.dumps(main(), default=repr))
"""


class CelerySite:
    def __init__(self, folder, conf, **settings):
        self.folder = folder
        self.conf = conf
        """The settings of the aqworker deployment."""
        self.settings = {"broker_connection_retry_on_startup": True} | settings
        """Celery's settings, which must suit JSON. Change them before anything uses them."""
        self._apps, self._processes, self._numbers = [], [], itertools.count(1)
        self._thread = ThreadPoolExecutor(1, "celery-producer")

    def make_app(self, **settings):
        """Return a new Celery app with no tasks, as another service would have."""
        self._apps.append(app := celery_with("proj", self.settings | settings))
        # It would unsubscribe whenever it is collected: on any thread, and during any later test.
        app.AsyncResult.__del__ = lambda result: None
        return app

    @functools.cached_property
    def app(self):
        """The producer's Celery app."""
        return self.make_app()

    async def call(self, function, *args, **kwargs):
        """Make a blocking call. All share one thread, since Celery keeps a backend for each."""
        work = functools.partial(function, *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def s(self, name, *args, **kwargs):
        return self.app.signature(name, args, kwargs)

    async def send(self, name, *args, kwargs=None, **options):
        """Send a task with Celery's options, and return its AsyncResult."""
        return await self.call(self.app.send_task, name, args, kwargs, **options)

    async def get(self, result, timeout=30, **options):
        return await self.call(result.get, timeout=timeout, interval=0.02, **options)

    async def produce(self, body, *, oldest=False):
        """Run a function's body in a new process, and return what it returns, through JSON.

        It has `app`, `s` (which is `app.signature`), `chain`, `chord` and `group`.
        """
        script = _PRODUCER.format(body=textwrap.indent(textwrap.dedent(body), "    "))
        env = self.environment(oldest=oldest)
        done = await processes.run(sys.executable, "-c", script, cwd=self.folder, env=env)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    async def cli(self, *arguments, app=SAMPLE, oldest=False, status=0):
        """Run `celery` to its end, and check its exit status."""
        command = [sys.executable, *_celery_command(app), *arguments]
        done = await processes.run(*command, cwd=self.folder, env=self.environment(oldest=oldest))
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def start_celery(self, *arguments, app=SAMPLE, oldest=False):
        """Start `celery` with a command that goes on, such as `flower` or `beat`."""
        env = self.environment(oldest=oldest)
        return self.start(sys.executable, *_celery_command(app), *arguments, env=env)

    async def start_celery_worker(self, *arguments, app=SAMPLE, oldest=False):
        """Start a Celery worker. It has four threads, unless the arguments say otherwise."""
        usual = ["--pool=threads", "--concurrency=4", "--loglevel=INFO"]
        usual += [f"--hostname=celery{len(self._processes) + 1}@test"]
        usual += ["--without-mingle", "--without-gossip"]  # which take a second
        worker = self.start_celery("worker", *usual, *arguments, app=app, oldest=oldest)
        await worker.logs(" ready.")
        return worker

    def worker(self, app, queues=None, *, hostname=None, celery_app=None, **settings):
        """Return our worker, to run in this process. It takes these of Celery's queues."""
        from aqworker.integrations.celery.bridge import CeleryBridge

        bridge = CeleryBridge(celery_app or self.make_app(), queues)
        return Worker(app, hostname=hostname, overrides=settings, bridges=[bridge])

    async def start_worker(self, *arguments, app=SAMPLE, oldest=False, wait=True, **settings):
        """Start `aqworker run --celery` on a module that has `app` and `celery_app`."""
        arguments = ["-A", f"{app}:app", "run", "--celery", f"{app}:celery_app", *arguments]
        env = self.environment(**settings)
        if oldest:
            env["PYTHONPATH"] += os.pathsep + str(self._oldest_without_its_redis)
        worker = self.start(processes.COMMAND, *arguments, env=env)
        if wait:
            await worker.logs("\nready\n")
        return worker

    def environment(self, *, oldest=False, **settings):
        """The environment of a process that belongs to the site. Keywords are our settings."""
        env = processes.environment(**self.conf | settings)
        if oldest:
            assert OLDEST.is_dir(), f"{OLDEST} is missing. `make test-libraries` installs it"
            env["PYTHONPATH"] += os.pathsep + str(OLDEST)
        return env | {"CELERY_SITE": json.dumps(self.settings)}

    @functools.cached_property
    def _oldest_without_its_redis(self):
        """What pip installs beside aqworker, which needs a newer redis-py than that Celery pins."""
        (folder := self.folder / "oldest").mkdir()
        for package in ("celery", "kombu"):
            (folder / package).symlink_to((OLDEST / package).resolve(strict=True))
        return folder

    def start(self, program, *arguments, env):
        """Start any program in the site's folder. It is killed when the test ends."""
        log = self.folder / f"site-{next(self._numbers)}.log"
        self._processes.append(processes.WorkerProcess(arguments, log, env, program))
        return self._processes[-1]

    def close(self):
        for process in self._processes:
            if process.alive:
                process.kill_with_descendants()
            print(process.log[-6000:])  # shown if the test fails
        self._thread.submit(self._disconnect).result(60)
        self._thread.shutdown()

    def _disconnect(self):
        for app in self._apps:
            if consumer := getattr(app._backend, "result_consumer", None):
                with contextlib.suppress(Exception):  # a test may have broken the server
                    consumer.stop()
            if isinstance(app._backend, RedisBackend):
                app._backend.client.connection_pool.disconnect()
            app.close()
        kombu.pools.reset()


def _celery_command(app):
    return ["-m", "celery", "-A", f"{app}:celery_app" if ":" not in app else app]
