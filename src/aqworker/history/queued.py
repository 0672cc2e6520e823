"""The jobs that only their messages tell of, because they have no record or one with no arguments.

A broker gives messages in the order in which they are due, and not that of their enqueue. So a scan
is cut into windows, and each window is sorted. The order is exact while one window holds all the
messages. Beyond that, each job is still listed once.
"""

import bisect
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import NamedTuple

from msgspec.structs import replace

from aqworker.client import scans
from aqworker.client.status_writer import read_record
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Lane
from aqworker.drivers.history import Position, microseconds
from aqworker.drivers.scans import Listed, MessageState, Scan
from aqworker.drivers.scans import ScanPosition as ScanPosition
from aqworker.formats import records, revocations
from aqworker.formats.message import Message
from aqworker.formats.records import Failure, JobState, Record, queued_state, record_of
from aqworker.history.criteria import Criteria
from aqworker.history.cursors import Bookmark
from aqworker.history.paging import LAST, Row, Source
from aqworker.runtime.timing import together

WINDOW = 5000
_WINDOW_BYTES = 16 * 2**20
_CHECKED_TOGETHER = 100
_SKEW = 0.25
"""How far a sender's clock may be ahead of the broker's, with no effect on the order."""
_LISTED_LAST = (
    "So many tasks are delayed that, of those with no record, the last to be due come at the end "
    "of the list."
)


class Queued(NamedTuple):
    message: Message
    listed: Listed

    def record(self) -> Record:
        message = self.message
        queue = message.bound_for[0] if message.bound_for else self.listed.queue
        failure = None
        if message.attempt > 1 and message.earlier:
            failure = Failure(message.earlier[-1].type, message.earlier[-1].message)
        record = record_of(message, queued_state(message), failure=failure, queue=queue)
        if self.listed.standing is MessageState.DELAYED:
            record.due = self.listed.position.time
        return record

    def completing(self, stored: Record) -> Record:
        """Return the job's record, with all that it lacks taken from the message."""
        changing = ("state", "step", "at", "attempt", "progress", "failure", "waiting_for")
        record = replace(self.record(), **{name: getattr(stored, name) for name in changing})
        record.safe_failure, _ = records.safe_errors(self.message, stored.failure)
        record.worker, record.started = stored.worker, stored.started
        return record


class Inspector(NamedTuple):
    """Finds out where the jobs of queued messages stand."""

    backend: Backend
    held_by_workers: Callable[[list[str]], Awaitable[dict[str, Record]]]

    async def stored(self, jobs: Sequence[Queued]) -> list[Record | None]:
        return await together([read_record(self.backend.store, job.message) for job in jobs])

    async def unrecorded(self, jobs: Sequence[Queued]) -> list[Record]:
        """Return records for jobs that have none."""
        if not jobs:
            return []
        keys = [revocations.covering(job.message) for job in jobs]
        revoked = await self.backend.store.revoked_among([key for each in keys for key in each])
        held = [job.message.id for job in jobs if job.listed.standing is MessageState.HELD]
        running = await self.held_by_workers(held) if held else {}
        found = []
        for job, covering in zip(jobs, keys, strict=True):
            record = job.record()
            if (run := running.get(record.id)) and run.state is JobState.STARTED:
                record = job.completing(run)
            elif not revoked.isdisjoint(covering):
                record.state = JobState.REVOKED
                record.failure = record.safe_failure = records.REVOKED
            found.append(record)
        return found


class Windows(Source):
    """What the scans of due and of delayed messages share."""

    def __init__(
        self,
        mark: Bookmark,
        ceiling: Position,
        inspector: Inspector,
        lanes: Sequence[Lane],
        criteria: Criteria,
        store_lists: bool,
    ) -> None:
        super().__init__(mark)
        self._ceiling = ceiling
        self._inspector = inspector
        self._lanes = lanes
        self._criteria = criteria
        self._store_lists = store_lists
        self._start = ScanPosition.parse(mark.start) if mark.start else None
        self._end = ScanPosition.parse(mark.end) if mark.end else None
        self._window = mark.window
        self._scan: Scan | None = None
        self._unread: list[Listed] = []
        self._begin_window()
        self._update_bound()

    def complete(self, stored: Record) -> Record:
        job = self._by_id.get((stored.id, stored.token))
        return job.completing(stored) if job else stored

    def mark(self) -> Bookmark:
        start, end = (each and str(each) for each in (self._start, self._end))
        return Bookmark(self.below, start, end, self._window)

    async def close(self) -> None:
        if self._scan is not None:
            await self._scan.aclose()

    async def step(self) -> Row | None:
        row = None
        if self._waiting and self._waiting[-1][0] >= self._unseen():
            row = await self._pop()
        elif not self._is_whole:
            await self._read_on()
        else:
            self._start, self._end, self.below = self._end, None, self._ceiling
            self._window += 1
            self._begin_window()
        self._update_bound()
        return row

    @abstractmethod
    def _open(self, start: ScanPosition | None) -> Scan: ...

    @abstractmethod
    def _is_past(self, position: ScanPosition, end: ScanPosition) -> bool: ...

    @abstractmethod
    def _position(self, job: Queued) -> Position: ...

    def _unseen(self) -> Position:
        """No job that is yet to be read into this window is above this."""
        return LAST if self._is_whole else self.below

    def _begin_window(self) -> None:
        self._waiting: list[tuple[Position, Queued]] = []
        """The window's jobs that may be wanted, and have not been returned. The next is last."""
        self._by_id: dict[tuple[str, str], Queued] = {}
        self._checked: dict[Position, Record | None] = {}
        self._count = self._size = 0
        self._read_to: ScanPosition | None = None
        self._is_whole = self._is_last = False

    def _update_bound(self) -> None:
        if self._waiting:
            self.bound = max(self._waiting[-1][0], self._unseen())
        elif not self._is_whole:
            self.bound = self._unseen()
        else:
            self.bound = None if self._is_last else self._beyond()

    @abstractmethod
    def _beyond(self) -> Position:
        """Return the bound of the windows after this one."""

    async def _read_on(self) -> None:
        self._scan = self._scan or self._open(self._start)
        page = self._unread or await anext(self._scan, [])
        self._unread = []
        if not page:
            self._is_whole = self._is_last = True
        for at, listed in enumerate(page):
            if self._end and self._is_past(listed.position, self._end):
                self._is_whole, self._unread = True, page[at:]
                return
            self._take(listed)

    def _take(self, listed: Listed) -> None:
        self._read_to = listed.position
        self._count += 1
        self._size += len(listed.body)
        if self._end is None and (self._count >= WINDOW or self._size >= _WINDOW_BYTES):
            self._end = listed.position
        if not ((message := scans.message_of(listed)) and self._criteria.may_want(message)):
            return
        self._by_id[message.id, message.token] = job = Queued(message, listed)
        if (position := self._position(job)) < self.below and self._may_have_state(job):
            bisect.insort(self._waiting, (position, job), key=lambda each: each[0])

    def _may_have_state(self, job: Queued) -> bool:
        standing, wants = job.listed.standing, self._criteria.wants
        return (
            wants(queued_state(job.message), JobState.REVOKED)
            or (standing is MessageState.HELD and wants(JobState.STARTED))
            or (standing is MessageState.DELAYED and self._criteria.delayed)
        )

    async def _pop(self) -> Row | None:
        if self._waiting[-1][0] not in self._checked:
            positions, jobs = zip(*self._waiting[-_CHECKED_TOGETHER:], strict=True)
            self._checked = dict(zip(positions, await self._check(jobs), strict=True))
        self.below, _ = self._waiting.pop()
        record = self._checked[self.below]
        return Row(self.below, record) if record and self._criteria.admits(record) else None

    async def _check(self, jobs: Sequence[Queued]) -> list[Record | None]:
        """Return each job's record, or None if the store's own listing finds the job."""
        stored = await self._inspector.stored(jobs)
        pairs = list(zip(jobs, stored, strict=True))
        made = iter(await self._inspector.unrecorded([job for job, own in pairs if own is None]))
        return [
            next(made) if own is None else None if self._is_listed(own) else job.completing(own)
            for job, own in pairs
        ]

    def _is_listed(self, stored: Record) -> bool:
        if not self._store_lists or stored.args:
            return self._store_lists
        is_indexed = stored.sent is not None or stored.state.final  # unlike the first release's
        return is_indexed and self._criteria.admits(stored) and self._criteria.finds(stored)


class Due(Windows):
    """Ready and held messages. None became due before its enqueue, so a page reads only a few."""

    name = "r"

    def _open(self, start: ScanPosition | None) -> Scan:
        return scans.due_tasks(self._inspector.backend, self._lanes, start)

    def _is_past(self, position: ScanPosition, end: ScanPosition) -> bool:
        return position < end

    def _position(self, job: Queued) -> Position:
        due = job.listed.position.time
        return Position(microseconds(min(job.message.sent or due, due + _SKEW)), job.message.id)

    def _unseen(self) -> Position:
        return LAST if self._is_whole else min(self.below, self._beyond())

    def _beyond(self) -> Position:
        if (reached := self._read_to or self._start) is None:
            return self._ceiling
        return min(self._ceiling, Position(microseconds(reached.time + _SKEW) + 1, ""))

    def _take(self, listed: Listed) -> None:
        if self._start is None:  # or later messages would move the first window
            self._start = ScanPosition(listed.position.time + 0.001)
        super()._take(listed)

    async def _read_on(self) -> None:
        await super()._read_on()
        if self._beyond().at < microseconds(self._criteria.since or 0) and not self._unread:
            self._is_whole = self._is_last = True


class Delayed(Windows):
    """Any delayed message may be the newest, so each page reads the whole first window."""

    name = "d"

    def _open(self, start: ScanPosition | None) -> Scan:
        return scans.delayed_tasks(self._inspector.backend, self._lanes, start)

    def _is_past(self, position: ScanPosition, end: ScanPosition) -> bool:
        return position > end

    def _position(self, job: Queued) -> Position:
        return Position(microseconds(job.message.sent or 0) or 1, job.message.id)

    def _beyond(self) -> Position:
        return LAST

    def _update_bound(self) -> None:
        super()._update_bound()
        if self._window and self.bound:
            self.bound = LAST
        has_more_windows = self._window or (self._is_whole and not self._is_last)
        self.notes[:] = [_LISTED_LAST] if has_more_windows and self.bound else []


async def find(backend: Backend, lanes: Sequence[Lane], id: str, deadline: float) -> Queued | None:
    """Return a job's message, wherever it waits. Raises TimeoutError after the deadline."""
    for open_scan in scans.delayed_tasks, scans.due_tasks:  # the order in which messages move
        async with aclosing(open_scan(backend, lanes)) as pages:
            async for page in pages:
                for listed in page:
                    if (message := scans.message_of(listed)) and message.id == id:
                        return Queued(message, listed)
                if time.monotonic() > deadline:
                    raise TimeoutError
    return None
