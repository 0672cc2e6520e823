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
from aqworker.drivers.broker import Binding, Broker, Budget, Consumer, Delivery, Lane
from aqworker.errors import InvalidArgument
from aqworker.runtime.batching import MAX_BYTES
from aqworker.runtime.outages import Outages
from aqworker.runtime.supervisor import Supervisor
from aqworker.runtime.timing import stop
from aqworker.worker.fetch.pauses import Pauses
from aqworker.worker.reservations import PrefetchWindow, Reservation
from aqworker.worker.run.held_runs import HeldRuns
from aqworker.worker.run.outcomes import Interrupted
from aqworker.worker.run.runs import Run

logger = logging.getLogger("aqworker")


class _BrokerWindow(PrefetchWindow):
    consumer: Consumer


@dataclass
class QueueConsumers:
    """A consumer for each track. A change stops its fetching, reassigns it and starts again."""

    broker: Broker
    settings: Settings
    held_runs: HeldRuns
    pauses: Pauses
    admit: Callable[[Reservation], None]
    check_queue: Callable[[str], None]
    outages: Outages
    supervisor: Supervisor

    def __post_init__(self) -> None:
        self.queues: list[str] = []
        """The queues that the worker has been told to consume, whether or not they are paused."""
        self.paused: list[str] = []
        """Those of them that are paused."""
        self.bindings: dict[str, Binding] = {}
        self._windows = {track: self._new_window(track) for track in lanes.TRACKS}
        self._fetching_since: dict[_BrokerWindow, float] = {}
        self._fetchers: dict[str, asyncio.Task[NoReturn]] = {}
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
        return self._windows[track].size

    def room(self, track: str) -> int:
        """Return how many more deliveries a track's window takes now."""
        return self._windows[track].room()

    async def until_room(self, track: str) -> None:
        await self._windows[track].until_room()

    def pause_states(self) -> dict[str, bool]:
        """Say for each queue whether it is paused. May be called from any thread."""
        return {queue: queue in self.paused for queue in self.queues}

    def unresponsive_for(self) -> float:
        """How long a fetch has given no sign of life. May be called from any thread."""
        now, fetching = time.monotonic(), list(self._fetching_since.items())
        return max((now - max(at, each.consumer.looked_at) for each, at in fetching), default=0)

    def set_window(self, track: str, window: int) -> None:
        if window != self._windows[track].size:
            self._windows[track].size = window
            if track in self._fetchers and not self._closed:
                self._restart(track, assigned=False)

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
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.broker_connection_timeout):
                await stop(*self._fetchers.values())
                async with self._changing:
                    self.held_runs.close()
                    await self._stop_fetchers()
                    assignments = (each.consumer.assign([], 0) for each in self._windows.values())
                    await asyncio.gather(*assignments, return_exceptions=True)

    async def close(self) -> None:
        self._closed = True
        await self._stop_fetchers()
        await asyncio.gather(*(each.consumer.close() for each in self._windows.values()))

    async def _set_queues(self, change: Callable[[list[str]], Sequence[str]]) -> None:
        """If the broker refuses, the queues stay as they were."""
        async with self._changing:
            if self._closed:
                raise InvalidArgument("the worker is shutting down")
            queues = list(dict.fromkeys(change(self.queues)))
            if queues == self.queues and self._fetchers:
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
        for track in list(self._fetchers):
            self._restart(track, assigned=False)

    def _accept_open_queues(self) -> None:
        before, self.paused = self.paused, self._paused_now()
        for queue in self.queues:
            if queue in self.paused and queue not in before:
                logger.warning("the queue %r is paused, so none of its tasks will start", queue)
            elif queue in before and queue not in self.paused:
                logger.warning("the queue %r is resumed", queue)
        self.held_runs.accept_only(frozenset(self._open_among(self.queues)))

    def _new_window(self, track: str) -> _BrokerWindow:
        size = self.settings.worker_prefetch_bytes
        if track == lanes.SUSPECT:  # halved, since a suspect's message is copied into its child too
            size = max(1, size // 2)
        consumer = self.broker.consume(functools.partial(self._on_lost, track))
        consumer.budget = Budget(size, has_slack=self.settings.worker_prefetch_multiplier > 1)
        return _BrokerWindow(track, consumer)

    async def _stop_fetchers(self) -> None:
        fetchers, self._fetchers = self._fetchers, {}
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
        return self._windows[track].consumer.assign(wanted, window)

    def _restart(self, track: str, assigned: bool) -> None:
        previous = self._fetchers.get(track)
        if previous is not None:
            previous.cancel()

        async def keep_fetching() -> NoReturn:
            await stop(previous)
            if not assigned:
                await self.outages.retry_until_available(lambda: self._assign(track, self.queues))
            while True:
                await self._fetch_and_admit(self._windows[track])

        self._fetchers[track] = self.supervisor.spawn(keep_fetching())

    async def _fetch_and_admit(self, window: _BrokerWindow) -> None:
        async def fetch() -> list[Delivery]:
            self._fetching_since[window] = time.monotonic()
            try:
                return await window.consumer.fetch(room, min(max(1, window.bytes_left), MAX_BYTES))
            finally:
                del self._fetching_since[window]

        room = await window.until_room()
        for reservation in window.reserve(await self.outages.retry_until_available(fetch)):
            self.admit(reservation)

    def _on_lost(self, track: str) -> None:
        """The broker has taken a track's messages back, and will deliver them again."""

        def lost(run: Run) -> bool:
            return run.reservation.window is window and not run.reservation.marked

        window = self._windows[track]
        self.held_runs.give_back(lost)
        if self.settings.worker_cancel_long_running_tasks_on_connection_loss:
            self.held_runs.cancel(lambda run: lost(run) and run.task.stoppable, Interrupted())
        if not self.settings.worker_enable_prefetch_count_reduction:
            for run in filter(lost, self.held_runs.running()):
                window.discount(run.reservation)
