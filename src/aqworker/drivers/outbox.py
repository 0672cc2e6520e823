"""What an outbox does: it takes jobs inside the application's transaction, for workers to relay."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection, Sequence
from typing import NamedTuple

from msgspec import Struct

from aqworker.drivers.broker import Outgoing
from aqworker.drivers.store import Entry, Space
from aqworker.drivers.timetable import ScheduleChange
from aqworker.drivers.transaction import Transaction


class Name(NamedTuple):
    """A job's id, or a unique key."""

    space: Space
    id: str


class Staged(Struct, frozen=True, gc=False):
    """A job on its way into the outbox."""

    outgoing: Outgoing
    id: str
    unique: str | None
    record: bytes | None
    """Its PENDING record, which `find` returns until the store has it."""
    sequence: str | None = None
    """Set if it must leave the outbox after the earlier rows that have this one."""


class Insert(NamedTuple):
    """Everything that one send adds to a transaction."""

    jobs: Sequence[Staged]
    entries: Sequence[Entry]
    """What must be in the store before any of the jobs can run."""
    direct: Sequence[Outgoing] = ()
    """Messages that need no relay, because the outbox's database is the broker and the store."""
    direct_entries: Sequence[Entry] = ()


class Reserved(NamedTuple):
    uncontested: bool
    """False while another open transaction is enqueueing a job with one of the names."""
    own: Sequence[bytes]
    """The records of the jobs with those names that this transaction has enqueued before."""


class OutboxRow(Struct, frozen=True, gc=False):
    """A committed job. Its delay is what is left of the one that it was enqueued with."""

    receipt: int
    outgoing: Outgoing
    send: str | None
    """Names the entries that were inserted with it, if there were any."""
    is_repeat: bool = False
    """Whether it has been taken before."""


class Backlog(NamedTuple):
    depth: int
    age: float
    """The seconds since the oldest job was enqueued."""


class RowSource(ABC):
    """Committed jobs, as a relay sees them."""

    @abstractmethod
    async def take(self, seconds: float) -> list[OutboxRow]:
        """Return a page of rows, which nobody else is given for that many seconds.

        A row comes only after, and in one page with, all the earlier rows of its sequence.
        """

    @abstractmethod
    async def postpone(self, rows: Sequence[OutboxRow], seconds: float) -> None:
        """Have `take` return these rows after that many seconds."""

    @abstractmethod
    async def remove(self, rows: Sequence[OutboxRow]) -> set[int]:
        """Delete rows, and return the receipts of those that had been taken only once."""


class Outbox(RowSource):
    """The methods that take a transaction never make it wait for another, and never abort it."""

    @abstractmethod
    async def connect(self) -> None:
        """Reach the server now. Every other method does so when it needs to."""

    @abstractmethod
    async def check(self, transaction: Transaction) -> None:
        """Raise InvalidArgument unless a transaction can write to this outbox. Call it first."""

    @abstractmethod
    async def reserve(self, transaction: Transaction, names: Sequence[Name]) -> Reserved:
        """Tell other transactions, for as long as this one is open, that it wants these names.

        Only a transaction's first few names are reserved, so the relay has the last word.
        """

    @abstractmethod
    async def insert(self, transaction: Transaction, insert: Insert) -> None:
        """Add the rows, all or none."""

    @abstractmethod
    async def sequences_among(self, sequences: Collection[str]) -> set[str]:
        """Return those that have committed rows."""

    @abstractmethod
    async def append(self, jobs: Sequence[Staged]) -> None:
        """Add rows in a transaction of their own."""

    @abstractmethod
    async def find(self, name: Name) -> list[bytes]:
        """Return the records of the committed jobs that have a name, oldest first."""

    @abstractmethod
    def pages(self, queue: str) -> AsyncGenerator[list[OutboxRow]]:
        """Yield the rows that a queue has now, whether or not they have been taken."""

    @abstractmethod
    async def entries_of(self, rows: Sequence[OutboxRow]) -> list[Entry]:
        """Return a page of the entries that were inserted with these rows."""

    @abstractmethod
    async def remove_entries(self, entries: Sequence[Entry]) -> None: ...

    @abstractmethod
    async def backlog(self) -> dict[str, Backlog]:
        """Count the rows of each queue that has any."""

    @abstractmethod
    async def insert_change(self, transaction: Transaction, change: ScheduleChange) -> None:
        """Add the saving or the deletion of a schedule. It must have an id."""

    @abstractmethod
    async def changes(self) -> list[ScheduleChange]:
        """Return a page of the committed changes of schedules, oldest first."""

    @abstractmethod
    async def remove_changes(self, changes: Sequence[ScheduleChange]) -> None: ...
