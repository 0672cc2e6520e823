"""One consumer's prefetch count: how large it should be, and whether more may wait behind it.

RabbitMQ has no prefetch in bytes. Whenever a consumer is full, which means that it has used up its
count, the sizes of its messages say what the count should be. Only a new consumer can have another
count, which does not cover the old consumer's deliveries. If the window is wider than the worker's
slots, a lane's first message is taken alone, so that large messages do not arrive all at once.

A new consumer is also the way past deliveries that are set aside, which the server still counts.
That is slow, so while a batch is gathered each consumer is wider than the window. Such a consumer
is replaced as soon as it is full.

The server pushes from every priority alike, and refills a consumer only after an ack. So an urgent
lane whose inbox is empty may still have a backlog, if its consumer is full or has just been full.
"""

import time

from aqworker.drivers.broker import MAX_LOOKAHEAD, Budget

MAX_COUNT = 2**16 - 1
REFILL_TIME = 0.1

_SMALL_WINDOW = 8
"""So few messages are no burden at any size."""


class Prefetch:
    def __init__(self, window: int, budget: Budget, count: int | None = None) -> None:
        self._budget = budget.size
        self._adapts = window > _SMALL_WINDOW
        probes = self._adapts and budget.has_slack
        self.count = count or (1 if probes else window)
        self._widest = window - 1 if probes else window
        self._sizes: dict[int, int] = {}  # of the unacked deliveries, by tag
        self._total = 0
        self._aside: set[int] = set()
        self._refilled_by = 0.0
        self._lookahead = 0
        """How many further deliveries to take while a batch is gathered."""

    @property
    def is_full(self) -> bool:
        return len(self._sizes) >= self.count

    @property
    def is_too_narrow(self) -> bool:
        """Lanes of large messages share the budget, so widen them only if the worker is idle."""
        return self.is_full and (bool(self._aside) or self.fitting_count() > self.count)

    @property
    def may_have_backlog(self) -> bool:
        return self.is_full or time.monotonic() < self._refilled_by

    def fitting_count(self) -> int:
        return min(self._widest, self._count_by_size()) if self._adapts else self._widest

    def widened(self, count: int) -> int:
        """Return the next consumer's count, given the one that fits."""
        return max(count, min(count + self._lookahead, self._count_by_size(), MAX_COUNT))

    def look_further(self) -> None:
        self._lookahead = min(self._lookahead + 1, MAX_LOOKAHEAD)

    def expect_refill(self) -> None:
        self._refilled_by = time.monotonic() + REFILL_TIME

    def on_delivery(self, tag: int, size: int) -> bool:
        """Return True if the consumer is now full, and its count is far from fitting."""
        self._sizes[tag] = size
        self._total += size
        if len(self._sizes) < self.count:
            return False
        fitting = self.fitting_count()
        return self.count < fitting == self._widest or self.count > min(2 * fitting, self._widest)

    def set_aside(self, tag: int) -> None:
        if tag in self._sizes:
            self._aside.add(tag)

    def on_acks(self, tags: list[int]) -> None:
        if self.is_full:
            self.expect_refill()
        self._total -= sum(map(self._sizes.pop, self._sizes.keys() & tags))
        if self._aside:
            self._aside.difference_update(tags)

    def _count_by_size(self) -> int:
        return self._budget * len(self._sizes) // max(1, self._total) + 1
