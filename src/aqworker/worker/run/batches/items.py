"""The start checks, the beginning and the end of each item in a batch."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from aqworker.batches import CurrentBatch
from aqworker.context import running_job
from aqworker.worker.run import outcomes
from aqworker.worker.run.batches.batch_run import BatchRun
from aqworker.worker.run.outcomes import Outcome
from aqworker.worker.run.revocation_cache import RevocationCache
from aqworker.worker.run.runner import Runner
from aqworker.worker.run.runs import Run

logger = logging.getLogger("aqworker")


@dataclass
class ItemRunner:
    """Does for each item what `Runner` does for a run of its own, apart from executing it."""

    runner: Runner
    on_start: Callable[[BatchRun], None]

    @property
    def revocations(self) -> RevocationCache:
        return self.runner.checks.revocations

    def are_needed(self, run: Run) -> bool:
        return True

    async def obstacle(self, run: Run) -> Outcome | None:
        """End the items that must not begin. The batch goes on if any are left."""
        assert isinstance(run, BatchRun)
        self.on_start(run)
        async with asyncio.TaskGroup() as group:
            for item in run.items:
                item.stop = item.stop or self._obstacle_at_hand(item)
                if item.stop is None and self.runner.checks.are_needed(item):
                    group.create_task(self._check(item))
        self.end_stopped(run)
        return None if run.items else outcomes.Interrupted()

    def on_received(self, run: Run) -> None:
        """Observers hear of the items, and never of their batch."""

    def on_begin(self, run: Run) -> None:
        """An item begins once, however many batches it takes to find out whether it is bad."""
        assert isinstance(run, BatchRun)
        messages = [item.message for item in run.items]
        terms = run.message, run.queue, run.set_progress, run.task.declared, run
        running_job.set(CurrentBatch(*terms, messages))
        run.task.started += sum(item.began is None for item in run.items) - 1
        for item in run.items:
            item.pid, item.spec = run.pid, run.spec
            if item.began is None:
                item.began = run.began
                self.runner.progress_writer.on_begin(item)
                for observer in self.runner.observers:
                    observer.on_begin(item)

    def end(self, item: Run, outcome: Outcome) -> None:
        if type(outcome) is outcomes.Returned and logger.isEnabledFor(logging.INFO):
            logger.info("%s succeeded in %.3f s", item, item.elapsed())
        self.runner.progress_writer.on_end(item)
        self.runner.on_end(item, outcome)

    def end_stopped(self, batch: BatchRun) -> bool:
        """End the items that have a reason to stop, and say whether there were any."""
        reasons = {item: item.stop for item in batch.items if item.stop is not None}
        for item in batch.remove(list(reasons)):
            self.end(item, reasons[item])
        return bool(reasons)

    def _obstacle_at_hand(self, item: Run) -> Outcome | None:
        if item.began is not None:  # it may have been revoked while an earlier batch ran
            return outcomes.Revoked() if self.revocations.covers(item.message) else None
        expires = item.message.expires
        return outcomes.Expired() if expires is not None and expires < time.time() else None

    async def _check(self, item: Run) -> None:
        outcome = await self.runner.checks.obstacle(item)
        item.stop = item.stop or outcome
