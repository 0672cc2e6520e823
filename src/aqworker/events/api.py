"""`app.events`, and the cameras that it shows the cluster's state to."""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable
from fnmatch import fnmatchcase
from typing import NoReturn

from aqworker.config import names, units
from aqworker.config.settings import Settings
from aqworker.errors import InvalidArgument, read
from aqworker.events.state import State
from aqworker.events.subscription import Subscription
from aqworker.events.views import TYPES


class Camera(ABC):
    """Takes a snapshot of the workers and their tasks at a regular interval.

    Subclass it and write `on_shutter`. Run it with `aqworker events --camera module:Class`, or with
    `await app.events.record(camera)`.
    """

    clear_after = False
    """Set this to True to clear the state, and its `event_count`, after each snapshot."""

    def __init__(self, freq: units.Duration = 1.0, state: State | None = None) -> None:
        self.freq = read("freq", units.positive_seconds, freq)
        """The seconds between snapshots."""
        self.state = State() if state is None else state
        """The `State` that collects the events, and that `on_shutter` gets."""

    @abstractmethod
    def on_shutter(self, state: State) -> Awaitable[None] | None:
        """Take a snapshot. This may be a coroutine: `state` does not change until it returns."""


class Events:
    """Listens to what workers and their tasks do. Use it as `app.events`.

    It hears every worker with the same broker and namespace, whatever its app's name. Events can be
    lost, so use results and dead letters for anything that must not be missed.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def subscribe(
        self,
        types: str | Iterable[str] | None = None,
        *,
        wakeup: bool = False,
        enable: bool = False,
    ) -> Subscription:
        """Return a subscription to enter with `async with`, and then read with `async for`.

        `types` selects events by name or glob, such as `"task-failed"` or `"worker-*"`. The default
        is all. `wakeup=True` asks workers for a heartbeat at the start. `enable=True` does that
        too, and has workers send task events for as long as the subscription lasts.
        """
        wanted = None if types is None else _matching([types] if isinstance(types, str) else types)
        return Subscription(self._settings, wanted, wakeup or enable, enable)

    async def record(self, camera: Camera, *, enable: bool = True) -> NoReturn:
        """Call `camera.on_shutter` every `camera.freq` seconds, and once more when cancelled.

        It runs until it is cancelled. Workers send task events meanwhile, unless `enable=False`.
        """
        async with self.subscribe(wakeup=True, enable=enable) as events:
            while True:
                try:
                    await asyncio.wait_for(_fold(events, camera), camera.freq)
                except TimeoutError:
                    await _shoot(camera)
                except asyncio.CancelledError:
                    await _shoot(camera)
                    raise


async def _fold(events: Subscription, camera: Camera) -> None:
    async for event in events:
        camera.state.event(event)


async def _shoot(camera: Camera) -> None:
    if inspect.isawaitable(shot := camera.on_shutter(camera.state)):
        await shot
    if camera.clear_after:
        camera.state.clear()


def _matching(patterns: Iterable[str]) -> frozenset[str]:
    wanted: set[str] = set()
    for pattern in patterns:
        glob = str(pattern).strip().lower().replace("_", "-")
        if not (found := [each for each in TYPES if fnmatchcase(each, glob)]):
            hint = names.suggestion(glob, TYPES)
            raise InvalidArgument(f"there is no event of the type {pattern!r}.{hint}")
        wanted.update(found)
    if not wanted:
        raise InvalidArgument("name at least one type of event")
    return frozenset(wanted)
