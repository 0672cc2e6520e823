"""The names of the queues and exchanges, and how a message is addressed to them.

Delays need no plugin. A per-message TTL expires only at the head of a queue, so each delay queue
has one fixed TTL, twice that of the level below. A delay is a sum of levels, and the message has a
header for each. A level's exchange routes the message to the level's queue if it has that header,
and otherwise to the level below, which is also where the queue sends it on expiry. Below level 0,
the routing key finds the lane. A message also falls past a level whose queue has been deleted, so
a consumer compares the headers with the server's record of where the message waited.
"""

import contextlib
import math
import secrets
import time
from typing import Any, Literal, NamedTuple

from aqworker.config.names import slug
from aqworker.drivers.broker import Lane, Outgoing
from aqworker.formats.message import Undecodable, decode

DELAY_LEVELS = 28
TICK_MS = 100
MAX_DELAY = (2**DELAY_LEVELS - 1) * TICK_MS / 1000
_WAIT_HEADERS = {f"aq-wait-{level}": level for level in range(DELAY_LEVELS)}


class Destination(NamedTuple):
    """A queue that must exist for a publish to arrive."""

    queue: str
    kind: Literal["lane", "plain", "declared", "topic"] = "plain"
    """The publisher declares only the first two. For a broadcast, `queue` is its topic."""
    exchange: str | None = None
    """If it is not `Topology.direct`."""
    delay_levels: int = 0
    """How many delay queues must exist too, counted from level 0."""
    copy_to: str | None = None
    """The listing queue that gets a copy: see publishing/publisher.py."""


class Publication(NamedTuple):
    to: Destination
    body: bytes
    headers: dict[str, Any] | None = None
    lifetime: float | None = None
    """The seconds after which the server discards it."""

    def with_headers(self, headers: dict[str, Any]) -> "Publication":
        return self._replace(headers=(self.headers or {}) | headers)


class Topology:
    def __init__(self, namespace: str) -> None:
        self._prefix = namespace
        self.direct = f"{namespace}.direct"
        """Routes by queue name. The default exchange would need a permission outside our names."""
        self.due = f"{namespace}.due"
        """Routes a delayed message to its lane, or to `unrouted`."""
        self.broadcast = f"{namespace}.broadcast"
        self.unrouted = f"{namespace}.unrouted"
        """Catches a delayed message whose lane has been deleted, which would block its level."""
        self.queue_names = f"{namespace}.queue-names"
        self.delays_copied = f"{namespace}.delay-copied"
        """A flag that is set once every delayed message has been given a listing copy."""

    def lane(self, lane: Lane) -> Destination:
        return Destination(f"{self._prefix}.{slug(lane.queue)}.{lane.track}", "lane")

    def dead(self, queue: str) -> Destination:
        name = f"{self._prefix}.{slug(queue)}.dead"
        return Destination(name, copy_to=f"{name}-view")

    def roster(self, topic: str) -> str:
        """Nothing is published to this queue. Each member consumes it, and so can be counted."""
        return f"{self._prefix}.roster.{topic}"

    def lock(self, name: str) -> str:
        return f"{self._prefix}.lock.{slug(name)}"

    def private_queue(self) -> str:
        return f"{self._prefix}.listener.{secrets.token_hex(8)}"

    def temporary_listing(self) -> str:
        return f"{self._prefix}.{secrets.token_hex(8)}.spare-view"

    def delay_level(self, level: int) -> str:
        """The name of both the level's exchange and its queue. Level -1 is `due`."""
        return f"{self._prefix}.delay-{level:02}" if level >= 0 else self.due

    def delay_listing(self, level: int) -> str:
        """Has the copies of the messages that begin at a level, which expire nearly in order."""
        return f"{self.delay_level(level)}-view"

    def task(self, message: Outgoing) -> Publication:
        to = self.lane(message.lane)
        if not message.delay:
            return Publication(to, message.body)
        ticks = min(math.ceil(message.delay * 1000 / TICK_MS), 2**DELAY_LEVELS - 1)
        levels = ticks.bit_length()
        headers = {name: True for name, level in _WAIT_HEADERS.items() if ticks >> level & 1}
        first, listing = self.delay_level(levels - 1), self.delay_listing(levels - 1)
        to = to._replace(exchange=first, delay_levels=levels, copy_to=listing)
        return Publication(to, message.body, headers)

    def unserved_delay(self, headers: dict[str, Any], body: bytes) -> float:
        """Return the seconds for which a delivered message should have waited, and did not."""
        if not (levels := levels_in(headers)):
            return 0
        history = headers.get("x-death")
        stops = history if isinstance(history, list) else []
        left = {stop.get("queue"): stop.get("reason") for stop in stops if isinstance(stop, dict)}
        unserved = sum(wait_at(n) for n in levels if left.get(self.delay_level(n)) != "expired")
        # The server does not say how long a message had waited when a delivery limit pushed it on.
        if "delivery_limit" in left.values() and (eta := eta_of(body)):
            return max(0, min(unserved, eta - time.time()))
        return unserved


def levels_in(headers: dict[str, Any]) -> list[int]:
    return [_WAIT_HEADERS[name] for name in headers if name in _WAIT_HEADERS]


def wait_at(level: int) -> float:
    return (TICK_MS << level) / 1000


def eta_of(body: bytes) -> float | None:
    with contextlib.suppress(Undecodable):
        return decode(body).eta
    return None
