"""Gathering items into batches, and saying when each batch is due."""

import asyncio
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from aqworker.worker.reservations import PrefetchWindow
from aqworker.worker.run.batches.batch_run import BatchRun
from aqworker.worker.run.runs import Run


@dataclass
class Gathering:
    """A batch that is not yet due takes no place in the prefetch window, so it starves nothing.

    One that is due goes on taking items until it is full or has a slot. So the busier the worker,
    the fuller its batches.
    """

    new_batch: Callable[[list[Run]], BatchRun]
    on_due: Callable[[BatchRun], None]

    def __post_init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._open: dict[Hashable, BatchRun] = {}
        self._keys: dict[BatchRun, Hashable] = {}
        self._timers: dict[BatchRun, asyncio.TimerHandle] = {}  # of those that are not yet due

    def add(self, item: Run) -> None:
        terms, message, window = item.spec.batch, item.message, item.reservation.window
        assert terms is not None
        # Retries keep to themselves, so that an item which is known to be bad fails no new batch.
        key = item.spec.name, item.reservation.delivery.lane, message.attempt > 1, message.cell
        if batch := self._open.get(key):
            batch.add(item)
        else:
            self._open[key] = batch = self.new_batch([item])
            self._keys[batch] = key
            self._arm(batch, terms.wait)
        if message.expires is not None and batch in self._timers:
            # A job must not expire only because it has waited for company.
            self._arm(batch, (message.expires - time.time()) / 2)
        window.look_further(item.reservation)
        if len(batch.items) >= terms.size:
            self._finish(batch)
        elif window.bytes_left < window.consumer.budget.size / 2:
            self._relieve(window)

    def flush(self) -> None:
        """Make every batch due now."""
        for batch in list(self._timers):
            self._make_due(batch)

    def close(self, batch: BatchRun) -> None:
        """Give a batch no more items, and no longer wait for its time."""
        if batch in self._keys:
            del self._open[self._keys.pop(batch)]
        if timer := self._timers.pop(batch, None):
            timer.cancel()

    def _arm(self, batch: BatchRun, delay: float) -> None:
        """Make a batch due after a delay, unless it will be sooner."""
        if (due := self._loop.time() + delay) < batch.due:
            if timer := self._timers.get(batch):
                timer.cancel()
            batch.due, self._timers[batch] = due, self._loop.call_at(due, self._make_due, batch)

    def _make_due(self, batch: BatchRun) -> None:
        if timer := self._timers.pop(batch, None):
            timer.cancel()
            self.on_due(batch)

    def _finish(self, batch: BatchRun) -> None:
        self._make_due(batch)
        self.close(batch)

    def _relieve(self, window: PrefetchWindow) -> None:
        """Open batches may have half of the byte budget. Beyond that, the largest runs early."""
        sizes = {b: b.reservation.size for b in self._keys if b.reservation.window is window}
        if sum(sizes.values()) > window.consumer.budget.size / 2:
            self._finish(max(sizes, key=sizes.__getitem__))
