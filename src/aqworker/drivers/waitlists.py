"""What every store does for keyed jobs, which wait in the store until it lets a worker take them.

A job passes three stages:

1. Its *sequence*, if it has one. Only the first job of a sequence goes on, and it stays first until
   it has ended. Its delay runs meanwhile, and it goes on only once that has passed.
2. Its *line*, which has the ready jobs with one lane, task and limit key. They stand by priority,
   then by round, then in the order in which they were put. A job's round is the next after that of
   the last job in the line with its priority and fair key. If there is none, it is the next after
   the earliest round with that priority. So fair keys take turns. A job that comes back *ahead*
   belongs to no round, and stands before them all.
3. Its *gate*, which is one limit under one limit key. The worker that takes jobs says which task
   has which limit, so a changed limit also applies to the jobs that are waiting.

Lines take turns too, both for workers and at a gate that they share. Apart from counting and
sampling, no operation's cost grows with the jobs or keys that it leaves alone. An idle key leaves
nothing.
tests/drivers/test_waitlists_contract.py holds each driver to all this.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

from aqworker.drivers.broker import Lane, LeaseHealth
from aqworker.drivers.scans import Listed, MessageState, Read, Scan, ScanPosition, ScanRequest, scan
from aqworker.drivers.subscriptions import Unsubscribe

HORIZON = 0.05
"""A job under a rate is handed out at most this many seconds before its start."""
PATIENCE = 0.5
"""How long a gate keeps its room for the line whose turn it is, which may have no worker.

A line that a full gate has turned away is due again after this long, in case its limit has changed.
"""
LONGEST_REST = 60.0
"""The same for a line that waits for a time. There can be very many of those."""
SAMPLE = 2000


class Waiter(Struct, frozen=True, gc=False):
    """One job's message, and where it waits. The task and the keys are slugs, or empty."""

    job: str
    """The job's token and id. A store has at most one message for each job."""
    turn: int
    lane: Lane
    """Its track has no priority in it."""
    task: str
    body: bytes
    limit_key: str = ""
    fair_key: str = ""
    priority: int = 0
    sequence: str = ""
    """Counts within the lane's queue."""
    delay: float = 0
    max_delay: float | None = None
    """Set for a debounced job, to how far later ones can put it off in all. It may be infinite."""
    even_if_full: bool = False
    """As in `Outgoing`."""
    tags: tuple[str, ...] = ()
    """Slugs by which `hurry_tagged` finds this turn. A job that can be merged has none."""


class LimitTerms(NamedTuple):
    """A task's limit."""

    limit: str
    """A slug. Tasks that have the same one share their gates, in every queue."""
    concurrency: int | None
    interval: float
    """The least time between two starts, or 0."""


class TakeRequest(NamedTuple):
    """What a worker asks for."""

    queues: Sequence[str]
    track: str
    terms: Mapping[str, LimitTerms]
    """By task. Any other task passes no gate."""
    most: int
    """How many jobs. With 0, the worker only learns `next_due`."""
    max_bytes: int
    """The job that brings their size to this is the last."""
    number: int
    """Goes into each `Hold`. A process never uses a number twice."""


class Hold(Struct, frozen=True, gc=False):
    """A process's claim on one turn of a job. It lasts until it is settled or the lease is lost."""

    job: str
    turn: int
    number: int


class Stored(Struct, frozen=True, gc=False):
    job: str
    queue: str
    body: bytes
    merged: bool
    """Whether the body is that of a later job, which was merged into this one."""


class Taken(Stored, frozen=True, gc=False):
    turn: int
    crashes: int
    """How many holders of this turn have lost their leases."""
    started: bool
    """Whether an earlier holder marked this turn as started. It then has at least one crash."""
    start_in: float
    """The seconds for which its gate's rate makes it wait.

    It is infinite for a job with crashes that is first in its line at a shut gate. That job must
    not run. It is handed out so that its record stops saying STARTED, and is to be put back ahead.
    """


class TakeReply(NamedTuple):
    taken: Sequence[Taken]
    next_due: float
    """The seconds until another request could get more, unless `watch` tells of a change first.

    It may be too early, and is infinite if these queues have no delay to end and no line on this
    track.
    """


class Change(IntEnum):
    END = 0
    """Forget the job, and let the next of its sequence go on."""
    STEP_ASIDE = 1
    """Forget the message. The job stays first in its sequence, where a later turn will be put."""
    RELEASE = 2
    """Put the message back ahead in its line, with no crash counted."""
    REPLACE = 3
    """Put the successor in its line once its delay has passed. It stays first in its sequence."""


class Settlement(Struct, frozen=True, gc=False):
    hold: Hold
    change: Change
    successor: Waiter | None = None
    """The job's next turn. It has the same queue and sequence, and is never merged."""
    ahead: bool = False
    """Whether the successor, which then has no delay, goes ahead in its line."""
    began: bool = True
    """If not, its start under a rate is given back, unless a later start is still booked."""


class Counts(NamedTuple):
    ready: int
    """Jobs that stand in a line."""
    held: int
    delayed: int
    """Jobs that wait for a time, or behind another of their sequence."""


class Holdups(NamedTuple):
    """What keeps a queue's jobs from starting."""

    fell_due: int = 0
    """Of the `delayed` in `Counts`, those whose time has come, and which only need a worker."""
    behind: int = 0
    """Of the `delayed`, those whose time has come, and which wait for their sequence."""
    limited: int = 0
    """Of the `ready`, those whose line has been turned away by its gate."""
    oldest_age: float = 0
    """The longest that a job which nobody holds has been due, in seconds."""


class Sampled(NamedTuple):
    """A job's keys, as in `Waiter`, and where a scan would find its message."""

    time: float
    serial: int
    standing: MessageState
    task: str
    limit_key: str
    fair_key: str
    sequence: str


class Waitlists(ABC):
    def __init__(self) -> None:
        self.lease_health = LeaseHealth()

    @abstractmethod
    async def put(self, waiters: Sequence[Waiter]) -> list[str]:
        """Add jobs in this order, and return for each the job that now has its message.

        For a job that is here already, only a higher turn counts. It replaces the message, and
        keeps the job's place in its sequence. If the job is held, it stays so: whatever the holder
        settles then only ends the hold, and the new turn goes to its line.

        A debounced job is merged into the last of its sequence, if that was never taken or hurried.
        That one gets its body. Unless it is in its line already, it also gets the new delay, within
        its own `max_delay` from when it was put.
        """

    @abstractmethod
    async def take_lease(self, on_lost: Callable[[], None]) -> None:
        """Take the lease under which this process holds jobs, and evicts dead holders.

        The jobs of an evicted holder go back ahead in their lines, with a crash counted. `on_lost`
        means that this has happened to this process, or may be about to.
        """

    @abstractmethod
    async def take(self, request: TakeRequest) -> TakeReply:
        """Hold the next jobs whose gates have room. Raises BrokerUnavailable without a lease.

        A job has its place under a concurrency for as long as it is held, however the clock moves.
        """

    @abstractmethod
    async def held(self) -> list[Hold]:
        """Return this process's holds, with those from requests whose replies were lost."""

    @abstractmethod
    async def mark_started(self, hold: Hold) -> bool:
        """Have this turn say `started` from now on, if the hold still stands. Say if it does."""

    @abstractmethod
    async def settle(self, settlements: Sequence[Settlement]) -> list[bool]:
        """End holds, and say of each whether it took effect. Safe to repeat.

        With a hold that no longer stands, only END does anything, and only if nobody holds the job
        and it has no later turn.
        """

    @abstractmethod
    async def hold_back(self, limit: str, limit_key: str, seconds: float) -> None:
        """Let no job through a gate for at least that long, whether or not it has a rate."""

    @abstractmethod
    async def book_start(self, limit: str, limit_key: str, interval: float) -> float | None:
        """Book a gate's next start for a held job that has missed its own, however far off it is.

        Return the seconds until then, or None, with nothing booked, if the gate is held back.
        A start beyond HORIZON holds the gate back until the start after it. Otherwise `take` would
        mistake the booking for what is left of a slower rate, and drop it.
        """

    @abstractmethod
    async def hurry(self, jobs: Sequence[str]) -> None:
        """End the delays of these jobs, which have been revoked, and merge no more into them.

        One that has stepped aside is forgotten, as by END.
        """

    @abstractmethod
    async def hurry_tagged(self, tags: Sequence[str]) -> None:
        """Like `hurry`, for each job whose turn has one of these tags, however many there are."""

    @abstractmethod
    def watch(self, queue: str, on_change: Callable[[], None]) -> Unsubscribe:
        """Hear that a queue's `next_due` may have come nearer, or that news may be lost."""

    @abstractmethod
    async def count(self, queue: str) -> Counts: ...

    @abstractmethod
    async def queues(self) -> set[str]:
        """Return the queues that have jobs here."""

    async def holdups(self, queue: str) -> Holdups:
        return Holdups()

    @abstractmethod
    async def sample(self, queue: str, one_in: int) -> list[Sampled]:
        """Return up to SAMPLE held jobs, and up to SAMPLE others, spread evenly over time.

        About one in `one_in` of those others is chosen, from the oldest on.
        """

    async def read_sampled(self, queue: str, job: Sampled) -> Listed | None:
        """Return None if the job has gone or moved since."""
        span = ScanRequest(job.standing is not MessageState.DELAYED, job.time, job.serial, 1, 1)
        found = await self._read(queue, span)
        return next((each for each in found if each.position[:2] == job[:2]), None)

    def scan_due(self, queues: Sequence[str], before: ScanPosition | None = None) -> Scan:
        """Yield the jobs that are due, held ones too, the last to become due first."""
        return scan(self._sources(queues), before, due=True)

    def scan_delayed(self, queues: Sequence[str], after: ScanPosition | None = None) -> Scan:
        """Yield the jobs that are not due yet, the first to be due first."""
        return scan(self._sources(queues), after, due=False)

    @abstractmethod
    async def purge(self, queue: str) -> list[Stored]:
        """Remove some of the jobs that nobody holds, and return them. Empty once there is none.

        A sequence goes from its end. Jobs that have stepped aside are removed, but not returned.
        """

    @abstractmethod
    async def _read(self, queue: str, span: ScanRequest) -> list[Listed]:
        """Return a page of a scan. A job that has stepped aside has no message, and is left out."""

    def _sources(self, queues: Sequence[str]) -> dict[str, Read]:
        return {f"keyed {queue}": functools.partial(self._read, queue) for queue in queues}
