"""An outbox in memory. The code that stages, finds and relays jobs is the same as in production."""

import contextlib
import functools
import importlib
import itertools
import operator
import time
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from aqworker.drivers.broker import PAGE, Outgoing
from aqworker.drivers.outbox import Backlog, Insert, Name, Outbox, OutboxRow, Reserved, Staged
from aqworker.drivers.store import Entry, Space
from aqworker.drivers.timetable import ScheduleChange
from aqworker.drivers.transaction import Transaction
from aqworker.runtime.batching import MAX_ITEMS
from aqworker.testing.transactions import server
from aqworker.testing.transactions.marks import Fate, Mark


@dataclass(eq=False)
class _Send:
    mark: Mark
    entries: Sequence[Entry]
    position: int
    written: float
    fate: Fate = Fate.OPEN


@dataclass
class _Row:
    receipt: int
    job: Staged
    send: _Send
    available: float = 0
    takes: int = 0
    is_postponed: bool = False

    @property
    def names(self) -> list[tuple[Space, str | None]]:
        return [(Space.JOB, self.job.id), (Space.UNIQUE, self.job.unique)]

    def taken(self) -> OutboxRow:
        outgoing, send = self.job.outgoing, self.send
        left = max(0, send.written + outgoing.delay - time.time())
        name = str(id(send)) if send.entries else None
        return OutboxRow(self.receipt, replace(outgoing, delay=left), name, self.takes > 1)


class HarnessOutbox(Outbox):
    """Writes nothing to the test's database, and only marks the place in its transaction.

    Every loop and thread of the test shares it, so its collections are copied before a walk.
    """

    def __init__(self, position: Callable[[], int], undo: contextlib.ExitStack) -> None:
        """`position` tells how many messages the broker has had. `undo` closes with the harness."""
        self._position, self._undo = position, undo
        self._receipts = itertools.count()
        self._all: list[_Row] = []
        self._waiting: dict[int, _Row] = {}
        self._changes: dict[ScheduleChange, _Send] = {}

    def committed(self) -> list[tuple[int, Outgoing]]:
        """Return every job that has committed, relayed or not, with the position of its send."""
        self._rows(Fate.COMMITTED)
        rows = [row for row in self._all.copy() if row.send.fate is Fate.COMMITTED]
        return [(row.send.position, row.job.outgoing) for row in rows]

    def has_work(self, retry: bool) -> bool:
        """Whether a relay has anything to do. To `retry` is to end every postponement first."""
        rows = self._rows(Fate.COMMITTED)
        for row in rows:
            if retry and row.is_postponed:
                row.available, row.is_postponed = 0, False
        return any(_unblocked(rows, lambda row: not row.is_postponed))

    async def connect(self) -> None:
        pass

    async def check(self, transaction: Transaction) -> None:
        pass

    async def reserve(self, transaction: Transaction, names: Sequence[Name]) -> Reserved:
        connection = (await self._mark(transaction)).connection
        wanted = set(names)
        rows = [row for row in self._rows(Fate.OPEN) if not wanted.isdisjoint(row.names)]
        own = [row for row in rows if row.send.mark.connection is connection]
        return Reserved(len(own) == len(rows), _records(own))

    async def insert(self, transaction: Transaction, insert: Insert) -> None:
        self._add(await self._mark(transaction), insert)

    async def sequences_among(self, sequences: Collection[str]) -> set[str]:
        return set(sequences) & {row.job.sequence for row in self._rows(Fate.COMMITTED)}

    async def append(self, jobs: Sequence[Staged]) -> None:
        self._add(Mark(None, lambda: Fate.COMMITTED), Insert(jobs, ()))

    async def find(self, name: Name) -> list[bytes]:
        rows = self._rows(Fate.COMMITTED)
        promised = [each.body for each in _entries(rows) if (each.space, each.id) == name]
        return promised + _records([row for row in rows if name in row.names])

    async def take(self, seconds: float) -> list[OutboxRow]:
        now = time.monotonic()
        free = _unblocked(self._rows(Fate.COMMITTED), lambda row: row.available <= now)
        page = list(itertools.islice(free, MAX_ITEMS))
        for row in page:
            row.available, row.is_postponed = now + seconds, False
            row.takes += 1
        return [row.taken() for row in page]

    async def pages(self, queue: str) -> AsyncGenerator[list[OutboxRow]]:
        rows = self._rows(Fate.COMMITTED)
        if page := [row.taken() for row in rows if row.job.outgoing.lane.queue == queue]:
            yield page

    async def entries_of(self, rows: Sequence[OutboxRow]) -> list[Entry]:
        return _entries(self._own(rows))[:MAX_ITEMS]

    async def remove_entries(self, entries: Sequence[Entry]) -> None:
        moved = set(map(id, entries))
        for send in {row.send for row in list(self._waiting.values())}:
            send.entries = [entry for entry in send.entries if id(entry) not in moved]

    async def postpone(self, rows: Sequence[OutboxRow], seconds: float) -> None:
        for row in self._own(rows):
            row.available, row.is_postponed = time.monotonic() + seconds, True

    async def remove(self, rows: Sequence[OutboxRow]) -> set[int]:
        removed = [self._waiting.pop(row.receipt, None) for row in rows]
        return {row.receipt for row in removed if row and row.takes == 1}

    async def backlog(self) -> dict[str, Backlog]:
        written: dict[str, list[float]] = {}
        for row in self._rows(Fate.COMMITTED):
            written.setdefault(row.job.outgoing.lane.queue, []).append(row.send.written)
        now = time.time()
        return {queue: Backlog(len(times), now - min(times)) for queue, times in written.items()}

    async def insert_change(self, transaction: Transaction, change: ScheduleChange) -> None:
        mark = await self._mark(transaction)
        self._changes[change] = _Send(mark, (), self._position(), time.time())

    async def changes(self) -> list[ScheduleChange]:
        staged = self._changes.copy()
        _learn_fates(staged.values())
        return [change for change, send in staged.items() if send.fate is Fate.COMMITTED][:PAGE]

    async def remove_changes(self, changes: Sequence[ScheduleChange]) -> None:
        for change in changes:
            self._changes.pop(change, None)

    def _add(self, mark: Mark, insert: Insert) -> None:
        send = _Send(mark, insert.entries, self._position(), time.time())
        rows = [_Row(next(self._receipts), job, send) for job in insert.jobs]
        self._all += rows
        self._waiting |= {row.receipt: row for row in rows}

    def _own(self, rows: Sequence[OutboxRow]) -> list[_Row]:
        return list(filter(None, (self._waiting.get(row.receipt) for row in rows)))

    def _rows(self, fate: Fate) -> list[_Row]:
        """Learn what has become of the open transactions, and return the rows with one fate."""
        rows = list(self._waiting.values())
        _learn_fates(row.send for row in rows)
        for row in rows:
            if row.send.fate is Fate.ROLLED_BACK:
                self._waiting.pop(row.receipt, None)
        return [row for row in rows if row.send.fate is fate]

    async def _mark(self, transaction: Transaction) -> Mark:
        library = type(transaction).__module__.rpartition(".")[2]
        if library not in ("django", "sqlalchemy"):
            return await server.mark(transaction, library)
        orm = importlib.import_module(f"{__package__}.{library}")
        mark: Mark = await orm.mark(transaction, self._undo)
        return mark


def _unblocked(rows: Iterable[_Row], is_free: Callable[[_Row], bool]) -> Iterator[_Row]:
    """Yield the free rows that are behind no other kind in their sequence."""
    blocked: set[str] = set()
    for row in rows:
        if is_free(row) and row.job.sequence not in blocked:
            yield row
        elif row.job.sequence:
            blocked.add(row.job.sequence)


def _learn_fates(sends: Iterable[_Send]) -> None:
    ask = functools.cache(operator.call)
    for send in sends:
        if send.fate is Fate.OPEN and (known := ask(send.mark.fate)) is not Fate.OPEN:
            send.fate = known


def _records(rows: Sequence[_Row]) -> list[bytes]:
    return [row.job.record for row in rows if row.job.record is not None]


def _entries(rows: Sequence[_Row]) -> list[Entry]:
    return [entry for send in dict.fromkeys(row.send for row in rows) for entry in send.entries]
