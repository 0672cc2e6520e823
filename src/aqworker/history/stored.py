"""The jobs that the store lists: all that have a record, and failures that have a dead letter."""

from collections import deque
from collections.abc import Callable

from aqworker.client.history import with_arguments
from aqworker.drivers.history import Position, position_of
from aqworker.drivers.store import Store
from aqworker.formats.records import Record
from aqworker.history.criteria import Criteria
from aqworker.history.cursors import Bookmark
from aqworker.history.paging import Row, Source

_LEAST_SCAN = 20
_MOST_SCAN = 500


class Stored(Source):
    name = "s"

    def __init__(
        self,
        mark: Bookmark,
        store: Store,
        criteria: Criteria,
        limit: int,
        complete: Callable[[Record], Record],
    ) -> None:
        """`complete` adds to a record what only its queued message says."""
        super().__init__(mark)
        self._store = store
        self._criteria = criteria
        self._query = criteria.query()
        self._most = _MOST_SCAN if criteria.search else min(max(limit + 1, _LEAST_SCAN), _MOST_SCAN)
        self._complete = complete
        self._records: deque[Record] = deque()
        self._reached: Position | None = self.below

    async def step(self) -> Row | None:
        row = None
        if self._records:
            record = self._records.popleft()
            self.below = position_of(record)
            if await self._is_found(record):
                row = Row(self.below, record if record.args else self._complete(record))
        else:
            found, self._reached = await self._store.history.scan(
                self._query, self._reached, self._most
            )
            self._records += filter(self._criteria.admits, found)
        if self._records:
            self.bound = position_of(self._records[0])
        else:
            self.bound = self._reached
            self.below = self._reached or self.below
        return row

    async def _is_found(self, record: Record) -> bool:
        """Large arguments are read one job at a time, and only where the rest does not match."""
        if self._criteria.finds(record):
            return True
        if not record.args_size or self._criteria.hides(record):
            return False
        whole = await with_arguments(self._store, record)
        if whole.args_size:
            self.notes[:] = [
                "The large arguments of some jobs are no longer kept, so only their start was "
                "searched."
            ]
        return self._criteria.finds(whole)
