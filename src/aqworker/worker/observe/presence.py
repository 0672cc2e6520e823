"""A worker's online, heartbeat and offline events, and the switch for its task events."""

import asyncio
import contextlib
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import NoReturn

from aqworker.client.event_publisher import EventPublisher
from aqworker.config.settings import Settings
from aqworker.drivers.broker import Broker
from aqworker.errors import AqworkerError
from aqworker.formats import event_batch
from aqworker.runtime.timing import spawn, stop
from aqworker.worker.observe.task_events import TaskEvents
from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.runs import Run
from aqworker.worker.settle.effects import Observer


@dataclass
class Presence:
    """Task events are on while an operator has enabled them or a monitor is on the roster.

    A monitor asks for a heartbeat as it joins, so only a watched worker has to look at the roster.
    """

    broker: Broker
    publisher: EventPublisher
    settings: Settings
    observers: list[Observer]
    running: Callable[[], list[Run]]
    tasks: LoadedTasks
    id: str

    def __post_init__(self) -> None:
        self.enabled = self.settings.worker_send_task_events
        self.watched = False
        self._interval = self.settings.worker_heartbeat_interval
        self._task_events = TaskEvents(self.publisher)
        self._following_progress: asyncio.Task[NoReturn] | None = None
        self._online = False
        self._looking = asyncio.Lock()
        self._version = version("aqworker")

    async def start(self) -> None:
        await self._look_for_monitors()
        self._beat("worker-online")
        self._online = True

    async def close(self) -> None:
        await stop(self._following_progress)
        if self._online:
            self._beat("worker-offline")
        await self.publisher.close(patience=1)

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._interval)
            self._beat("worker-heartbeat")
            if self.watched:
                await self._look_for_monitors()

    async def beat_now(self) -> None:
        await self._look_for_monitors()
        self._beat("worker-heartbeat")

    def enable(self, enabled: bool) -> None:
        self.enabled = enabled
        self._apply()

    async def _look_for_monitors(self) -> None:
        async with self._looking:  # or an old answer could overtake a new one
            with contextlib.suppress(AqworkerError):  # fetching reports an outage
                self.watched = (await self.broker.roster(event_batch.MONITORS)).live > 0
        self._apply()

    def _apply(self) -> None:
        wanted = self.enabled or self.watched
        if wanted and self._following_progress is None:
            self.observers.append(self._task_events)
            self._following_progress = spawn(self._task_events.follow_progress(self.running))
        elif not wanted and self._following_progress is not None:
            self.observers.remove(self._task_events)
            self._following_progress.cancel()
            self._following_progress = None

    def _beat(self, type: str) -> None:
        self.publisher.send(type, self.vitals())

    def vitals(self) -> event_batch.Event:
        """Return the fields that every worker event has. May be called from any thread."""
        return {
            "id": self.id,
            "freq": self._interval,
            "active": sum(run.began is not None for run in self.running()),
            "processed": sum(task.started for task in list(self.tasks.values())),
            "loadavg": [round(load, 2) for load in os.getloadavg()],
            "watched": self.watched,
            "dropped": self.publisher.dropped,
            "sw_ident": "aqworker",
            "sw_ver": self._version,
            "sw_sys": platform.system(),
        }
