"""In a warm shutdown, requeueing the runs that wait for jobs which no worker will run.

A job that a live worker holds is stranded if it waits for a stranded job. Any other job is stranded
if it needs a queue that is paused, or that no live worker consumes. A suspended job may stay so for
days, so after a moment it counts as stranded too.
"""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NoReturn

from aqworker.client.following import KnownJob, records_of
from aqworker.control.caller import Audience, Caller
from aqworker.drivers.backend import Backend
from aqworker.errors import AqworkerError, BrokerUnavailable
from aqworker.formats.records import JobState
from aqworker.worker.run.held_runs import HeldRuns
from aqworker.worker.run.outcomes import Interrupted
from aqworker.worker.run.runs import Run

logger = logging.getLogger("aqworker")

INTERVAL = 1.0
PATIENCE = 5.0
"""How long a shutdown waits for jobs that are suspended."""


@dataclass
class StrandedRuns:
    held_runs: HeldRuns
    caller: Caller
    backend: Backend

    async def run(self) -> NoReturn:
        """A job must be stranded twice in a row, since it may have been between two workers."""
        while not (waiting := self._waiting()):  # noqa: ASYNC110
            await asyncio.sleep(INTERVAL)
        logger.warning(
            "tasks wait for jobs (%d in all, such as %s), and this worker takes no more. They "
            "finish if another worker runs those jobs. A cold shutdown would requeue them now",
            len(waiting),
            waiting[0],
        )
        before: set[str] = set()
        patient_until = time.monotonic() + PATIENCE
        while True:
            with contextlib.suppress(AqworkerError):
                now = await self._stranded_jobs(time.monotonic() > patient_until)
                self._requeue_waiting_for(before & now)
                before = now
            await asyncio.sleep(INTERVAL)

    def _waiting(self) -> list[Run]:
        return [run for run, each in self.held_runs.waits.room.bookings.items() if each.waits]

    def _requeue_waiting_for(self, stranded: set[str]) -> None:
        """A run that cannot be stopped, or may run only once, is left to the operator."""
        if runs := {
            run
            for run in self._waiting()
            if run.task.stoppable and run.spec.acks_late and run.stop is None
            if not stranded.isdisjoint(self.held_runs.waits.needs(run))
        }:
            text = "the awaited jobs are suspended or paused, or have no worker: requeueing %d"
            logger.warning(text, len(runs))
            self.held_runs.cancel(runs.__contains__, Interrupted())

    async def _stranded_jobs(self, with_suspended: bool) -> set[str]:
        """Follow the waits down from this worker's runs, and then the bad news back up."""
        needs = self.held_runs.waits.needs
        queues = {id: its for run in self._waiting() for id, its in needs(run).items()}
        held: set[str] = set()
        awaited_by: dict[str, list[str]] = defaultdict(list)
        asked: set[str] = set()
        while ids := queues.keys() - asked:
            asked |= ids
            for reply in await self._ask("_needs", ids=list(ids)):
                for holder, awaited in reply:
                    held.add(holder)
                    queues |= awaited
                    for id in awaited:
                        awaited_by[id].append(holder)
        consumed = [queue for reply in await self._ask("active_queues") for queue in reply]
        served = {queue["name"] for queue in consumed if not queue.get("paused")}
        found = [id for id in asked - held if not served.issuperset(queues[id])]
        if with_suspended:
            records = await records_of(self.backend, list(map(KnownJob, asked - held)))
            found += [each.id for each in records if each and each.state is JobState.WAITING]
        for id in found:  # it grows meanwhile
            found += awaited_by.pop(id, ())
        return set(found)

    async def _ask(self, command: str, **arguments: object) -> list[list[Any]]:
        """Return every worker's reply, less any errors. An old release lacks `_needs`."""
        answers = await self.caller.ask(command, arguments, Audience())
        if not answers.from_everyone:
            raise BrokerUnavailable(f"a worker has not answered {command}")
        return [reply for reply in answers.replies.values() if isinstance(reply, list)]
