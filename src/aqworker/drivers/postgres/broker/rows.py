"""Messages as the broker's SQL functions take them."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from aqworker.drivers.broker import PAGE, PAGE_BYTES, Lane, Outgoing
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.postgres.names import escaped

T = TypeVar("T")


def lane_columns(lanes: Sequence[Lane]) -> tuple[list[str], list[str]]:
    return [escaped(lane.queue) for lane in lanes], [lane.track for lane in lanes]


def columns(messages: Sequence[Outgoing]) -> tuple[list[str], list[str], list[float], list[bytes]]:
    """Return the arrays that `aqworker.publish` takes."""
    queues, tracks, delays, bodies = [], [], [], []
    for message in messages:
        queues.append(escaped(message.lane.queue))
        tracks.append(message.lane.track)
        delays.append(message.delay)
        bodies.append(message.body)
    return queues, tracks, delays, bodies


@functools.lru_cache(1024)
def bell(lane: Lane) -> str:
    """Return the topic that is rung when a lane gets a message."""
    return f"lane:{lane.track}:{escaped(lane.queue)}"


def ring(connection: PostgresConnection, lanes: Iterable[Lane]) -> None:
    for lane in set(lanes):
        connection.ring(bell(lane))


def pages(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """A page ends at PAGE items, or at the one that takes it past PAGE_BYTES."""
    page: list[T] = []
    size = 0
    for item in items:
        page.append(item)
        if (size := size + size_of(item)) >= PAGE_BYTES or len(page) == PAGE:
            yield page
            page, size = [], 0
    if page:
        yield page
