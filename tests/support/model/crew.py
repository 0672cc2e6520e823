"""The workers of a scenario: in this process, or in processes of their own if any is killed."""

import asyncio
import itertools
import os
import signal
from pathlib import Path

from tests.support import processes
from tests.support.model import scripts as s
from tests.support.model import tasks
from tests.support.model.ledger import WORKER, Ledger


class Crew:
    def __init__(self, scenario, folder, conf):
        self._scenario, self._folder, self._conf = scenario, Path(folder), conf
        self._ledger = Ledger(folder)
        self._seats = {}
        self._locks = [asyncio.Lock() for _ in scenario.slots]
        self._names = (f"w{number}" for number in itertools.count())
        has_pool = any(call.in_pool for call in scenario.calls.values())
        self._pool = "processes" if has_pool else "threads"  # which cost nothing to start

    async def start(self):
        await asyncio.gather(*map(self._start, range(len(self._locks))))

    async def stop(self):
        await asyncio.gather(*(self._stop(seat, "warm") for seat in list(self._seats)))

    async def replace(self, seat, how):
        async with self._locks[seat]:
            await self._stop(seat, how)
            await self._start(seat)

    async def abandon(self):
        for worker in self._seats.values():
            await worker.abandon()

    async def _start(self, seat):
        slots, name = self._scenario.slots[seat], next(self._names)
        settings = {"worker_coroutines": slots, "worker_concurrency": min(slots, 2)}
        settings["worker_pool"] = self._pool
        if self._scenario.kills:
            worker = _Process(name, self._folder, self._conf | settings)
        else:
            worker = _Embedded(name, settings)
        self._seats[seat] = worker
        self._ledger.note("started", name, worker.pid)
        await worker.start()

    async def _stop(self, seat, how):
        worker = self._seats[seat]
        self._ledger.note("stopping", worker.name, how)
        await worker.stop(how)
        self._ledger.note("stopped", worker.name)
        del self._seats[seat]


class _Embedded:
    def __init__(self, name, settings):
        self.name, self.pid = name, os.getpid()
        self._worker = tasks.app.worker(queues=s.QUEUES, hostname=f"{name}@model", **settings)

    async def start(self):
        await self._worker.__aenter__()

    async def stop(self, how):
        self._worker.stop(cold=how == "cold")
        await self._worker.wait()

    async def abandon(self):
        await self.stop("cold")


class _Process:
    def __init__(self, name, folder, settings):
        arguments = ["-A", tasks.__name__, "run", "-Q", ",".join(s.QUEUES), "-n", f"{name}@model"]
        environment = processes.environment(**settings) | {WORKER: name}
        self._process = processes.WorkerProcess(arguments, folder / f"{name}.log", environment)
        self.name, self.pid = name, self._process.pid

    async def start(self):
        await self._process.logs("\nready\n")

    async def stop(self, how):
        assert self._process.alive, self._process.log
        if how == "kill":
            self._process.kill_with_descendants()
        else:
            self._process.signal(signal.SIGQUIT if how == "cold" else signal.SIGTERM)
            await self._process.exit_status(timeout=90)

    async def abandon(self):
        self._process.kill()
