"""How a queue is split into lanes, which are the physical queues on the server.

A lane's track says which kind of task waits in it.
"""

import functools

from aqworker.drivers.broker import Lane

INLINE = "inline"
"""Coroutines and thread tasks, and whatever is sent by name alone."""

POOL = "pool"
"""Tasks for the process pool. A backlog of them delays no coroutine."""

SUSPECT = "suspect"
"""Possible poison messages: tasks that were in two workers that died."""

TRACKS = (INLINE, POOL, SUSPECT)


@functools.lru_cache(maxsize=4096)
def lane(queue: str, track: str, priority: int = 0) -> Lane:
    """Each priority other than 0 is a further lane, on every track but that of the suspects."""
    if not priority or track == SUSPECT:
        return Lane(queue, track)
    return Lane(queue, f"{track}-{priority}" if priority > 0 else f"{track}-low-{-priority}")


def of_track(queue: str, track: str, priorities: range) -> list[Lane]:
    """Return a queue's lanes on one track, the most urgent first."""
    return list(dict.fromkeys(lane(queue, track, level) for level in reversed(priorities)))


def of_queue(queue: str, priorities: range) -> list[Lane]:
    return [each for track in TRACKS for each in of_track(queue, track, priorities)]
