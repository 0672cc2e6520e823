"""Processes, kept at strength as a supervisor would."""

import asyncio
import itertools

from benchmarks.chaos import tasks
from tests.support.processes import COMMAND, WorkerProcess, environment
from tests.support.waiting import until

WORKER = (COMMAND, "-A", tasks.__name__, "run", "-c", 2, "--coroutines", 100)
RELAY = (COMMAND, "-A", tasks.__name__, "run", "-Q", "unused")
"""A worker that runs no task, so that killing it excuses no second run."""


class Fleet:
    def __init__(self, size, folder, settings, name="worker", command=WORKER):
        self.workers = []
        self.journal = folder / "journal"
        self._size, self._command = size, command
        self._logs = (folder / f"{name}-{number}.log" for number in itertools.count(1))
        patient = {"broker_connection_retry_on_startup": True}
        self._env = environment(**settings | patient) | {"CHAOS_JOURNAL": str(self.journal)}
        self._doomed = set()
        self.casualties = []
        """Workers that ended without having been told to."""

    async def __aenter__(self):
        self._supervisor = asyncio.create_task(self._supervise())
        try:
            await until(
                lambda: self.workers and all("\nready\n" in w.log for w in self.workers), 60
            )
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info):
        self._supervisor.cancel()
        await asyncio.wait([self._supervisor])
        for worker in self.workers:
            worker.kill()

    def doom(self, pid):
        self._doomed.add(pid)

    def kill(self):
        for worker in self.workers:
            if worker.alive:
                self.doom(worker.pid)
                worker.kill()

    async def _supervise(self):
        while True:
            for worker in [each for each in self.workers if not each.alive]:
                self.workers.remove(worker)
                if worker.pid not in self._doomed or worker.process.returncode > 0:
                    self.casualties.append(worker)
            while len(self.workers) < self._size:
                program, *arguments = self._command
                self.workers.append(WorkerProcess(arguments, next(self._logs), self._env, program))
            await asyncio.sleep(0.05)
