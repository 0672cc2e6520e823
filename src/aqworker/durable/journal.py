"""A job's journal, as the run that holds it reads and writes it."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from aqworker.client import Client
from aqworker.client.journal_endings import UNFINISHED_JOURNAL_TTL
from aqworker.context import RunHost
from aqworker.drivers.journals import EncodedEntry, Head, Journals, JournalWriter, Ownership
from aqworker.durable.halting import Displacement, Halt
from aqworker.durable.history import History
from aqworker.errors import PermanentRefusal
from aqworker.formats.journal import VERSION, JournalEntry, Kind, decode_entry, job_name, key_of
from aqworker.formats.message import Message, Undecodable, encode
from aqworker.runtime.batching import MAX_BYTES, MAX_ITEMS
from aqworker.runtime.outages import Outages

T = TypeVar("T")

_outages = Outages(lambda _: True)


class Journal:
    """Any method may be cancelled. What it had to write then goes with the next write."""

    head: Head
    """The journal as it was when this run opened it."""

    def __init__(self, message: Message, client: Client, host: RunHost, halt: Halt) -> None:
        self.message = message
        self.settings = client.settings
        self.key = key_of(message)
        self.holder = JournalWriter(
            job_name(message), message.turn, host.crashes, secrets.token_hex(8)
        )
        self.history = History()
        self.on_open: Callable[[], None] | None = None
        self.on_entry: Callable[[JournalEntry], None] | None = None
        self.fail = halt.fail
        self._client, self._host, self._halt = client, host, halt
        self.is_open = False
        self._exchange: asyncio.Event | None = None
        """Set when the exchange with the store that is under way has ended."""
        self._begun = self._completed = 0
        """The numbers of the latest exchange, and of the latest that has succeeded."""
        self._added = 0
        self._unwritten: list[tuple[JournalEntry, EncodedEntry]] = []
        self._unwritten_size = 0

    @property
    def store(self) -> Journals:
        return self._client.session().backend.store.journals

    @property
    def has_unwritten(self) -> bool:
        return bool(self._unwritten)

    async def open(self) -> None:
        """Become the holder and read every entry, unless that has been done."""
        while not self.is_open:
            await self._unless_busy(self._open)

    def request(self, operation: Callable[[Journals], Awaitable[T]]) -> Awaitable[T]:
        """Wait out an outage of the store, so that a step which has run is not lost to it."""
        return _outages.retry_until_available(lambda: operation(self.store), but=PermanentRefusal)

    def require(self, ownership: Ownership) -> None:
        """Halt the run unless it still holds the journal."""
        if ownership is Ownership.MISSING:
            self.fail(
                "the job's journal is no longer in the store, "
                "so going on would repeat the steps that had finished"
            )
        if ownership is not Ownership.HELD:
            self._halt.unwind(Displacement(ownership is Ownership.SUPERSEDED))
            self._halt.check()

    def add(self, kind: Kind, name: str, **fields: Any) -> None:
        """Note an entry, for the next `flush` to write."""
        self.add_entry(JournalEntry(v=VERSION, kind=kind, name=name, at=time.time(), **fields))

    def add_entry(self, entry: JournalEntry) -> None:
        line = EncodedEntry(f"{self.holder.run}-{self._added}", encode(entry))
        size = self.history.size + self._unwritten_size + len(line.body)
        if size > (limit := self.settings.journal_max_bytes) and entry.value and entry.name:
            self.fail(
                f"the step {entry.name!r} would take the job's journal to {size:,} bytes, and the "
                f"limit is {limit:,} (the journal_max_bytes setting). "
                "Put large results in a file or a database, and return their keys"
            )
        self._added += 1
        self._unwritten.append((entry, line))
        self._unwritten_size += len(line.body)

    async def flush(self) -> None:
        """Return once every entry that has been added is in the store, and in `history`."""
        goal = self._added
        while self._added - len(self._unwritten) < goal:
            await self._unless_busy(self._write_batch)

    async def catch_up(self) -> None:
        """Read what others have posted."""
        begun = self._begun
        while self._completed <= begun:
            # A write reads them too. It comes first, since a cancelled one may have got there.
            await self._unless_busy(self._write_batch if self._unwritten else self._read_on)

    def close(self) -> None:
        """Free the entries now. Tasks' frames may lead back here, which makes a cycle."""
        self.history, self.on_open, self.on_entry = History(), None, None

    async def _unless_busy(self, exchange: Callable[[], Awaitable[None]]) -> None:
        """Run an exchange, or else wait for the one under way. Its waiters all go on together."""
        if self._exchange is not None:
            await self._exchange.wait()
            return
        self._exchange = ended = asyncio.Event()
        self._begun += 1
        try:
            await exchange()
            self._completed = self._begun
        finally:
            self._exchange = None
            ended.set()

    async def _open(self) -> None:
        self._halt.check()
        terms = self.key, self.holder, UNFINISHED_JOURNAL_TTL, not self.message.journal
        ownership, head = await self.request(lambda store: store.open(*terms))
        self.require(ownership)
        assert head is not None
        self.head, self.message.journal = head, self.key
        self._host.on_journal(self.key)
        await self._read_up_to(head.entries)
        if self.on_open is not None:
            self.on_open()
        self.is_open = True

    async def _read_on(self) -> None:
        if head := await self.request(lambda store: store.head(self.key)):
            await self._read_up_to(head.entries)

    async def _write_batch(self) -> None:
        batch: list[tuple[JournalEntry, EncodedEntry]] = []
        size = 0
        for entry, line in itertools.islice(self._unwritten, MAX_ITEMS):
            if batch and size + len(line.body) > MAX_BYTES:
                break
            batch.append((entry, line))
            size += len(line.body)
        lines = [line for _, line in batch]
        try:
            ownership, length = await self.request(lambda s: s.append(self.key, self.holder, lines))
        except PermanentRefusal as refusal:
            largest, _ = max(batch, key=lambda each: len(each[1].body))
            self.fail(f"the step {largest.name!r} cannot be stored: {refusal}")
        self.require(ownership)
        if length == self.history.length + len(batch):
            found = [(entry, len(line.body)) for entry, line in batch]
        else:  # others have posted, and only the store knows in which order
            found = await self._read(length)
        del self._unwritten[: len(batch)]
        self._unwritten_size -= size
        self._absorb(found)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Fail the job, with no retry, if the block meets a damaged entry."""
        try:
            yield
        except Undecodable as error:
            self.fail(f"the job's journal cannot be read: {error}")

    async def _read_up_to(self, length: int) -> None:
        self._absorb(await self._read(length))

    async def _read(self, length: int) -> list[tuple[JournalEntry, int]]:
        found: list[tuple[JournalEntry, int]] = []

        def next_page(store: Journals) -> Awaitable[list[bytes]]:
            return store.entries(self.key, self.history.length + len(found))

        while self.history.length + len(found) < length:
            if not (page := await self.request(next_page)):
                self.require(Ownership.SUPERSEDED)  # another run has finished the job
            with self.reading():
                found += [(decode_entry(body), len(body)) for body in page]
        return found

    def _absorb(self, found: list[tuple[JournalEntry, int]]) -> None:
        with self.reading():
            for entry, size in found:
                self.history.add(entry, size)
                if self.on_entry is not None:
                    self.on_entry(entry)
