"""Keeping the answers that an integration is slow to take from holding up other jobs."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator

from aqworker.worker.reservations import Reservation

logger = logging.getLogger("aqworker")

AFTER = 0.25
MAX_COUNT = 1000


class OverdueAnswers:
    """All queues share a prefetch window, so a delivery whose answer takes long leaves that.

    Once too many have, their own queues are closed until all of them have been answered.
    """

    def __init__(self) -> None:
        self.on_closed_queues: Callable[[frozenset[str]], None] = lambda queues: None
        self._sizes: dict[Reservation, int] = {}
        self._bytes = 0
        self._closed: frozenset[str] = frozenset()
        self._loop = asyncio.get_running_loop()

    @contextlib.contextmanager
    def watching(self, reservation: Reservation) -> Iterator[None]:
        is_outage = len(self._sizes) >= reservation.window.size
        timer = self._loop.call_later(0 if is_outage else AFTER, self._add, reservation)
        try:
            yield
        finally:
            timer.cancel()
            if reservation in self._sizes:
                self._remove(reservation)

    def _add(self, reservation: Reservation) -> None:
        window, queue = reservation.window, reservation.delivery.lane.queue
        self._sizes[reservation] = reservation.size
        self._bytes += reservation.size
        window.set_verdict_aside(reservation)
        is_full = len(self._sizes) >= MAX_COUNT or self._bytes >= window.consumer.budget.size
        if is_full and queue not in self._closed:
            logger.warning("no task of %r will start until those that ended are answered", queue)
            self._close(self._closed | {queue})

    def _remove(self, reservation: Reservation) -> None:
        self._bytes -= self._sizes.pop(reservation)
        reservation.window.resume_verdict()
        if self._closed and not self._sizes:
            self._close(frozenset())

    def _close(self, queues: frozenset[str]) -> None:
        self._closed = queues
        self.on_closed_queues(queues)
