"""How many messages the worker can start soon. The rest stay in Celery's queues, and count there.

A job goes through aqworker's broker, so the room on a track is what its prefetch window has left,
less the jobs that wait in that broker. Which track a message needs shows only once it is taken. So
a queue needs room on every track, unless it has sent nothing to that track for a while.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from aqworker.client import lanes
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.integrations.celery.intake.conversion import NewJob
from aqworker.runtime.timing import spawn, stop, together
from aqworker.worker.fetch.queue_consumers import QueueConsumers
from aqworker.worker.run.held_runs import HeldRuns

_MAX_QUOTA = 200
_MAX_OVERDRAFT = 32
"""The most jobs by which a queue can overfill a track that it had seemed not to use."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1


@dataclass
class _QueueLoad:
    """One queue's jobs. A count is an upper bound, until it matters and a server is asked."""

    waiting: Counter[str] = field(default_factory=Counter)
    """On each track, those that no worker has fetched."""
    overdraft: dict[str, float] = field(default_factory=lambda: dict.fromkeys(lanes.TRACKS, 1))
    """By how many jobs it may overfill each track. That grows while it sends the track none."""
    has_limit: bool = False
    limited: int = 0
    """Those that wait in the store for their task's Limit."""
    slowed_track: str | None = None
    """The track of the last job whose task has a Limit or a `rate_limit`."""


@dataclass
class Backpressure:
    backend: Backend
    settings: Settings
    consumers: QueueConsumers
    held_runs: HeldRuns

    def __post_init__(self) -> None:
        self._loads: dict[str, _QueueLoad] = defaultdict(_QueueLoad)
        self._pause = _FIRST_PAUSE

    def is_open(self, queue: str) -> bool:
        """Whether the worker consumes one of its own queues, and that is not paused."""
        return queue in self.held_runs.accepted_queues

    def count(self, jobs: Iterable[NewJob]) -> None:
        """Note jobs that have been handed over. One that is delayed takes no room."""
        self._pause = _FIRST_PAUSE
        for job in jobs:
            load = self._loads[job.lane.queue]
            for track, overdraft in load.overdraft.items():
                load.overdraft[track] = min(overdraft + 0.5, _MAX_OVERDRAFT)
            if job.message.eta is None:
                load.waiting[job.track] += 1
                load.overdraft[job.track] = 0
                if job.task and (job.task.spec.limit or job.task.spec.rate_limit):
                    load.has_limit |= bool(job.task.spec.limit)
                    load.slowed_track = job.track

    async def quotas(self, queues: Iterable[str]) -> Mapping[str, int]:
        """Return how many jobs each of the worker's own queues has room for."""
        loads = {queue: self._loads[queue] for queue in queues}
        await self._recount(loads)
        free = {
            track: self.consumers.room(track) - sum(each.waiting[track] for each in loads.values())
            for track in self._tracks
        }

        def quota(queue: str, load: _QueueLoad) -> int:
            # One queue's excess on a track is not held against another queue.
            bounds = [max(free[t], -load.waiting[t]) + int(load.overdraft[t]) for t in free]
            if load.slowed_track:
                deferred = self.held_runs.deferrals.by_queue().get(queue)
                slowed = load.limited + (deferred.count if deferred else 0)
                bounds.append(self.consumers.window(load.slowed_track) - slowed)
            return max(0, min(_MAX_QUOTA, *bounds))

        return {queue: quota(queue, load) for queue, load in loads.items()}

    async def until_changed(self) -> None:
        """Wait until there may be more room. Nothing tells when other workers take waiting jobs."""
        full = [track for track in self._tracks if not self.consumers.room(track)]
        waits = [spawn(self.consumers.until_room(track)) for track in full]
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        timer = spawn(asyncio.sleep(pause))
        try:
            await asyncio.wait([*waits, timer], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await stop(*waits, timer)

    @property
    def _tracks(self) -> set[str]:
        return self.held_runs.tasks.tracks | {lanes.INLINE}

    async def _recount(self, loads: Mapping[str, _QueueLoad]) -> None:
        async def in_broker(queue: str, track: str) -> None:
            parts = lanes.of_track(queue, track, self.settings._priority_range(queue))
            depth = await self.backend.broker.depth(queue, [lane.track for lane in parts])
            loads[queue].waiting[track] = depth.ready

        async def in_store(queue: str) -> None:
            loads[queue].limited = (await self.backend.store.waitlists.count(queue)).ready

        counts = []
        for track in self._tracks:
            if 2 * sum(each.waiting[track] for each in loads.values()) >= self.consumers.room(
                track
            ):
                counts += [in_broker(q, track) for q, each in loads.items() if each.waiting[track]]
        await together(counts)
        # Afterwards, since these jobs come to the store by way of the broker.
        await together([in_store(queue) for queue, load in loads.items() if load.has_limit])
