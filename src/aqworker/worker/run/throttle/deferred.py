"""What a worker remembers of the jobs that its throttle has sent back to the broker."""

import bisect
import math
from typing import NamedTuple

from aqworker.formats.message import Message
from aqworker.worker.run.throttle.ranks import Rank

HORIZON = 10.0
"""The jobs at the front come back at least this often, so that a new limit soon reaches them."""
GRACE = 1.5
"""How much later than its neighbours a delayed message may arrive."""
MOST_REMEMBERED = 50_000

_FRONT = 500
_CROWD_SPACING = (0.005, 0.025)
_LATE = 1.0
_SWEEP_INTERVAL = 1.0
_MISSES_AFTER_PURGE = 100


class Place(NamedTuple):
    rank: Rank
    job: int
    due: float


class DeferredJobs:
    """A job is *missed* if it does not come back: another worker has it, or it was purged.

    Lateness does not show that, since a job comes back behind whatever else is in its queue. It is
    missed only once a message has arrived that became ready after it. Times are the loop's.
    """

    def __init__(self) -> None:
        self._places: list[Place] = []
        self._by_job: dict[int, Place] = {}
        self._read_until: dict[int, float] = {}  # by level, since each priority has its own lane
        self._next_sweep = self._next_in_crowd = 0.0
        self._share_missed = 0.0
        self._misses_in_a_row = 0
        self._arrived_at = self._reading_until = -math.inf
        self._read_time = 0.0
        """About how long the worker takes to fetch and defer one job of a backlog."""
        self.lag = 0.0
        """About how long after their due times the jobs come back. At most HORIZON."""

    def __len__(self) -> int:
        return len(self._places)

    @property
    def are_shared(self) -> bool:
        """Whether so many are missed that other workers must be taking them."""
        return self._share_missed > 0.2

    def is_reading_backlog(self, now: float) -> bool:
        """If so, a job that is deferred comes back only after all of that backlog."""
        return now < self._reading_until

    def awaited(self, now: float) -> Place | None:
        """Return the job that others have to wait for, if they rank behind it."""
        if not self._places or self.are_shared or self._places[0].due > now + HORIZON:
            return None
        return self._places[0]

    def count_ahead(self, rank: Rank) -> int:
        return bisect.bisect_left(self._places, (rank,))

    def add(self, message: Message, rank: Rank, position: int, latest: float, now: float) -> float:
        """Remember a job, and return its delay, which is at most `latest`."""
        delay = self._delay(position, latest, now)
        self._take(job := _job_of(message))
        self._by_job[job] = place = Place(rank, job, now + delay)
        bisect.insort(self._places, place)
        if len(self._places) > MOST_REMEMBERED:
            del self._by_job[self._places.pop().job]
        return delay

    def on_arrival(self, message: Message, waited: float, now: float) -> Rank | None:
        """Take note of any message of the task, and return its rank if it was deferred here."""
        self._note_pace(message, waited, now)
        if not self._places:
            self._share_missed = self.lag = self._next_in_crowd = self._misses_in_a_row = 0
            return None
        if place := self._take(_job_of(message)):
            waited = max(0, now - place.due)
            self.lag += (min(waited, HORIZON) - self.lag) / 10
            self._share_missed *= 0.9
        for level in range(-9, 1 - message.priority):  # the more urgent lanes are emptied first
            self._read_until[level] = max(self._read_until.get(level, 0), now - waited)
        self._drop_missed(now)
        if message.turn:
            self._misses_in_a_row = 0
        elif self._misses_in_a_row > _MISSES_AFTER_PURGE:  # no worker's deferred jobs come back
            self._places.clear()
            self._by_job.clear()
        return place.rank if place else None

    def forget(self, message: Message) -> None:
        self._take(_job_of(message))

    def _note_pace(self, message: Message, waited: float, now: float) -> None:
        if waited > _LATE or not message.turn:
            self._reading_until = now + _LATE
        if waited > _LATE and now - self._arrived_at < _LATE:
            self._read_time += (now - self._arrived_at - self._read_time) / 50
        self._arrived_at = now

    def _delay(self, position: int, latest: float, now: float) -> float:
        """Behind the front, jobs come back one by one. So however many wait, the broker sees a
        bounded trickle, which is slow enough for the worker to keep up with.
        """
        if position < _FRONT:
            return min(latest, HORIZON / 2 * (1 + position / _FRONT))
        delay = max(self._next_in_crowd - now, HORIZON)
        if delay < latest:
            least, most = _CROWD_SPACING
            self._next_in_crowd = now + delay + min(max(least, 4 * self._read_time), most)
        return min(delay, latest)

    def _take(self, job: int) -> Place | None:
        if place := self._by_job.pop(job, None):
            del self._places[self.count_ahead(place.rank)]
        return place

    def _drop_missed(self, now: float) -> None:
        places, before = self._places, len(self._places)
        if now >= self._next_sweep:
            self._next_sweep = now + _SWEEP_INTERVAL
            for place in [place for place in places if self._is_missed(place)]:
                self._take(place.job)
        while places and self._is_missed(places[0]):
            self._take(places[0].job)
        missed = before - len(places)
        self._misses_in_a_row += missed
        self._share_missed = 1 - (1 - self._share_missed) * 0.9**missed

    def _is_missed(self, place: Place) -> bool:
        return place.due + GRACE < self._read_until.get(place.rank.level, -math.inf)


def _job_of(message: Message) -> int:
    return hash((message.id, message.token))
