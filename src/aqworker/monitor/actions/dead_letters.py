"""Replaying and discarding dead letters."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from aqworker.dead_letters.bulk import Outcome, Refusal
from aqworker.monitor.monitor import Monitor

_MAX_REFUSALS = 20


async def replay(monitor: Monitor, id: str, queue: str) -> str:
    jobs = await monitor.app.dead_letters.replay(id, queue=queue)
    await monitor.refresh()
    return f"Replayed as {', '.join(job.id for job in jobs)}"


async def discard(monitor: Monitor, id: str, queue: str) -> str:
    await monitor.app.dead_letters.discard(id, queue=queue)
    await monitor.refresh()
    return f"Discarded {id}"


class BulkAction:
    """Counts what a replay or a discard of many letters has done so far, and can stop it."""

    def __init__(self, outcomes: AsyncGenerator[Outcome]) -> None:
        self._outcomes = outcomes
        self._is_stopped = False
        self.done = 0
        self.refused = 0
        self.refusals: list[Refusal] = []
        """The first of the letters that have stayed."""

    async def run(self) -> None:
        async with aclosing(self._outcomes):
            async for outcome in self._outcomes:
                self.done += outcome.removed
                self.refused += len(outcome.refusals)
                self.refusals += outcome.refusals[: _MAX_REFUSALS - len(self.refusals)]
                if self._is_stopped:
                    break

    def stop(self) -> None:
        """End after this batch. To cancel it could leave letters whose jobs have been sent."""
        self._is_stopped = True
