"""Taking keyed jobs from the store.

A keyed job is taken only when a slot is free for it. So it never waits in a worker while its permit
idles, and the store's order is the order of the starts.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import NoReturn

from aqworker.client import lanes
from aqworker.drivers.subscriptions import Unsubscribe
from aqworker.drivers.waitlists import Waitlists
from aqworker.runtime.batching import MAX_BYTES, MAX_ITEMS
from aqworker.runtime.outages import Outages
from aqworker.runtime.supervisor import Supervisor
from aqworker.runtime.timing import stop, wait_for_event
from aqworker.worker.fetch.permits import Fetched, Permits
from aqworker.worker.fetch.slot_share import SOON, SlotShare
from aqworker.worker.fetch.triage import Triage
from aqworker.worker.reservations import PrefetchWindow
from aqworker.worker.run.held_runs import HeldRuns

_LONGEST_REPLY = 0.1
"""If the store is slower than this, the free slots that a request was made for may go to others."""
_UNUSED_PAUSE = 0.1
"""How often, at most, news makes a worker look where it expects no job. SQLite has much news."""
_LEAST_PAUSE = 0.002


@dataclass
class KeyedIntake:
    """A fetcher for each track, for the queues whose tasks the worker may start."""

    waitlists: Waitlists
    permits: Permits
    held_runs: HeldRuns
    triage: Triage
    window_size: Callable[[str], int]
    outages: Outages
    supervisor: Supervisor

    def __post_init__(self) -> None:
        self._fetchers = [_Fetcher(self, track) for track in lanes.TRACKS]
        self._watched: dict[str, Unsubscribe] = {}
        self._tasks: list[asyncio.Task[NoReturn]] = []
        self._settings = self.held_runs.tasks.settings

    def start(self) -> None:
        self.held_runs.on_accept = self._watch
        self.permits.on_settled = self._on_news
        self._watch(self.held_runs.accepted_queues)
        services = [each.run() for each in self._fetchers]
        services.append(self.permits.release_strays(self._settings.worker_lease))
        self._tasks = list(map(self.supervisor.spawn, services))

    async def stop(self) -> None:
        """Wait for the replies that are on their way, or their jobs would count as crashed."""
        self._watch(())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.broker_connection_timeout):
                for fetcher in self._fetchers:
                    await fetcher.between_requests.wait()
        await self.close()

    async def close(self) -> None:
        self._watch(())
        await stop(*self._tasks)

    def _watch(self, queues: Collection[str]) -> None:
        for queue in self._watched.keys() - queues:
            self._watched.pop(queue)()
        for queue in queues:
            if queue not in self._watched:
                self._watched[queue] = self.waitlists.watch(queue, self._on_news)
        self._on_news()

    def _on_news(self) -> None:
        for fetcher in self._fetchers:
            fetcher.news.set()


class _Fetcher:
    def __init__(self, intake: KeyedIntake, track: str) -> None:
        self.news, self.between_requests = asyncio.Event(), asyncio.Event()
        self.between_requests.set()
        self._intake, self._track = intake, track
        self._held_runs, self._slots = intake.held_runs, intake.held_runs.slots[track]
        self._window = PrefetchWindow(track, intake.permits)
        self._share = SlotShare(self._slots)

    async def run(self) -> NoReturn:
        intake = self._intake
        while True:
            self.news.clear()
            looked_at = time.monotonic()
            next_due = await intake.outages.retry_until_available(self._fetch_and_admit)
            if next_due <= 0:
                await self._until_room()
            elif await wait_for_event(self.news, min(next_due, self._look_interval)):
                pause = 0 if self._is_in_use else looked_at + _UNUSED_PAUSE - time.monotonic()
                await asyncio.sleep(pause)

    @property
    def _has_slots(self) -> bool:
        """If not, its jobs are only sent on or turned away, or they are suspects."""
        return bool(self._slots.size) and self._track in self._held_runs.tasks.tracks

    @property
    def _is_in_use(self) -> bool:
        return self._intake.permits.in_use and self._has_slots

    @property
    def _look_interval(self) -> float:
        """News of a job can be lost, or be forbidden by the server."""
        lease = self._held_runs.tasks.settings.worker_lease
        return min(lease, SOON) if self._is_in_use else lease

    def _room(self) -> int:
        self._window.size = self._intake.window_size(self._track)
        room = min(self._window.room(), MAX_ITEMS)
        return min(room, self._slots.free) if self._has_slots else room

    async def _until_room(self) -> None:
        slots = self._slots
        while not self._room():
            if not self._window.room():
                self._share.give_up()
                await self._window.until_room()
                continue
            self._share.ask_for_more()
            slots.changed.clear()
            if not self._room():
                await slots.changed.wait()

    async def _fetch_and_admit(self) -> float:
        """Return the seconds until it is worth asking again."""
        slots, room, next_due = self._slots, self._room(), math.inf
        if not self._held_runs.accepted_queues:
            self._share.give_up()
            return next_due
        giving_up = asyncio.get_running_loop().call_later(_LONGEST_REPLY, slots.keep, slots.kept)
        if self._is_in_use:
            slots.keep(max(slots.kept, len(slots.keyed) + room))
        self.between_requests.clear()
        try:
            deliveries, next_due = await self._take(room)
            for reservation in self._window.reserve(deliveries):
                self._intake.triage.admit(reservation)
            if deliveries:  # until they are in their slots, those would seem to be free
                await self._intake.triage.catch_up()
        except BaseException:
            self._share.give_up()
            raise
        finally:
            giving_up.cancel()
            self.between_requests.set()
        if self._has_slots:
            self._share.after_request(next_due, self._window.settling, len(deliveries) < room)
        else:
            self._share.give_up()
        return max(next_due, _LEAST_PAUSE) if room and not deliveries else next_due

    def _take(self, most: int) -> Awaitable[Fetched]:
        queues, tasks = list(self._held_runs.accepted_queues), self._held_runs.tasks
        size = min(max(1, self._window.bytes_left), MAX_BYTES)
        return self._intake.permits.take(queues, self._track, tasks.terms[self._track], most, size)
