"""What every broker does. tests/drivers/test_broker_contract.py holds each driver to it."""

import math
from abc import ABC, abstractmethod
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Collection,
    Hashable,
    Mapping,
    Sequence,
)
from contextlib import aclosing
from typing import NamedTuple

from msgspec import Struct

from aqworker.config.settings import Settings
from aqworker.drivers.scans import Read, Scan, ScanPosition, scan
from aqworker.drivers.subscriptions import Listener, Subscriptions, Unsubscribe
from aqworker.errors import AqworkerError, InvalidArgument, raise_first
from aqworker.runtime.batching import MAX_BYTES

PAGE = 500
PAGE_BYTES = 4 * 2**20
"""A read in bulk stops at PAGE messages, or at the one that takes it past this size."""
LETTER_HEAD = 256 * 2**10
"""A dead letter's first line always fits in this many bytes, however long the traceback."""
MAX_LOOKAHEAD = 32
"""How far a worker fetches beyond its window, while what it gets is gathered into batches."""


class Lane(NamedTuple):
    """One physical queue. The lanes of a logical queue share its dead letters."""

    queue: str
    track: str


class Outgoing(Struct, frozen=True, gc=False):
    lane: Lane
    body: bytes
    delay: float = 0
    even_if_full: bool = False
    """Whether a server that refuses new tasks for lack of memory must take it."""

    def carrying_on(self) -> "Outgoing":
        """Mark it as the next part of work that was accepted earlier, which must be able to end."""
        return Outgoing(self.lane, self.body, self.delay, even_if_full=True)


class Delivery(Struct, frozen=True, gc=False):
    lane: Lane
    body: bytes
    receipt: Hashable
    """The consumer's own handle for this delivery."""
    crashes: int = 0
    """How many holders have vanished without settling it."""
    started: bool = False
    """Whether an earlier holder marked it as started. It then has at least one crash."""


STARTED_MARK = 2**20
"""Added to a stored count of crashes, which then carries the mark with no change of format."""


def read_count(count: int) -> tuple[int, bool]:
    """Return the `crashes` and `started` that a stored count stands for."""
    return (count, False) if count < STARTED_MARK else (max(1, count - STARTED_MARK), True)


class Ack(Struct, frozen=True):
    """Forget the message."""

    goes_on: bool = False
    """Whether its job has a later turn elsewhere. A keyed job then keeps its place in its order."""


class Release(Struct, frozen=True):
    """Give the message back as it came, with no crash counted."""


class Replace(Struct, frozen=True):
    """Publish one or more messages, and then forget this one."""

    successors: Sequence[Outgoing]
    ahead: bool = False
    """Whether a keyed job's next turn goes before the jobs that are ready."""


class Bury(Struct, frozen=True):
    """Add a dead letter, and then forget the message."""

    letter: bytes


Action = Ack | Release | Replace | Bury
ACK = Ack()
RELEASE = Release()


class Depth(NamedTuple):
    """Counts for one logical queue. None where the broker cannot tell."""

    ready: int
    unacked: int | None
    delayed: int | None
    dead: int


class Buried(NamedTuple):
    receipt: Hashable
    """The broker's own handle for this letter."""
    size: int
    letter: bytes
    """All `size` bytes, or else the first LETTER_HEAD."""


class DeadPage(NamedTuple):
    letters: Sequence[Buried]
    remove: Callable[[Sequence[Buried]], Awaitable[object]]
    """Deletes some of them, at the latest when the pages are closed. Call it before the next."""


class Binding(NamedTuple):
    """How an exchange that other programs publish to feeds a lane."""

    exchange: str
    exchange_type: str
    routing_key: str


class Member(NamedTuple):
    id: str
    name: str


class Roster(NamedTuple):
    live: int
    """How many members would hear a broadcast now."""
    names: Mapping[str, str] | None
    """Their names by id, with those that died a moment ago. None if the broker cannot tell."""


class Budget(NamedTuple):
    """How far ahead a server that pushes may send, apart from the window."""

    size: int = 48 * 2**20
    """About how many bytes."""
    has_slack: bool = False
    """Whether the prefetch window is wider than the number of tasks that can run at once."""


class LeaseHealth:
    """Whether this process can show a server that it is alive. Only Redis has leases to renew."""

    problem: str | None = None
    """Why leases are not being renewed."""
    on_change: Callable[[], None] = staticmethod(lambda: None)


class Custodian(ABC):
    """Settles the messages that it has given out: a broker's consumer, or a worker's permits."""

    budget = Budget()
    """A consumer must have it before `assign`."""

    @abstractmethod
    async def holds(self, deliveries: Sequence[Delivery]) -> list[bool]:
        """Say of each delivery whether it is still this consumer's to settle."""

    @abstractmethod
    async def mark_started(self, delivery: Delivery) -> bool:
        """Have any later delivery of this message say `started`. Safe to repeat and to cancel.

        False means that it is no longer this consumer's. Release keeps the mark.
        """

    @abstractmethod
    async def settle(self, batch: Sequence[tuple[Delivery, Action]]) -> list[bool]:
        """Carry out the actions, and say of each whether it took effect. Safe to repeat.

        Release, Replace and Bury do nothing to a message that another consumer has taken over.
        """

    def set_aside(self, delivery: Delivery) -> None:  # noqa: B027 (most brokers do not push)
        """Let `fetch` go on as if this delivery had been settled, though it is still held."""

    def look_further(self, delivery: Delivery) -> None:  # noqa: B027
        """Expect more deliveries that are set aside at once, as this one was."""

    def unsent(self, delivery: Delivery, action: Replace) -> Sequence[Outgoing]:
        """After `settle` has raised, leave out the successors that arrived all the same."""
        return action.successors


class Consumer(Custodian):
    """Takes messages from some lanes, and settles them.

    No queue starves another. Within a queue, the lanes that were named first are emptied first.

    What it has given out stays its own for as long as its process lives, even if the interpreter
    never gets a turn. After a method raises BrokerUnavailable, calling it again reconnects.
    """

    looked_at = 0.0
    """When a waiting `fetch` last looked for messages, by the monotonic clock. It does so often."""
    pushes = False
    """Whether the server sends ahead of `fetch`, as many as the `window` of `assign` allows."""

    @abstractmethod
    async def assign(self, lanes: Sequence[Lane], window: int) -> None:
        """Take from these lanes from now on, creating them if need be. Not during a `fetch`.

        What was taken from other lanes but never returned by `fetch` goes back, and what was
        returned can still be settled. A server that pushes may send `window` unsettled messages
        per lane.
        """

    @abstractmethod
    async def fetch(self, limit: int, max_bytes: int = MAX_BYTES) -> list[Delivery]:
        """Wait for messages and return from one to `limit`. Cancelling it loses none.

        The message that brings their size to `max_bytes` is the last.
        """

    @abstractmethod
    async def close(self) -> None:
        """Give up whatever is unsettled. Does not raise."""


class Broker(ABC):
    max_delay: float
    """The longest delay that `publish` honours, in seconds."""
    keeps_serials = True
    """Whether it has `serial` and `publish_once`. If not, it has `try_lock`. Set by `connect`."""
    pipelines = False
    """Whether publishes that are begun together keep their order, and overlap."""
    delivers_purged = False
    """Whether `purge` leaves delayed messages. If so, see `purge_delayed`."""
    reads_dead_backwards = True
    """Whether it has `newest_dead`."""
    probes_freely = True
    """Whether asking about a lane that does not exist costs next to nothing."""
    queues_caveat: str | None = None
    """A sentence on what `known_queues` leaves out, if anything."""
    due_caveat: str | None = None
    """A sentence on what `scan_due` leaves out, if anything."""
    delayed_caveat: str | None = None
    """A sentence on what `scan_delayed` leaves out, if anything."""

    def __init__(self, settings: Settings, broadcasts: Subscriptions) -> None:
        self.lease_health = LeaseHealth()
        self._settings = settings
        self._broadcasts = broadcasts

    @abstractmethod
    async def connect(self) -> None:
        """Reach the server now. Every other method does so when it needs to."""

    @abstractmethod
    async def publish(self, batch: Sequence[Outgoing]) -> Sequence[AqworkerError | None]:
        """Return None for each message that the server now has, and an error for any other."""

    async def publish_all(self, batch: Sequence[Outgoing]) -> None:
        """Like `publish`, but raise the first error."""
        raise_first(await self.publish(batch) if batch else ())

    async def serial(self, key: str) -> int | None:
        raise NotImplementedError

    async def publish_once(
        self, key: str, serial: int, ttl: float, batch: Sequence[Outgoing]
    ) -> bool:
        """In one step, raise the number under a key and publish. False if it is that high."""
        raise NotImplementedError

    async def try_lock(self, name: str) -> bool:
        """Take or keep a lock, which lasts as long as the connection."""
        raise NotImplementedError

    @abstractmethod
    def consume(self, on_lost: Callable[[], None]) -> Consumer:
        """Make a consumer. It calls `on_lost` when the server has taken its messages back."""

    @abstractmethod
    async def bury(self, queue: str, letter: bytes) -> None:
        """Add a dead letter for a message that has been acknowledged already."""

    async def bind(self, lane: Lane, binding: Binding) -> None:
        raise InvalidArgument("only RabbitMQ has exchanges")

    @abstractmethod
    async def broadcast(self, messages: Sequence[tuple[str, bytes]]) -> None:
        """Send each (topic, body) to whoever is listening now."""

    def subscribe(self, topic: str, listener: Listener) -> Unsubscribe:
        return self._broadcasts.add(self._channel(topic), listener)

    async def catch_up(self) -> None:
        """Return once subscribers have every earlier broadcast, or have been told of a gap."""
        await self._broadcasts.catch_up()

    @abstractmethod
    async def join(self, topic: str, member: Member) -> None:
        """Be on a topic's roster until the broker is closed. Subscribe to the topic afterwards."""

    @abstractmethod
    async def roster(self, topic: str) -> Roster: ...

    async def scan_due(self, lanes: Sequence[Lane], before: ScanPosition | None = None) -> Scan:
        """Yield the ready and held messages, the last to become due first. See `due_caveat`."""
        async with aclosing(scan(await self._sources(lanes, True), before, due=True)) as pages:
            async for page in pages:
                yield page

    async def scan_delayed(self, lanes: Sequence[Lane], after: ScanPosition | None = None) -> Scan:
        """Yield the delayed messages, the first to be due first. See `delayed_caveat`."""
        async with aclosing(scan(await self._sources(lanes, False), after, due=False)) as pages:
            async for page in pages:
                yield page

    async def longest_delay(self) -> float:
        """Return a number of seconds within which every delayed message is due."""
        return self.max_delay

    async def known_queues(self, tracks: Sequence[str]) -> set[str]:
        """Return the logical queues that are in use, as far as the server can list them."""
        return set()

    async def note_queues(self, queues: Collection[str]) -> None:  # noqa: B027
        """Have `known_queues` find these, which no app declares. Most servers need not be told."""

    @abstractmethod
    async def depth(self, queue: str, tracks: Sequence[str]) -> Depth: ...

    async def heads(self, queue: str, tracks: Sequence[str]) -> list[bytes] | None:
        """Return each lane's oldest ready message and its first delayed one, among perhaps others.

        None if the broker cannot read them without delivering them.
        """
        return None

    @abstractmethod
    def purge(self, lane: Lane) -> AsyncGenerator[list[bytes]]:
        """Remove the waiting messages, and delayed ones if it can, and yield them in batches."""

    def purge_delayed(self, queues: Sequence[str]) -> AsyncGenerator[tuple[str, Sequence[bytes]]]:
        """Mark the delayed messages as purged, and yield those that a scan would have listed.

        Each batch comes with its queue. The messages are still delivered when they are due.
        """
        raise NotImplementedError

    async def purged_among(self, deliveries: Sequence[Delivery]) -> list[bool]:
        return [False] * len(deliveries)

    @abstractmethod
    def dead(
        self, queue: str, start: Hashable = None, whole: float = math.inf
    ) -> AsyncGenerator[DeadPage]:
        """Yield the dead letters that are there now, oldest first. Reading changes nothing.

        It may skip those before the receipt `start`, and cut letters short after `whole` bytes.
        Close one reading of a queue before beginning another.
        """

    async def newest_dead(self, queue: str, before: Hashable = None) -> Sequence[Buried]:
        """Return a page of whole dead letters, newest first, from just before a receipt."""
        raise NotImplementedError

    @abstractmethod
    async def clear_dead(self, queue: str) -> int:
        """Delete the dead letters without reading them, and return how many there were."""

    async def close(self) -> None:
        await self._broadcasts.close()

    @abstractmethod
    async def _sources(self, lanes: Sequence[Lane], due: bool) -> Mapping[str, Read]:
        """Return the places in which these lanes have such messages, each under a lasting name."""

    def _channel(self, topic: str) -> str:
        """Return the name under which a topic travels on the server."""
        return topic
