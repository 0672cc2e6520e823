"""What every store does. tests/drivers/test_store_contract.py holds each driver to it."""

import asyncio
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from msgspec import Struct

from aqworker.drivers.history import Arguments, History, Index, Listing
from aqworker.drivers.journals import Journals
from aqworker.drivers.optional_writes import unless_refused
from aqworker.drivers.parked import ParkedJobs
from aqworker.drivers.subscriptions import Listener, Unsubscribe
from aqworker.drivers.timetable import Timetable
from aqworker.drivers.waitlists import Waitlists
from aqworker.formats.records import ENQUEUED_STEP
from aqworker.runtime.batching import in_batches
from aqworker.runtime.timing import spawn, together


class Space(StrEnum):
    """What kind of thing an entry's id names. Equal ids in two spaces have nothing in common.

    A store keeps an entry under the space's value followed by the id. No job's id begins with a
    zero byte.
    """

    JOB = ""
    UNIQUE = "\0unique:"
    """The job that holds a unique key."""
    FAN_IN = "\0gathering:"
    """What follows a group."""
    SCHEDULE = "\0schedule:"
    """The last tick that a schedule has sent, and the claims on its ticks."""
    COPY = "\0copy:"
    """Which copy of a message from the outbox arrived first."""
    LETTER = "\0letter:"
    """Where a job's dead letter is, and which job has replayed it."""
    GENERATION = "\0generation:"
    """How often a workflow has been resumed, and whether it has failed since."""
    DUE = "\0due:"
    """When the last delayed step that a revocation's key would cover is due."""
    OUTLINE = "\0outline:"
    """The shape of a workflow, for operators."""
    ARGUMENTS = "\0arguments:"
    """A job's arguments, if they are too large for its record."""
    FAILED = "\0failed:"
    """A copy of the record of a job that has a dead letter, which lasts as long as the letter."""
    BACKFILL = "\0backfill:"
    """How far the listing of the first release's jobs has come."""
    LOCK = "\0lock:"
    """Work that only one process may do at a time."""


class JoinTerms(NamedTuple):
    expected: int
    max_bytes: int
    """Results beyond this total are counted but not kept."""
    open_ttl: float
    closed_ttl: float


class Membership(NamedTuple):
    """Puts a final entry in a set whose entries all expire `closed_ttl` after the last one ends."""

    key: str
    terms: JoinTerms


class Entry(Struct, frozen=True, gc=False):
    """A value, most often a job's record, with what the store needs to know to order writes."""

    id: str
    token: str
    """Tells apart the jobs that have had this id."""
    step: int
    final: bool
    ttl: float
    body: bytes
    membership: Membership | None = None
    claimed_in: str | None = None
    """For a final entry, the queue under which its claim was listed."""
    space: Space = Space.JOB
    listing: Listing | None = None
    arguments: Arguments | None = None

    @property
    def name(self) -> str:
        return f"{self.token}:{self.id}"

    @property
    def is_new(self) -> bool:
        """Whether it is a sender's, for a job that no worker has met."""
        return not self.final and self.step <= ENQUEUED_STEP


def of_arguments(entries: Sequence[Entry]) -> list[Entry]:
    """Return the entries of large arguments. Each is final, so the first write of it stands.

    It has step 0 if its job is new, so that a full Redis refuses it as it does the job.
    """
    return [
        Entry(kept.name, "", int(not e.is_new), True, e.ttl, kept.body, space=Space.ARGUMENTS)
        for e in entries
        if (kept := e.arguments) and kept.body
    ]


def token_and_id(name: str) -> tuple[str, str]:
    return name.partition(":")[::2]


class JoinCount(NamedTuple):
    closed: bool
    """Whether this member closed the join."""
    members: int
    size: int
    ttl: float = 0
    """The seconds that the join has left."""


class Store(ABC):
    waitlists: Waitlists
    journals: Journals
    timetable: Timetable
    history = History()
    parked = ParkedJobs()
    keeps_records = True
    """False for the stand-in in no_store.py. Records then travel to their senders as replies."""

    @property
    def writes_in_order(self) -> bool:
        """Whether a reader who sees one entry of a `write` also sees those before it."""
        return True

    @abstractmethod
    async def connect(self) -> None:
        """Reach the server now. Every other method does so when it needs to."""

    @abstractmethod
    async def claim(self, entry: Entry) -> int | None:
        """Start a new job under an id, unless an unfinished one has it: then return its step.

        A job that has ended is not started again. So a final entry with the claim's own token
        also stays, and its step is returned, unless that token is empty.
        """

    def write(self, entries: Sequence[Entry]) -> asyncio.Future[Any]:
        """Store entries and tell their followers. Safe to repeat.

        The request has been queued when this returns, so the next one can share its round trip.

        An entry is ignored if the one in place is final or has another token. One that is not
        final is also ignored if the one in place has a higher step.
        """
        writing = self._write(entries)
        if not (involved := [e for e in entries if e.membership or e.claimed_in or e.arguments]):
            return writing
        if arguments := of_arguments(involved):
            writing = asyncio.gather(writing, unless_refused(self._write(arguments)))
        return spawn(self._after_write(involved, writing))

    async def write_in_batches(self, entries: Sequence[Entry]) -> None:
        """Like `write`, for any number of entries, without holding the server up."""
        for batch in in_batches(entries):
            await self.write(batch)

    @abstractmethod
    async def read(self, id: str, space: Space = Space.JOB) -> bytes | None: ...

    @abstractmethod
    async def time_left(self, id: str) -> float:
        """Return the seconds until an entry expires, or 0 if there is none."""

    @abstractmethod
    async def list_claim(self, queue: str, entry: Entry) -> None:
        """Note that a job in a queue has a chosen id or a unique key."""

    @abstractmethod
    async def unlist_claim(self, queue: str, entry: Entry) -> None: ...

    @abstractmethod
    async def claims(self, queue: str) -> list[tuple[str, str]]:
        """Return the token and id of each job that is listed under a queue."""

    @abstractmethod
    def follow(self, id: str, listener: Listener) -> Unsubscribe:
        """Hear of changes to an id's entry. A message is the new body, or empty for "read it"."""

    @abstractmethod
    async def revoke(self, lifetimes: Mapping[str, float]) -> None:
        """Keep each key for at least that many seconds, so that it outlasts the workers."""

    @abstractmethod
    async def let_lapse(self, keys: Sequence[str], within: float) -> None:
        """Keep these keys, where they exist, for at most that many seconds."""

    @abstractmethod
    async def revocations(self, limit: int) -> dict[str, float]:
        """Return up to `limit` keys, those that last longest first, with their seconds left."""

    @abstractmethod
    async def revoked_among(self, keys: Sequence[str]) -> set[str]: ...

    @abstractmethod
    async def set_paused(self, queue: str, paused: bool) -> bool:
        """Pause a queue, with no expiry, or resume it. Return whether that was a change."""

    @abstractmethod
    async def paused_queues(self) -> set[str]: ...

    @abstractmethod
    async def join(self, key: str, member: str, result: bytes, terms: JoinTerms) -> JoinCount:
        """Add a member's result, once.

        Only the member that made the count complete closes it, and does so again on a repeat.
        """

    @abstractmethod
    async def joined(self, key: str) -> dict[str, bytes]: ...

    @abstractmethod
    async def prolong(
        self, ttl: float, entries: Sequence[tuple[Space, str]], joins: Sequence[str] = ()
    ) -> None:
        """Keep these entries, final or not, and these joins for at least that many seconds.

        A missing entry stays missing. A missing join is created with no member. `join` shortens
        that lifetime only by closing the join, and only if `closed_ttl` is less than `open_ttl`.
        """

    @abstractmethod
    def _write(self, entries: Sequence[Entry]) -> asyncio.Future[Any]: ...

    @abstractmethod
    async def expire(self, jobs: Sequence[tuple[str, str]], ttl: float) -> None:
        """Keep the final entries with these tokens and ids for at most that many seconds."""

    @abstractmethod
    async def overwrite(self, jobs: Sequence[tuple[str, str, bytes]]) -> None:
        """Give the final entries with these tokens and ids new bodies, and change nothing else."""

    async def finalize(self, space: Space, id: str, ttl: float) -> None:
        """Make an entry with no token final, for that many seconds, unless it is final already."""
        if (body := await self.read(id, space)) is not None:
            await self.write([Entry(id, "", 0, True, ttl, body, space=space)])

    async def count_in(self, entry: Entry) -> None:
        """Add an entry to its membership's set. The last one starts the expiry of them all."""
        assert entry.membership is not None
        key, terms = entry.membership
        if (count := await self.join(key, entry.name, b"", terms)).closed:
            jobs = list(map(token_and_id, await self.joined(key)))
            for batch in in_batches(jobs):
                await self.expire(batch, terms.closed_ttl)
            cohort = key.removesuffix(":ended")  # whose id is also that of the group's outline
            await unless_refused(self.finalize(Space.OUTLINE, cohort, terms.closed_ttl))
        elif count.ttl > terms.open_ttl + 60:  # the set was prolonged, for a member that waits
            await self.prolong(count.ttl, [(entry.space, entry.id)])

    async def _after_write(self, entries: list[Entry], writing: asyncio.Future[Any]) -> None:
        await writing
        await together([self.count_in(entry) for entry in entries if entry.membership])
        await together([self.unlist_claim(e.claimed_in, e) for e in entries if e.claimed_in])
        await unless_refused(self._keep_arguments(entries))

    async def expire_beside(self, space: Space, names: Sequence[str], ttl: float) -> None:
        """Like `expire`, for the ARGUMENTS or FAILED entries that are kept beside jobs' records."""
        if names:
            await self.expire([("", space + name) for name in names], ttl)

    async def _keep_arguments(self, entries: list[Entry]) -> None:
        """Give large arguments the lifetimes of their entries, within the budget for ended jobs."""
        longer, shorter = defaultdict(list), defaultdict(list)
        retired, longest = [], 0.0
        for entry in entries:
            if (kept := entry.arguments) is None or entry.is_new:
                continue
            if entry.final:
                shorter[entry.ttl if kept.size else 0].append(kept.name)
            if entry.final and entry.space is Space.JOB:
                retired += [(kept.name, kept.size)] if kept.size else []
                longest = max(longest, entry.ttl)
            elif kept.size and not (entry.listing and entry.listing.index is Index.STARTED):
                longer[entry.ttl].append((Space.ARGUMENTS, kept.name))
        if retired:
            shorter[0] += await self.history.retire(retired, longest)
        await together([self.prolong(ttl, keys) for ttl, keys in longer.items()])
        await together([self.expire_beside(Space.ARGUMENTS, n, ttl) for ttl, n in shorter.items()])

    async def close(self) -> None:  # noqa: B027 (the driver closes what is shared)
        pass
