"""What a fault acts on, and how it goes on record."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field
from random import Random

from benchmarks.chaos import tasks
from benchmarks.chaos.fleet import Fleet
from benchmarks.chaos.ledger import Ledger
from benchmarks.chaos.servers import Site
from benchmarks.chaos.strikes import Harm, Strike
from benchmarks.chaos.tripwire import Tripwire
from tests.support.waiting import until

PATIENCE = 120
"""If a fault has to wait longer than this for anything, the product is stuck and the run fails."""


@dataclass
class Stage:
    site: Site
    fleet: Fleet
    ledger: Ledger
    rng: Random
    lease: float
    own_proxies: dict
    """Those of the process that enqueues, signals and reads."""
    senders: Tripwire
    relays: Tripwire
    servers_turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    _victims_turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    def a_while(self):
        """Sometimes shorter than a lease, and sometimes longer."""
        return asyncio.sleep(self.lease * self.rng.uniform(0.3, 1.7))

    @contextlib.asynccontextmanager
    async def strike(self, fault, harm, **details):
        """Record that a fault lasts as long as the block, and then wait for a new task to start."""
        strike = Strike(fault, harm, time.time(), **details)
        self.ledger.evidence.strikes.append(strike)
        yield strike
        strike.ended = time.time()
        beacon = await self.ledger.until_started(tasks.beacon.call(), PATIENCE)
        strike.recovery = beacon.began - strike.ended

    @contextlib.asynccontextmanager
    async def victim(self, prefer=lambda worker: True):
        """Choose a worker that is at work and has no other fault. One such is always spared."""
        async with self._victims_turn:
            worker = await until(lambda: self._choose(prefer), PATIENCE)
            worker.is_targeted = True
        try:
            yield worker
            over = time.time()
            await until(lambda: not worker.is_serving or self._has_worked(worker, over), PATIENCE)
        finally:
            worker.is_targeted = False

    def _choose(self, prefer):
        free = [each for each in self.fleet.members if each.is_serving and not each.is_targeted]
        working = [each for each in free if self._has_worked(each, time.time() - 1)]
        if working and len(free) > 1:
            return self.rng.choice([*filter(prefer, working)] or working)
        return None

    def is_excused(self, worker):
        """Return whether a recent fault could still explain a second run of this worker's tasks."""
        now = time.time()
        return any(
            (
                each.harm is Harm.EVERYTHING
                or (each.harm, each.worker) == (Harm.ONE_WORKER, worker.name)
            )
            and each.overlaps(now, now)
            for each in self.ledger.evidence.strikes
        )

    def keeps_vigil(self, worker):
        running = self.ledger.trace.running()
        return any(run.task == "vigil" and run.worker == worker.name for run in running)

    def _has_worked(self, worker, since):
        run = self.ledger.trace.latest_of_worker(worker.name)
        return run is not None and run.began > since
