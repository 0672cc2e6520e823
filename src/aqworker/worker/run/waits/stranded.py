"""In a warm shutdown, requeueing the runs that wait for jobs which no worker will run.

A job that a live worker holds is stranded if it waits for a stranded job. Any other job is stranded
if it needs a queue that no live worker consumes.
"""

import asyncio
import contextlib
import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NoReturn

from aqworker.control.caller import Audience, Caller
from aqworker.errors import AqworkerError, BrokerUnavailable
from aqworker.worker.run.held_runs import HeldRuns
from aqworker.worker.run.outcomes import Interrupted
from aqworker.worker.run.runs import Run

logger = logging.getLogger("aqworker")

INTERVAL = 1.0


@dataclass
class StrandedRuns:
    held_runs: HeldRuns
    caller: Caller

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
        while True:
            with contextlib.suppress(AqworkerError):
                now = await self._stranded_jobs()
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
            text = "no worker is left to run the jobs that tasks wait for: requeueing %d"
            logger.warning(text, len(runs))
            self.held_runs.cancel(runs.__contains__, Interrupted())

    async def _stranded_jobs(self) -> set[str]:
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
        served = {queue["name"] for reply in await self._ask("active_queues") for queue in reply}
        found = [id for id in asked - held if not served.issuperset(queues[id])]
        for id in found:  # it grows meanwhile
            found += awaited_by.pop(id, ())
        return set(found)

    async def _ask(self, command: str, **arguments: object) -> list[list[Any]]:
        """Return every worker's reply, less any errors. An old release lacks `_needs`."""
        answers = await self.caller.ask(command, arguments, Audience())
        if not answers.from_everyone:
            raise BrokerUnavailable(f"a worker has not answered {command}")
        return [reply for reply in answers.replies.values() if isinstance(reply, list)]
