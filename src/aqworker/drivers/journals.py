"""What every store does for durable jobs. tests/drivers/test_journals_contract.py is the contract.

A journal has two lists that only grow: its entries, and the items of the job's stream. The run
that opened it last is its holder. Anyone may post an entry, but only the holder may append, emit
or suspend. A suspended job's next message lies beside its journal until the job is woken.

Every method is safe to repeat, and every write outlasts a failover as a job's result does.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from aqworker.drivers.subscriptions import Listener, Unsubscribe


class JournalWriter(NamedTuple):
    """One run of a job. A later run has a higher turn, or the same turn and more crashes."""

    job: str
    """The job's token and id. A resumed job takes over the journal of the job that failed."""
    turn: int
    crashes: int
    run: str
    """Random. Of two runs that are otherwise equal, the last to open the journal holds it."""


class Ownership(IntEnum):
    """How a run stands towards a journal. Unless it is HELD, the request changed nothing."""

    HELD = 0
    CONTESTED = 1
    """Another run of the same turn holds it, or is later by its crashes."""
    SUPERSEDED = 2
    """It has a later turn, belongs to another job, or has ended."""
    MISSING = 3
    """It does not exist. For `open`, also if it has only posts, and was never opened."""
    BEHIND = 4
    """Only for `suspend`: it has entries that the holder has not seen."""


class Head(NamedTuple):
    job: str
    """Empty if it has only posts."""
    entries: int
    items: int
    item_bytes: int
    ended: bool


class EncodedEntry(NamedTuple):
    """An encoded entry. A journal takes each id, of up to 64 ASCII characters, only once."""

    id: str
    body: bytes


class PostTerms(NamedTuple):
    ttl: float | None
    """For a signal: create the journal if need be, and keep it for at least this many seconds.

    With None, for a child's outcome, nothing is created. A journal that has ended then still takes
    the post if it has kept its entries, since its job may be resumed.
    """
    max_entries: int
    max_bytes: int
    """The most that the bodies of all entries may take, with this one."""


class PostResult(IntEnum):
    STORED = 0
    """Now, or by an earlier post with the same id."""
    ENDED = 1
    """The journal has ended, or there is none and none was to be created."""
    FULL = 2


class Suspension(NamedTuple):
    queue: str
    payload: bytes
    delay: float
    """The seconds after which the job is due, by the store's clock."""
    tags: Sequence[str]
    """Any of these wakes it, through `wake`. They are any text, of any length."""


NO_QUEUE = ""
"""The queue of a reminder."""


class Woken(NamedTuple):
    """A suspended job or a reminder, which someone is to publish or carry out, and `dismiss`."""

    key: str
    job: str
    turn: int
    queue: str
    payload: bytes


class Journals(ABC):
    """A journal's `key` is the token and id of the job that began it. Lifetimes are in seconds."""

    @abstractmethod
    async def open(
        self, key: str, holder: JournalWriter, ttl: float, create: bool
    ) -> tuple[Ownership, Head | None]:
        """Become the holder, drop any suspended message, and keep the journal for `ttl`.

        The head is None unless the standing is HELD.
        """

    @abstractmethod
    async def append(
        self, key: str, holder: JournalWriter, lines: Sequence[EncodedEntry]
    ) -> tuple[Ownership, int]:
        """Add all of the entries or none, in order. Return also how many the journal now has."""

    @abstractmethod
    async def emit(
        self, key: str, holder: JournalWriter, start: int, items: Sequence[bytes]
    ) -> Ownership:
        """Add items to the stream, whose length was `start`. If it is longer, this is a repeat."""

    @abstractmethod
    async def suspend(
        self, key: str, holder: JournalWriter, seen: int, suspension: Suspension, ttl: float
    ) -> Ownership:
        """In one step: check that there are only `seen` entries, and keep the job's next message.

        The journal then has the next turn and no holder, and lasts for `ttl` beyond the delay. The
        message is a waiting task, and so never expires.
        """

    @abstractmethod
    async def post(
        self, key: str, line: EncodedEntry, terms: PostTerms, lease: float
    ) -> tuple[PostResult, Woken | None]:
        """Add an entry from outside the job. If that is suspended, wake it as `take_due` would.

        A job that someone has under a lease already is not returned again.
        """

    @abstractmethod
    async def head(self, key: str) -> Head | None: ...

    @abstractmethod
    async def entries(self, key: str, start: int) -> list[bytes]:
        """Return a page of entries from a position: up to 1,000, and about 4 MiB."""

    @abstractmethod
    async def items(self, key: str, start: int) -> list[bytes]:
        """Like `entries`, for the stream."""

    @abstractmethod
    def follow(self, key: str, listener: Listener) -> Unsubscribe:
        """Hear, with an empty message, when a journal has got a post or items."""

    @abstractmethod
    async def end(self, key: str, job: str, ttl: float, keep_entries: bool) -> None:
        """Refuse holders and signals from now on, and keep the journal for exactly `ttl`.

        A suspended message falls due. Nothing happens if there is no such journal, if it belongs
        to another job, or if it has ended already.
        """

    @abstractmethod
    async def forget_items(self, key: str, job: str) -> None:
        """Delete the stream, if the journal is this job's and has ended without its entries."""

    @abstractmethod
    async def hand_over(self, key: str, old: str, new: str, ttl: float) -> bool:
        """Give the job `old`'s journal to `new`: not ended, with no holder, and before turn 0.

        Return whether it now belongs to `new`. If it did already, nothing changes. A journal that
        has dropped its entries, or was never opened, is not handed over.
        """

    @abstractmethod
    async def remind(self, reminder: Woken, delay: float) -> None:
        """Keep a reminder, in place of any under its key, for `take_due` to return after `delay`.

        It is kept as a suspended message is, but has no journal and is in NO_QUEUE.
        """

    @abstractmethod
    async def take_due(self, lease: float) -> tuple[list[Woken], float]:
        """Return a page of the jobs that are due, and the seconds until the next, or infinity.

        Each stays suspended until `dismiss`, and is due again after `lease` seconds. The cost does
        not depend on how many jobs are suspended.
        """

    @abstractmethod
    async def dismiss(self, woken: Sequence[Woken]) -> None:
        """Drop these suspended messages. A message of another job or turn stays."""

    @abstractmethod
    async def wake(self, tags: Sequence[str]) -> None:
        """Make each suspended job that has one of the tags due now, however many there are."""

    @abstractmethod
    async def count(self, queue: str) -> int:
        """Count a queue's suspended jobs."""

    @abstractmethod
    async def queues(self) -> set[str]:
        """Return the queues that have suspended jobs."""

    @abstractmethod
    async def suspended(self, queue: str) -> list[Woken]:
        """Return any page of a queue's suspended jobs, and change nothing."""
