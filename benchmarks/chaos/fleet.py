"""Worker processes, kept at strength as a supervisor would."""

import asyncio
import itertools

from benchmarks.chaos import tasks
from tests.support.processes import WorkerProcess, environment
from tests.support.waiting import until


class Fleet:
    def __init__(self, size, folder, settings):
        self.workers = []
        self.journal = folder / "journal"
        self._size = size
        self._logs = (folder / f"worker-{number}.log" for number in itertools.count(1))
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

    async def _supervise(self):
        while True:
            for worker in [each for each in self.workers if not each.alive]:
                self.workers.remove(worker)
                if worker.pid not in self._doomed or worker.process.returncode > 0:
                    self.casualties.append(worker)
            while len(self.workers) < self._size:
                command = ["-A", tasks.__name__, "run", "-c", 2, "--coroutines", 100]
                self.workers.append(WorkerProcess(command, next(self._logs), self._env))
            await asyncio.sleep(0.05)
