"""Applying revocations to the runs that a worker holds."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from signal import Signals
from typing import NoReturn

from aqworker.client.journal_endings import keep_work_revoked
from aqworker.drivers.backend import Backend
from aqworker.formats import revocations
from aqworker.runtime.timing import together
from aqworker.worker.run.held_runs import HeldRuns
from aqworker.worker.run.outcomes import Revoked
from aqworker.worker.run.progress_writer import ProgressWriter
from aqworker.worker.run.revocation_cache import FRESH, RevocationCache
from aqworker.worker.run.runs import Run
from aqworker.worker.waker import Waker


@dataclass(frozen=True, slots=True)
class Revoker:
    backend: Backend
    cache: RevocationCache
    held_runs: HeldRuns
    progress_writer: ProgressWriter
    waker: Waker
    until_verdicts_stored: Callable[[], Awaitable[None]]

    def lifetimes(self) -> dict[str, float]:
        now = time.time()
        return {key: end - now for key, end in self.cache.expiries.items() if end > now}

    async def revoke(self, lifetimes: Mapping[str, float], signal: Signals | None) -> list[Run]:
        """Return the revoked runs that had begun. With a signal, those are stopped too."""
        self._add(lifetimes)
        self.waker.look_within(0)  # the caller has made the suspended ones due
        hit = [
            run
            for run in self.held_runs.active()
            if not lifetimes.keys().isdisjoint(revocations.covering(run.message))
        ]
        if signal is not None:
            doomed = {run for run in hit if run.task.stoppable and run.stop is None}
            for run in doomed:
                run.stop_signal = signal
            self.held_runs.cancel(doomed.__contains__, Revoked())
        await self.cache.save()
        # The caller ends the jobs that still read as waiting, so these must read as STARTED.
        await self.progress_writer.write_now(hit)
        if hit:
            await self.cache.let_lapse([run.message for run in hit])
            journals = {run.message.journal for run in hit if run.message.journal}
            await together([keep_work_revoked(self.backend, each) for each in journals])
        await self.until_verdicts_stored()
        return hit

    async def load(self) -> None:
        self._add(await self.cache.load())
        await self.cache.save()

    async def run(self) -> NoReturn:
        while True:
            self._add(await self.cache.next_sync())

    async def keep_fresh(self) -> NoReturn:
        """Catch up on broadcasts while runs wait, so that they start without a round trip."""
        while True:
            await asyncio.sleep(FRESH / 2)
            if self.held_runs.may_start_within(FRESH):
                await self.cache.catch_up()

    def _add(self, lifetimes: Mapping[str, float]) -> None:
        cache = self.cache
        cache.add(lifetimes)
        self.held_runs.end_unbegun(lambda run: cache.covers(run.message), Revoked())
        self.held_runs.cancel(
            lambda run: run.task.stoppable and cache.was_given_up(run.message), Revoked()
        )
        cache.forget_excess()  # only now, when the runs have been checked against all of them
