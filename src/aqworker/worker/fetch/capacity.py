"""How much a worker runs and holds: the pool's size, the slots and the prefetch, kept in step."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

from aqworker.client import lanes
from aqworker.config import plugins
from aqworker.config.settings import Settings
from aqworker.errors import ImproperlyConfigured, InvalidArgument
from aqworker.worker.fetch.queue_consumers import QueueConsumers
from aqworker.worker.node import available_cpus
from aqworker.worker.pool.autoscaler import Autoscaler
from aqworker.worker.pool.pool_executors import PoolExecutor
from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.slots import Slots

logger = logging.getLogger("aqworker")

DEFAULT_COROUTINES = 100
DEFAULT_PREFETCH_MULTIPLIER = 2
MAX_POOL_SIZE = 1024
MAX_COROUTINES = 2**20

_AUTOSCALE_INTERVAL = 0.1


@dataclass
class Capacity:
    settings: Settings
    tasks: LoadedTasks
    pool: PoolExecutor
    slots: Mapping[str, Slots]
    consumers: QueueConsumers

    def __post_init__(self) -> None:
        asked = self.settings.worker_concurrency
        self._coroutines = self.settings.worker_coroutines or asked or DEFAULT_COROUTINES
        self._coroutines_are_pinned = False
        self._extra_prefetch = 0
        self._autoscaling = asyncio.Event()
        self.autoscaler: Autoscaler | None = None
        self.concurrency = self.pool.fixed_size or asked or available_cpus()
        """The pool's size. No process or thread starts for it unless some task needs one."""

    @property
    def has_pool(self) -> bool:
        return bool(self.tasks.on_track(lanes.POOL))

    @property
    def pool_size(self) -> int:
        return self.concurrency if self.has_pool else 0

    @property
    def coroutines(self) -> int:
        return max(1, self.concurrency) if self._coroutines_follow else self._coroutines

    @property
    def prefetch_count(self) -> int:
        return sum(map(self.consumers.width, self._used_tracks()))

    @property
    def demand(self) -> int:
        """A window that is wide because its tasks are short is no call for more slots."""
        slots = self.slots[track := lanes.POOL if self.has_pool else lanes.INLINE]
        return slots.busy + min(slots.waiting, self.consumers.window(track))

    async def start(self) -> None:
        bounds = self.settings.worker_autoscale
        # One child starts in any case, to show now whether the tasks can be imported.
        size = max(1, bounds[1]) if bounds else self.concurrency
        await self.pool.start(size if self.has_pool else 0)
        if bounds:
            self.autoscale(*bounds)
            self.concurrency = bounds[1]
        self.apply()

    def resize_by(self, change: int) -> None:
        self._refuse_if_autoscaled()
        if self.has_pool or self._coroutines_follow:
            self._check_size(self.concurrency + change)
            self.concurrency += change
        else:
            self._check_size(self._coroutines + change)
            self._coroutines += change
        self.apply()

    def resize(self, pool: int | None, coroutines: int | None) -> None:
        """Change the sizes that are given. If either is refused, neither changes."""
        if pool is not None:
            if not self.has_pool:
                raise InvalidArgument("no task of this worker needs a pool. Resize its coroutines")
            self._refuse_if_autoscaled()
            self._check_size(pool)
        if coroutines is not None:
            if self._coroutines_follow:
                self._refuse_if_autoscaled()
            if not 1 <= coroutines <= MAX_COROUTINES:
                raise InvalidArgument(
                    f"coroutines must be from 1 to {MAX_COROUTINES}, not {coroutines}"
                )
            self._coroutines, self._coroutines_are_pinned = coroutines, True
        self.concurrency = pool or self.concurrency
        self.apply()

    def stop_autoscaling(self) -> None:
        """Keep the present size, or 1 if the autoscaler had gone down to 0."""
        if self._coroutines_follow:
            self._coroutines, self._coroutines_are_pinned = self.coroutines, True
        self.autoscaler = None
        self._autoscaling.clear()
        self.concurrency = max(1, self.concurrency)
        self.apply()

    def autoscale(self, most: int, fewest: int) -> None:
        if not 0 <= fewest <= most:
            raise InvalidArgument(f"min must be from 0 to max, not {fewest}")
        self._check_size(most)
        if self.autoscaler is None:
            rule = self.settings.worker_autoscaler
            cls = (
                plugins.load_subclass("worker_autoscaler", rule, Autoscaler) if rule else Autoscaler
            )
            self.autoscaler = cls(most, fewest, self.settings.worker_autoscale_keepalive)
        self.autoscaler.max, self.autoscaler.min = most, fewest
        self._coroutines_are_pinned &= self.has_pool  # or there would be nothing to scale
        self._autoscaling.set()

    def change_prefetch_count(self, by: int) -> None:
        if self.consumers.window(self._used_tracks()[0]) + by < 1:
            raise InvalidArgument(f"the prefetch count cannot change by {by}")
        self._extra_prefetch += by
        self.consumers.fix_windows()
        self.apply()

    def apply(self) -> None:
        self.pool.resize(self.pool_size)
        multiplier = self.settings.worker_prefetch_multiplier or DEFAULT_PREFETCH_MULTIPLIER
        # An autoscaler has to see one more task than fits, to know that it should grow.
        one_more = self.autoscaler is not None and multiplier == 1
        for track, size in ((lanes.INLINE, self.coroutines), (lanes.POOL, self.pool_size)):
            self.slots[track].resize(size)
            # Even with no pool its track is read, so that a task which no worker knows is reported.
            window = max(1, size) * multiplier + one_more
            if track == self._used_tracks()[0]:
                window = max(1, window + self._extra_prefetch)
            self.consumers.set_window(track, window)
        # Suspects have event loops of their own, and so slots too, unless the user has set a cap.
        self.slots[lanes.SUSPECT].resize(0 if self._is_capped else DEFAULT_COROUTINES)
        self.consumers.set_window(lanes.SUSPECT, self.coroutines + self.pool_size)

    async def run(self) -> NoReturn:
        while True:
            if (rule := self.autoscaler) is None:
                await self._autoscaling.wait()
                continue
            try:
                wanted = int(rule.desired(self.demand, self.concurrency))
            except Exception as error:
                raise ImproperlyConfigured(f"the autoscaler failed: {error!r}") from error
            if (size := min(max(wanted, rule.min), rule.max)) != self.concurrency:
                logger.info("autoscaling the pool from %d to %d", self.concurrency, size)
                self.concurrency = size
                self.apply()
            await asyncio.sleep(_AUTOSCALE_INTERVAL)

    @property
    def _coroutines_follow(self) -> bool:
        """With no pool to size, `-c`, growing and autoscaling are all about coroutines."""
        settings = self.settings
        sized = settings.worker_concurrency is not None or self.autoscaler is not None
        is_set = self._coroutines_are_pinned or settings.worker_coroutines is not None
        return sized and not is_set and not self.has_pool

    @property
    def _is_capped(self) -> bool:
        asked = self.settings.worker_coroutines or self.settings.worker_concurrency
        return bool(asked) or self.coroutines != DEFAULT_COROUTINES

    def _used_tracks(self) -> list[str]:
        return [track for track in self.slots if self.tasks.on_track(track)] or [lanes.INLINE]

    def _refuse_if_autoscaled(self) -> None:
        if self.autoscaler is not None:
            raise InvalidArgument(
                "the pool is autoscaled. Change its bounds with autoscale, "
                "or turn that off with autoscale_off"
            )

    def _check_size(self, size: int) -> None:
        if self.pool.fixed_size is not None:
            raise InvalidArgument(f"the {self.settings.worker_pool} pool cannot change its size")
        most = MAX_POOL_SIZE if self.has_pool else MAX_COROUTINES
        if not 1 <= size <= most:
            raise InvalidArgument(f"the pool's size must be from 1 to {most}, not {size}")
