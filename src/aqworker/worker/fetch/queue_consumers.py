"""Fetching from the broker: from which queues and how far ahead, both of which can change."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from aqworker.client import lanes
from aqworker.config.settings import Settings
from aqworker.drivers.broker import Binding, Broker, Budget, Lane
from aqworker.errors import InvalidArgument
from aqworker.runtime.outages import Outages
from aqworker.runtime.supervisor import Supervisor
from aqworker.runtime.timing import stop
from aqworker.worker.fetch.fetcher import Fetcher
from aqworker.worker.fetch.pauses import Pauses
from aqworker.worker.fetch.triage import Triage
from aqworker.worker.run.held_runs import HeldRuns
from aqworker.worker.run.outcomes import Interrupted
from aqworker.worker.run.runs import Run

logger = logging.getLogger("aqworker")


@dataclass
class QueueConsumers:
    """A consumer for each track. A change stops its fetching, reassigns it and starts again."""

    broker: Broker
    settings: Settings
    held_runs: HeldRuns
    pauses: Pauses
    triage: Triage
    check_queue: Callable[[str], None]
    outages: Outages
    supervisor: Supervisor

    def __post_init__(self) -> None:
        self.queues: list[str] = []
        """The queues that the worker has been told to consume, whether or not they are paused."""
        self.paused: list[str] = []
        """Those of them that are paused."""
        self.bindings: dict[str, Binding] = {}
        self._fetchers = {track: self._new_fetcher(track) for track in lanes.TRACKS}
        self._windows = {track: each.window for track, each in self._fetchers.items()}
        self._fetching: dict[str, asyncio.Task[NoReturn]] = {}
        self._changing = asyncio.Lock()
        self._closed = self._suspended = False
        self._held_off: frozenset[str] = frozenset()
        self.stopped_at: float | None = None
        """When the worker began to shut down, by the monotonic clock."""
        self.pauses.on_change = self._on_pauses

    @property
    def is_closed(self) -> bool:
        return self._closed

    def consumed(self) -> list[str]:
        """Return the queues, or none during a shutdown. May be called from any thread."""
        return [] if self._closed else list(self.queues)

    def window(self, track: str) -> int:
        """Return the usual size of a track's window."""
        return self._windows[track].size

    def width(self, track: str) -> int:
        """Return its present size, which is larger while the track's tasks are short."""
        return self._windows[track].width

    def room(self, track: str) -> int:
        """Return how many more deliveries a track's window takes now, up to its usual size."""
        return min(self._windows[track].room(), self.window(track))

    async def until_room(self, track: str) -> None:
        await self._windows[track].until_room()

    def pause_states(self) -> dict[str, bool]:
        """Say for each queue whether it is paused. May be called from any thread."""
        return {queue: queue in self.paused for queue in self.queues}

    def unresponsive_for(self) -> float:
        """How long a fetch has given no sign of life. May be called from any thread."""
        now, fetching = time.monotonic(), [(f, f.fetching_since) for f in self._fetchers.values()]
        return max((now - max(at, f.consumer.looked_at) for f, at in fetching if at), default=0)

    def set_window(self, track: str, window: int) -> None:
        if window != self._windows[track].size:
            self._windows[track].size = window
            self._restart_if_fetching(track)

    def fix_windows(self) -> None:
        """From now on, keep every window at its usual size."""
        for fetcher in self._fetchers.values():
            fetcher.stop_adapting()

    def suspend(self, suspended: bool) -> None:
        """Fetch nothing for now, and give back what has not begun."""
        if suspended != self._suspended and not self._closed:
            self._suspended = suspended
            self._reassign()

    def hold_off(self, queues: frozenset[str]) -> None:
        """Like `suspend`, for these queues only."""
        self._held_off = queues
        if not self._closed:
            self._reassign()

    async def add_queues(self, queues: Sequence[str]) -> None:
        await self._set_queues(lambda current: [*current, *queues])

    async def remove_queues(self, queues: Sequence[str]) -> None:
        await self._set_queues(lambda current: [each for each in current if each not in queues])

    async def bind(self, queue: str, binding: Binding) -> None:
        await self.broker.bind(Lane(queue, lanes.INLINE), binding)
        self.bindings[queue] = binding

    async def stop(self) -> None:
        """Fetch no more. If the broker is down, it takes the prefetch back after the exit."""
        self._closed, self.stopped_at = True, time.monotonic()
        self.fix_windows()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.broker_connection_timeout):
                await stop(*self._fetching.values())
                async with self._changing:
                    self.held_runs.close()
                    await self._stop_fetchers()
                    assignments = (f.consumer.assign([], 0) for f in self._fetchers.values())
                    await asyncio.gather(*assignments, return_exceptions=True)

    async def close(self) -> None:
        self._closed = True
        self.fix_windows()
        await self._stop_fetchers()
        await asyncio.gather(*(each.consumer.close() for each in self._fetchers.values()))

    async def _set_queues(self, change: Callable[[list[str]], Sequence[str]]) -> None:
        """If the broker refuses, the queues stay as they were."""
        async with self._changing:
            if self._closed:
                raise InvalidArgument("the worker is shutting down")
            queues = list(dict.fromkeys(change(self.queues)))
            if queues == self.queues and self._fetching:
                return
            await self._stop_fetchers()
            assigned = False
            try:
                await self._assign_all(queues)
                self.queues, assigned = queues, True
                self._accept_open_queues()
            finally:
                for track in self._windows if not self._closed else ():
                    self._restart(track, assigned)

    def _on_pauses(self) -> None:
        if self._paused_now() != self.paused and not self._closed:
            self._reassign()

    def _paused_now(self) -> list[str]:
        return [queue for queue in self.queues if queue in self.pauses.queues]

    def _open_among(self, queues: list[str]) -> list[str]:
        """Return the queues whose tasks may start now."""
        shut = self.pauses.queues | self._held_off
        return [] if self._suspended else [queue for queue in queues if queue not in shut]

    def _reassign(self) -> None:
        """Nothing starts from a closed queue once this returns, though the broker learns later."""
        self._accept_open_queues()
        for track in list(self._fetching):
            self._restart(track, assigned=False)

    def _accept_open_queues(self) -> None:
        before, self.paused = self.paused, self._paused_now()
        for queue in self.queues:
            if queue in self.paused and queue not in before:
                logger.warning("the queue %r is paused, so none of its tasks will start", queue)
            elif queue in before and queue not in self.paused:
                logger.warning("the queue %r is resumed", queue)
        self.held_runs.accept_only(frozenset(self._open_among(self.queues)))

    def _new_fetcher(self, track: str) -> Fetcher:
        size = self.settings.worker_prefetch_bytes
        if track == lanes.SUSPECT:  # halved, since a suspect's message is copied into its child too
            size = max(1, size // 2)
        consumer = self.broker.consume(functools.partial(self._on_lost, track))
        multiplier = self.settings.worker_prefetch_multiplier
        consumer.budget = Budget(size, has_slack=multiplier != 1)
        restart = functools.partial(self._restart_if_fetching, track)
        # RabbitMQ narrows a window only by cancelling its consumer, and then counts a redelivery
        # for each message that was on its way. That would read as a crash.
        adapts = multiplier is None and track != lanes.SUSPECT and not consumer.pushes
        return Fetcher(track, consumer, self.triage, self.held_runs, self.outages, restart, adapts)

    async def _stop_fetchers(self) -> None:
        fetchers, self._fetching = self._fetching, {}
        await stop(*fetchers.values())

    async def _assign_all(self, queues: list[str]) -> None:
        """A window, a pause or the suspension may change meanwhile, and even change back."""

        def terms(track: str) -> tuple[int, list[str]]:
            return self.window(track), self._open_among(queues)

        assigned: dict[str, tuple[int, list[str]]] = {}
        while stale := [track for track in self._windows if assigned.get(track) != terms(track)]:
            assigned[stale[0]] = terms(stale[0])
            await self._assign(stale[0], queues)

    def _assign(self, track: str, queues: list[str]) -> Awaitable[None]:
        window = self.window(track)
        levels, queues = self.settings._priority_range, self._open_among(queues)
        wanted = [lane for queue in queues for lane in lanes.of_track(queue, track, levels(queue))]
        return self._fetchers[track].consumer.assign(wanted, window)

    def _restart_if_fetching(self, track: str) -> None:
        if track in self._fetching and not self._closed:
            self._restart(track, assigned=False)

    def _restart(self, track: str, assigned: bool) -> None:
        previous = self._fetching.get(track)
        if previous is not None:
            previous.cancel()

        async def keep_fetching() -> NoReturn:
            await stop(previous)
            if not assigned:
                await self.outages.retry_until_available(lambda: self._assign(track, self.queues))
            await self._fetchers[track].run()

        self._fetching[track] = self.supervisor.spawn(keep_fetching())

    def _on_lost(self, track: str) -> None:
        """The broker has taken a track's messages back, and will deliver them again."""

        def lost(run: Run) -> bool:
            return run.reservation.window is window and not run.reservation.marked

        window = self._windows[track]
        self.held_runs.give_back(lost)
        self._fetchers[track].narrow()
        if self.settings.worker_cancel_long_running_tasks_on_connection_loss:
            self.held_runs.cancel(lambda run: lost(run) and run.task.stoppable, Interrupted())
        if not self.settings.worker_enable_prefetch_count_reduction:
            for run in filter(lost, self.held_runs.running()):
                window.discount(run.reservation)
