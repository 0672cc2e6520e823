"""One call of a batch task's function, from its first item to its outcome."""

import math
from collections.abc import Sequence

from msgspec import Raw
from msgspec.structs import replace

from aqworker.batches import batch_message
from aqworker.formats.message import encode
from aqworker.worker.reservations import Reservation
from aqworker.worker.run.runs import Run, RunKeeper

_ITEM_OVERHEAD = 1024
"""About what the worker keeps beside a message. Only bytes bound the number of items it holds."""


class _BatchReservation(Reservation):
    """A batch's one place in the prefetch window. It weighs as much as all of its items."""

    __slots__ = ("weight",)

    def __init__(self, first: Reservation) -> None:
        super().__init__(replace(first.delivery, body=b""), first.window)
        self.counted = False
        self.weight = 0

    @property
    def full_size(self) -> int:
        return self.weight


class BatchRun(Run):
    reservation: _BatchReservation
    due = math.inf
    """When it stops waiting for more items, by the loop's clock."""

    def __init__(self, items: Sequence[Run], runner: RunKeeper) -> None:
        first = items[0]
        message = replace(
            batch_message(first.message.task),
            priority=first.message.priority,
            deaths=first.message.deaths,
            cell=first.message.cell,
        )
        reservation = _BatchReservation(first.reservation)
        super().__init__(reservation, message, first.task, _share_progress, first.waits, runner)
        self.isolated = first.isolated
        self.items: dict[Run, None] = {}
        for item in items:
            self.add(item)

    @property
    def jobs(self) -> Sequence[Run]:
        return tuple(self.items)

    @property
    def body(self) -> bytes:
        return encode(self.message)

    @property
    def item_bodies(self) -> Sequence[Raw]:
        return [Raw(item.body) for item in self.items]

    def add(self, item: Run) -> None:
        self.items[item] = None
        message = self.message
        message.hidden |= item.message.hidden
        message.attempt = max(message.attempt, item.message.attempt)
        message.depth = max(message.depth, item.message.depth)
        self.reservation.window.set_aside(item.reservation)
        self._weigh(item.reservation.full_size + _ITEM_OVERHEAD)

    def remove(self, items: Sequence[Run]) -> list[Run]:
        """Take items out, to be settled or to join another batch."""
        for item in items:
            del self.items[item]
            self.reservation.window.reweigh(item.reservation, item.reservation.full_size)
            self._weigh(-item.reservation.full_size - _ITEM_OVERHEAD)
        return list(items)

    def _weigh(self, change: int) -> None:
        self.reservation.weight += change
        self.reservation.window.reweigh(self.reservation, self.reservation.weight)


def _share_progress(batch: Run) -> None:
    assert batch.progress is not None
    for item in batch.jobs:
        item.set_progress(batch.progress)
