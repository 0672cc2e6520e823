"""All the batches that a worker holds, and turning a batch's outcome into those of its items."""

import dataclasses
import logging
import math
import secrets
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from aqworker.worker.run import outcomes
from aqworker.worker.run.batches import blame
from aqworker.worker.run.batches.batch_run import BatchRun
from aqworker.worker.run.batches.blame import BlameSearch, Fault
from aqworker.worker.run.batches.gathering import Gathering
from aqworker.worker.run.batches.items import ItemRunner
from aqworker.worker.run.outcomes import Crashed, Interrupted, Itemized, Outcome
from aqworker.worker.run.runner import Runner
from aqworker.worker.run.runs import Run, Which
from aqworker.worker.run.slots import Slots

logger = logging.getLogger("aqworker")


class _Rest(NamedTuple):
    """The items of a failed batch that wait while one part of it runs."""

    batch: BatchRun
    search: BlameSearch


class HeldBatches:
    def __init__(
        self,
        runner: Runner,
        slots_for: Callable[[Run], Slots],
        is_accepted: Which,
        is_final: blame.IsFinal,
    ) -> None:
        self._slots_for, self._is_accepted, self._is_final = slots_for, is_accepted, is_final
        self._gathering = Gathering(self._new_batch, self._offer)
        self.flush = self._gathering.flush
        self._items = items = ItemRunner(runner, self._gathering.close)
        self._runner = dataclasses.replace(
            runner, checks=items, observers=[items], on_end=self._on_end
        )
        self.aside: dict[BatchRun, None] = {}
        """The batches that have not asked for a slot: those that gather, and those that failed."""
        self.parts: dict[Run, _Rest] = {}
        """Each part of a failed batch that has a slot or waits for one."""

    def add(self, item: Run) -> None:
        """A call with a key comes from a sender that did not know of the batches. The store has
        given it its turn, which a wait for other calls would hold up.
        """
        may_crash = item.message.crashes or item.most_suspects() < math.inf
        if may_crash or item.permit:
            self._offer(self._new_batch([item]))
        else:
            self._gathering.add(item)

    def end_waiting(self, queued: list[Run], which: Which, outcome: Outcome) -> None:
        """End some items of the batches that have no slot. A queued batch may be left empty."""
        for batch in [*self.aside, *(run for run in queued if isinstance(run, BatchRun))]:
            for item in batch.remove([item for item in batch.items if which(item)]):
                self._items.end(item, outcome)
            if not batch.items:
                self._gathering.close(batch)
                self.aside.pop(batch, None)

    def cancel(self, batch: BatchRun, which: Which, reason: Outcome) -> None:
        """Stop some items of a batch that has a slot. Its other items then run again."""
        for item in batch.jobs if which(batch) else filter(which, batch.jobs):
            if item.stop is None:
                item.stop, batch.stop_signal = reason, item.stop_signal
                self._runner.cancel(batch, Interrupted())

    def _new_batch(self, items: list[Run]) -> BatchRun:
        self.aside[batch := BatchRun(items, self._runner)] = None
        return batch

    def _offer(self, batch: BatchRun) -> None:
        del self.aside[batch]
        batch.reservation.window.resume(batch.reservation)
        if not self._is_accepted(batch):
            self._on_end(batch, Interrupted())
        elif batch.permit:
            self._slots_for(batch).offer_first(batch)
        else:
            self._slots_for(batch).offer(batch)

    def _on_end(self, batch: Run, outcome: Outcome) -> None:
        assert isinstance(batch, BatchRun)
        rest = self.parts.pop(batch, None)
        was_cut_short = self._items.end_stopped(batch) or not batch.items
        items = self._dissolve(batch)
        if was_cut_short:
            self._run_again(items, rest)
        elif isinstance(outcome, Itemized):
            self._end_each(items, outcome)
            if rest:
                rest.search.on_passed(rest.batch.items)
        elif isinstance(outcome, Fault):
            rest = self._on_fault(batch, items, outcome, rest)
        else:  # it is to go back to the broker, and so is whatever waited for it
            for item in items + (self._dissolve(rest.batch) if rest else []):
                self._items.end(item, outcome)
        if rest:
            self._go_on(rest)

    def _dissolve(self, batch: BatchRun) -> list[Run]:
        self._gathering.close(batch)
        self.aside.pop(batch, None)
        batch.reservation.window.discount(batch.reservation)
        return batch.remove(batch.jobs)

    def _run_again(self, items: list[Run], rest: _Rest | None) -> None:
        if rest:
            self._put_back(items, rest)
            rest.search.on_cut_short(items)
        elif items:
            self._offer(self._new_batch(items))

    def _put_back(self, items: list[Run], rest: _Rest) -> None:
        self.aside[rest.batch] = None
        for item in items:
            rest.batch.add(item)

    def _end_each(self, items: list[Run], itemized: Itemized) -> None:
        """An error that is in several places may quote any of those items."""
        ends = itemized.outcomes
        counts = Counter(each.failure for each in ends if isinstance(each, outcomes.AnyFailed))
        shared = {each: blame.scrubbed(each, items) for each, count in counts.items() if count > 1}
        for item, end in zip(items, ends, strict=True):
            if isinstance(end, outcomes.AnyFailed) and end.failure in shared:
                end = replace(outcomes.portable(end), failure=shared[end.failure])
            self._items.end(item, end)

    def _on_fault(
        self, batch: BatchRun, items: list[Run], fault: Fault, rest: _Rest | None
    ) -> _Rest | None:
        if len(items) == 1:
            self._items.end(items.pop(), fault)
        else:
            fault = _shareable(fault, items)
        if rest and (blame.is_error(fault) or not items):
            self._put_back(items, rest)
            rest.search.on_failed(items)
            return rest
        if not items:
            return None
        if blame.is_error(fault):
            template = "%s failed with %s. Its %d items run again in smaller batches"
            logger.warning(template, str(batch), str(fault.failure), len(items))
        items += self._dissolve(rest.batch) if rest else []
        waiting = self._new_batch(items)
        if isinstance(fault, Crashed):  # suspects get a process in which no other batch can die
            waiting.message.cell = secrets.token_hex(8)
        return _Rest(waiting, BlameSearch(fault, self._is_final))

    def _go_on(self, rest: _Rest) -> None:
        waiting, search = rest
        for item in waiting.remove(search.sharers(waiting.items)):
            self._items.end(item, search.fault)
        if not waiting.items:
            self._dissolve(waiting)
            return
        part = self._new_batch(waiting.remove(search.next_part(waiting.items)))
        part.message.cell = waiting.message.cell
        self.parts[part] = rest
        self._offer(part)


def _shareable(fault: Fault, items: list[Run]) -> Fault:
    """Return a batch's failure in a form that any number of jobs can take as their own."""
    failure = blame.scrubbed(fault.failure, items)
    if isinstance(fault, Crashed):
        return replace(fault, failure=failure)
    return replace(outcomes.portable(fault), failure=failure)
