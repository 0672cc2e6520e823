"""What waits in a queue, and why. The servers and the workers each know a part of that."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from aqworker.control.shapes import Overview
from aqworker.queues import QueueStats

Cause = Literal["pause", "no_worker", "limit", "rate_limit", "order"]
CAUSES: tuple[Cause, ...] = get_args(Cause)


@dataclass(frozen=True, slots=True)
class Backlog:
    backlog: int
    """Tasks that are due and have not started, wherever they wait."""
    held_back: dict[Cause, int]
    """How many of those wait for something other than a free slot, by what that is."""
    oldest_age: float | None
    """The longest that one of them has been due, in seconds. None if nothing tells."""
    age_is_lower_bound: bool
    prefetched: int
    """Those of the backlog that workers hold. A purge leaves them."""
    running: int
    later: int | None
    """Tasks that are not due yet. None if the broker cannot count them."""


def backlog_of(
    queue: str,
    stats: QueueStats,
    workers: Iterable[Overview],
    is_consumed: bool,
    untouched_for: float = 0,
) -> Backlog:
    """`untouched_for` is how long the queue is known to have had tasks that nobody took."""
    loads = [load for each in workers if (load := each.get("by_queue", {}).get(queue))]
    throttled = sum(load["throttled"] for load in loads)
    prefetched = throttled + sum(load["prefetched"] for load in loads)
    deferred, behind, later = sum(load["deferred"] for load in loads), stats.behind or 0, None
    if stats.delayed is not None:
        deferred = min(deferred, stats.delayed - behind)  # workers do not hear of a purge
        later = stats.delayed - behind - deferred
    backlog = stats.ready + behind + deferred + prefetched

    held_back: dict[Cause, int]
    if stats.paused or not is_consumed:
        held_back = {"pause" if stats.paused else "no_worker": backlog}
    else:
        held_back = {
            "limit": stats.limited or 0,
            "rate_limit": throttled + deferred,
            "order": behind,
        }

    in_workers = [load["oldest_age"] for load in loads if prefetched or deferred]
    age = max([stats.oldest_age or 0, *in_workers])
    if is_lower_bound := stats.oldest_age is None:
        age = max(age, untouched_for)
    return Backlog(
        backlog,
        {cause: count for cause, count in held_back.items() if count},
        None if is_lower_bound and not age else age,
        is_lower_bound and age > 0,
        prefetched,
        sum(load["running"] for load in loads),
        later,
    )
