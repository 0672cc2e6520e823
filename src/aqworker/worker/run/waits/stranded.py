"""In a warm shutdown, requeueing the runs that wait for jobs which no worker will take."""

import asyncio
import contextlib
import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import NoReturn

from aqworker.control.caller import Audience, Caller
from aqworker.errors import AqworkerError
from aqworker.worker.run.held_runs import HeldRuns
from aqworker.worker.run.outcomes import Interrupted
from aqworker.worker.run.runs import Run

logger = logging.getLogger("aqworker")

INTERVAL = 0.5


@dataclass
class StrandedRuns:
    held_runs: HeldRuns
    caller: Caller

    async def run(self) -> NoReturn:
        """A run must be stranded twice in a row, since its job's end may be on its way to it."""
        while not (waiting := self._waiting()):  # noqa: ASYNC110
            await asyncio.sleep(INTERVAL)
        logger.warning(
            "%d tasks, such as %s, wait for jobs, and this worker takes no more. They finish if "
            "another worker runs those jobs. A cold shutdown would requeue them now",
            *(len(waiting), waiting[0]),
        )
        before: set[Run] = set()
        while True:
            served = await self._served_queues()
            now = set() if served is None else self._stranded(served)
            if doomed := before & now:
                text = "no worker is left to run the jobs that %d tasks wait for, so those requeue"
                logger.warning(text, len(doomed))
                self.held_runs.cancel(doomed.__contains__, Interrupted())
            before = now - doomed
            await asyncio.sleep(INTERVAL)

    def _waiting(self) -> list[Run]:
        return [run for run, each in self.held_runs.waits.room.waiters.items() if each.waits]

    def _stranded(self, served: Collection[str]) -> set[Run]:
        """A run that cannot be stopped, or may run only once, is left to the operator."""
        return {
            run
            for run, waiter in self.held_runs.waits.room.waiters.items()
            if run.task.stoppable and run.spec.acks_late and run.stop is None
            for wait in waiter.waits.values()
            if not wait.started and (wait.queue not in served if wait.queue else not served)
        }

    async def _served_queues(self) -> set[str] | None:
        """Return None unless every worker has answered."""
        with contextlib.suppress(AqworkerError):
            answers = await self.caller.ask("active_queues", {}, Audience())
            replies = answers.replies.values()
            if answers.from_everyone and all(isinstance(each, list) for each in replies):
                return {queue["name"] for queues in replies for queue in queues}
        return None
