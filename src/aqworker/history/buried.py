"""Failed jobs as their dead letters show them, for when no store lists them."""

import heapq
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from aqworker.drivers.broker import Broker
from aqworker.drivers.history import position_of
from aqworker.formats import records
from aqworker.formats.letters import record_of_letter
from aqworker.formats.records import Record
from aqworker.history.criteria import Criteria
from aqworker.history.cursors import Bookmark
from aqworker.history.paging import Row, Snapshot

_LEAST_PATIENCE = 5.0
"""Letters are read oldest first, and a later page cannot go on where the time ran out."""


class Buried(Snapshot):
    name = "b"

    def __init__(
        self,
        mark: Bookmark,
        broker: Broker,
        queues: Sequence[str],
        criteria: Criteria,
        limit: int,
        seconds: float,
    ) -> None:
        super().__init__(mark)
        self._broker = broker
        self._queues = queues
        self._criteria = criteria
        self._most = limit + 1
        self._seconds = max(seconds, _LEAST_PATIENCE)

    async def _find(self) -> list[Row]:
        rows: list[Row] = []
        deadline, wanted = time.monotonic() + self._seconds, self._criteria
        try:
            async with aclosing(_pages(self._broker, self._queues, deadline)) as pages:
                async for page in pages:
                    rows += (
                        Row(position, records.abridged(record))
                        for record in page
                        if (position := position_of(record)) < self.below
                        and wanted.admits(record)
                        and wanted.finds(record)
                    )
                    rows = heapq.nlargest(self._most, rows, key=lambda row: row.position)
        except TimeoutError:
            self.notes.append(
                f"The dead letters could not all be read in {self._seconds:g} s, so the latest "
                "failures are missing. The list of dead letters has them."
            )
        return rows


async def find(broker: Broker, queues: Sequence[str], id: str, deadline: float) -> Record | None:
    """Return the last failure of a job with this id. Raises TimeoutError after the deadline."""
    found = None
    async with aclosing(_pages(broker, queues, deadline)) as pages:
        async for page in pages:
            for record in (each for each in page if each.id == id):
                if not record.token:  # only a chosen id is used again
                    return record
                found = record if found is None or record.at > found.at else found
    return found


async def _pages(
    broker: Broker, queues: Sequence[str], deadline: float
) -> AsyncGenerator[list[Record]]:
    for queue in queues:
        async with aclosing(broker.dead(queue)) as pages:
            async for page in pages:
                if time.monotonic() > deadline:
                    raise TimeoutError
                found = (record_of_letter(each.letter, queue) for each in page.letters)
                yield list(filter(None, found))
