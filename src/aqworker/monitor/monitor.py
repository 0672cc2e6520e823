"""Watching a cluster: its events, and regular polls of its workers and queues."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn, Self

from aqworker.app import App
from aqworker.errors import AqworkerError
from aqworker.events import State, Subscription
from aqworker.events.views import TaskEvent, read_task_event
from aqworker.formats.event_batch import Event
from aqworker.monitor.actions.ongoing import OngoingActions
from aqworker.monitor.jobs import JobFinder
from aqworker.monitor.queues import WatchedQueues
from aqworker.monitor.rates import Rates
from aqworker.monitor.workers import Workers
from aqworker.runtime.timing import spawn, stop, wait_for_event

POLL_INTERVAL = 2.0

_DROPS_SHOWN_FOR = 120.0


class Monitor:
    """While open, keeps task events on and its state current. It reconnects after outages."""

    def __init__(self, app: App, on_task: Callable[[TaskEvent], None] | None = None) -> None:
        self.app = app
        self.state = State()
        self.rates = Rates()
        self.workers = Workers(app)
        self.queues = WatchedQueues(app, self.workers)
        self.jobs = JobFinder(app, self.state, self.workers, lambda: self.problem is not None)
        self.ongoing = OngoingActions()
        self._on_task = on_task
        self._events: Subscription | None = None
        self._failures: dict[str, AqworkerError] = {}
        self._drop_counts: dict[str, int] = {}
        self._dropped_at = 0.0
        self.dropped = 0
        """How many events this monitor or the workers have dropped lately."""
        self._first_try = asyncio.Event()
        self._outdated = asyncio.Event()
        self._refreshing = asyncio.Lock()
        self._services: list[asyncio.Task[NoReturn]] = []

    async def __aenter__(self) -> Self:
        """Return after the first poll, even if the broker is down."""
        self._services = [spawn(self._listen()), spawn(self._sample())]
        try:
            await self._first_try.wait()
            await self.refresh()
        except BaseException:
            await self.__aexit__()
            raise
        self._services.append(spawn(self._poll()))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await stop(*self._services)
        await self.queues.close()
        await self.ongoing.close()

    @property
    def problem(self) -> AqworkerError | None:
        """The error that keeps the state from being current, if there is one."""
        return (self._events and self._events.error) or next(iter(self._failures.values()), None)

    async def refresh(self, is_routine: bool = False) -> None:
        async with self._refreshing:
            try:
                await self.workers.ask(POLL_INTERVAL)
                self.jobs.catch_up()
                if not (is_routine and self.queues.is_resting):
                    await self.queues.count()
            except AqworkerError as error:
                self._failures["asking"] = error
            else:
                self._failures.pop("asking", None)

    async def _poll(self) -> NoReturn:
        while True:
            await wait_for_event(self._outdated, POLL_INTERVAL)
            is_routine = not self._outdated.is_set()
            self._outdated.clear()
            await self.refresh(is_routine)

    async def _sample(self) -> NoReturn:
        while True:
            if self.queues.stats and self.problem is None:
                self.rates.sample(
                    time.time(), sum(each.ready for each in self.queues.stats.values())
                )
            self._count_drops()
            await asyncio.sleep(0.5)

    def _count_drops(self) -> None:
        before = self._drop_counts
        self._drop_counts = {name: worker.dropped for name, worker in self.state.workers.items()}
        self._drop_counts[""] = self._events.dropped if self._events else 0
        if new := sum(max(0, n - before.get(name, n)) for name, n in self._drop_counts.items()):
            self.dropped, self._dropped_at = self.dropped + new, time.monotonic()
        elif time.monotonic() - self._dropped_at > _DROPS_SHOWN_FOR:
            self.dropped = 0

    async def _listen(self) -> NoReturn:
        while True:
            try:
                async with self.app.events.subscribe(enable=True) as self._events:
                    self._failures.pop("listening", None)
                    self._first_try.set()
                    async for event in self._events:
                        self._apply_event(event)
            except AqworkerError as error:
                self._failures["listening"] = error
            finally:
                self._first_try.set()
            await asyncio.sleep(1)

    def _apply_event(self, event: Event) -> None:
        if (typed := read_task_event(event)) is None:
            self.state.event(event)
            self.workers.hear(event)
            if event.get("type") in ("worker-online", "worker-offline"):
                self._outdated.set()
        else:
            self.state.add(typed)
            self.rates.add(typed, event["local_received"])
            if self._on_task is not None:
                self._on_task(typed)
