"""The queues, as the monitor last counted them, and each one's past."""

import asyncio
import time
from itertools import islice

from aqworker.app import App
from aqworker.monitor.backlogs import Backlog, backlog_of
from aqworker.monitor.depths import DepthHistory
from aqworker.monitor.workers import Node, Workers
from aqworker.queues import QueueStats
from aqworker.runtime.timing import mark_retrieved, spawn, stop

MAX_HISTORIES = 500

_MAX_REMEMBERED = 200
_REST_FACTOR, _LONGEST_REST = 4, 12.0
"""A count may read every keyed job, so after a slow one the server is left to the workers."""


class WatchedQueues:
    def __init__(self, app: App, workers: Workers) -> None:
        self._app = app
        self._workers = workers
        self.stats: dict[str, QueueStats] = {}
        self.backlogs: dict[str, Backlog] = {}
        """For the same queues as `stats`, with what the workers know."""
        self.histories: dict[str, DepthHistory] = {}
        self.purges: dict[str, asyncio.Task[int]] = {}
        """The latest purge of each queue, which goes on whether or not anyone waits for it."""
        self._untouched_since: dict[str, float] = {}
        self._rests_until = 0.0

    @property
    def is_resting(self) -> bool:
        """Whether the last count took so long that a routine poll should do without another."""
        return time.monotonic() < self._rests_until

    async def count(self) -> None:
        began = time.monotonic()
        # RabbitMQ lists no queues, and one that has lost its workers must stay listed.
        consumed = [queue for node in self._workers.nodes() for queue in node.queues]
        held = [q for each in self._workers.overviews.values() for q in each.get("by_queue", ())]
        remembered = islice(self.stats, _MAX_REMEMBERED)
        names = sorted({*await self._app.queues.names(), *consumed, *held, *remembered})
        self._take(await self._app.queues.stats(*names))
        ended = time.monotonic()
        self._rests_until = ended + min(_LONGEST_REST, _REST_FACTOR * (ended - began))

    async def find(self, queue: str) -> bool:
        """Say whether a queue exists. One that the broker cannot list is watched from now on."""
        if queue not in self.stats:
            stats = (await self._app.queues.stats(queue))[queue]
            if stats.ready or stats.dead:
                self._take(self.stats | {queue: stats})
        return queue in self.stats

    def consumers(self, queue: str) -> list[Node]:
        """Return the workers that consume a queue, or still hold some of its tasks."""
        return [
            node
            for node in self._workers.nodes()
            if queue in node.queues
            or (node.is_alive and node.overview and queue in node.overview.get("by_queue", ()))
        ]

    def held_by_silent(self, queue: str) -> int:
        """Count the tasks that are out with workers which have never told what they hold."""
        if all(node.overview or not node.is_alive for node in self._workers.nodes()):
            return 0
        told = self.backlogs[queue]
        return max(0, (self.stats[queue].unacked or 0) - told.running - told.prefetched)

    def start_purge(self, queue: str) -> asyncio.Task[int]:
        """Return the purge of a queue that is under way, or else a new one."""
        if queue not in self.purges or self.purges[queue].done():
            self.purges[queue] = spawn(self._app.queues.purge(queue))
            self.purges[queue].add_done_callback(mark_retrieved)
        return self.purges[queue]

    async def close(self) -> None:
        await stop(*self.purges.values())

    def _take(self, counted: dict[str, QueueStats]) -> None:
        now, nodes = time.time(), [node for node in self._workers.nodes() if node.is_alive]
        overviews = [node.overview for node in nodes if node.overview]
        consumed = {queue for node in nodes if node.status == "running" for queue in node.queues}
        # While nothing takes a queue's tasks, its oldest is at least as old as that standstill.
        self._untouched_since = {
            queue: self._untouched_since.get(queue, now)
            for queue, stats in counted.items()
            if (stats.paused or queue not in consumed)
            and stats.ready >= max(1, self.stats.get(queue, stats).ready)
        }
        self.stats, self.backlogs = counted, {}
        self.histories = {queue: each for queue, each in self.histories.items() if queue in counted}
        self.purges = {
            q: each for q, each in self.purges.items() if q in counted or not each.done()
        }
        for queue, stats in counted.items():
            untouched_for = now - self._untouched_since.get(queue, now)
            backlog = backlog_of(queue, stats, overviews, queue in consumed, untouched_for)
            self.backlogs[queue] = backlog
            if queue in self.histories or len(self.histories) < MAX_HISTORIES:
                history = self.histories.setdefault(queue, DepthHistory())
                history.add(now, backlog.backlog, backlog.oldest_age)
