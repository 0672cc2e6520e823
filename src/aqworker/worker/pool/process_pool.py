"""Running tasks in the process pool: the worker's side."""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import Collection

from aqworker.app import App
from aqworker.client import lanes
from aqworker.config.settings import Settings
from aqworker.errors import ImproperlyConfigured, raise_first
from aqworker.middleware import Stack
from aqworker.runtime.timing import spawn, stop
from aqworker.worker.pool.child_handle import EXIT_GRACE, Child
from aqworker.worker.pool.child_queue import ChildQueue
from aqworker.worker.pool.child_setup import setup_for
from aqworker.worker.pool.send_ahead import SendAhead
from aqworker.worker.run import attempts
from aqworker.worker.run.executors import Begin
from aqworker.worker.run.outcomes import Interrupted, Outcome
from aqworker.worker.run.runs import Run
from aqworker.worker.run.slots import Slots

logger = logging.getLogger("aqworker")

_ENTRY = "aqworker.worker.pool.process_child:serve"
_RESTART_PAUSE = 2.0


class ProcessPool:
    """Children are numbered from 1, and one that ends is replaced under the same number."""

    name = f"{__name__}:ProcessPool"
    can_stop = True
    fixed_size = None

    def __init__(self, settings: Settings, middleware: Stack) -> None:
        self.size = 0
        self._settings = settings
        self._middleware = middleware
        self._loaded: tuple[App, Collection[str]] | None = None
        self._children: dict[int, Child] = {}
        self._queues: dict[int, ChildQueue] = {}
        """Those of the children that are ready."""
        self._idle: deque[ChildQueue] = deque()
        self._runs_without_child = 0
        self._outdated: set[Child] = set()
        self._available = asyncio.Event()
        self._keepers: dict[int, asyncio.Task[None]] = {}

    @property
    def pids(self) -> list[int]:
        """The ids of the live children, in the order of their numbers."""
        return [child.pid for _, child in sorted(self._children.items()) if not child.ended.done()]

    def serve(self, slots: Slots) -> None:
        """Take the runs that wait for these slots early, if they are short."""
        self.slots = slots
        slots.send_ahead = self._send_ahead = SendAhead(slots, self._queues.values(), self._room_in)

    async def start(self, size: int) -> None:
        """Return when every child is ready. Raises ImproperlyConfigured if one cannot be."""
        self.size = size
        spawns = map(self._spawn, range(1, size + 1))
        raise_first(await asyncio.gather(*spawns, return_exceptions=True))
        self.resize(size)

    def resize(self, size: int) -> None:
        """Surplus children exit once they are idle."""
        self.size = size
        for index in set(range(1, size + 1)) - self._keepers.keys():
            self._keepers[index] = spawn(self._keep(index))
        self._review()

    async def check(self, app: App, queues: Collection[str]) -> None:
        """Raise ImproperlyConfigured if a new child could not get ready for these queues."""
        if not (setup := self._setup_for(app, queues)):
            return
        child = Child(0, _ENTRY)
        try:
            await child.set_up(setup)
        finally:
            child.kill()
            await asyncio.wait([child.ended])

    def load(self, app: App, queues: Collection[str]) -> None:
        """Replace each child, once it is idle, with one that is ready for these queues."""
        self._loaded = app, queues
        self._outdated = set(self._children.values())
        self._review()

    async def execute(self, run: Run, begin: Begin) -> Outcome:
        """Run a task in an idle child. Cancelling this stops that child."""
        queue = await self._acquire()
        ended = queue.start(run, begin)
        self._send_ahead.wake()
        try:
            return await ended
        except asyncio.CancelledError:
            run.runner.cancel(run, Interrupted())
            if run.child is not None:
                await asyncio.wait([queue.child.ended])
            raise

    async def close(self) -> None:
        """Let idle children exit, and kill the busy ones."""
        await stop(*self._keepers.values())
        children, idle = list(self._children.values()), {queue.child for queue in self._idle}
        try:
            for child in children:
                if child in idle:
                    child.dismiss()
                elif child.usable:
                    child.kill()
            if children:
                await asyncio.wait([child.ended for child in children], timeout=2 * EXIT_GRACE)
        finally:
            for child in children:
                child.kill()

    def on_measured(self, run: Run, seconds: float) -> None:
        self._send_ahead.on_measured(run, seconds)

    def on_idle(self, queue: ChildQueue) -> None:
        child = queue.child
        if child.usable and (self._is_unwanted(child) or self._is_worn(queue)):
            child.dismiss()
        if child.usable:
            self._idle.append(queue)
            self._available.set()

    def report_for_child(self, error: BaseException) -> None:
        """A child that is killed cannot tell its middleware, so ours hears of the attempt."""
        with contextlib.suppress(Exception, type(error)), attempts.within(self._middleware):
            raise error

    def _setup_for(self, app: App, queues: Collection[str]) -> bytes:
        tasks = [each for each in app.tasks.values() if each.spec.track == lanes.POOL]
        resources = [
            each for each in app.resources.values() if each.in_pool and each.is_for(queues)
        ]
        return setup_for(app, tasks, resources, self._settings, self._middleware) if tasks else b""

    def _is_unwanted(self, child: Child) -> bool:
        return child.index > self.size or child in self._outdated

    def _is_worn(self, queue: ChildQueue) -> bool:
        if self._tasks_left(queue) <= 0:
            return True
        memory = self._settings.worker_max_memory_per_child
        return bool(memory and queue.sent and queue.child.resident_bytes() > memory * 1024)

    def _tasks_left(self, queue: ChildQueue) -> float:
        return (self._settings.worker_max_tasks_per_child or math.inf) - queue.sent

    def _room_in(self, queue: ChildQueue) -> float:
        """How many runs may be sent ahead to a child. Memory has to be checked after each task."""
        if self._settings.worker_max_memory_per_child or self._runs_without_child:
            return 0
        return 0 if self._is_unwanted(queue.child) else self._tasks_left(queue)

    async def _acquire(self) -> ChildQueue:
        while True:
            while self._idle:
                if (queue := self._idle.popleft()).child.usable:
                    return queue
            self._available.clear()
            self._runs_without_child += 1
            try:
                await self._available.wait()
            finally:
                self._runs_without_child -= 1

    def _review(self) -> None:
        for queue in [each for each in self._queues.values() if self._is_unwanted(each.child)]:
            queue.recall()
            if not queue.runs and queue.child.usable:
                queue.child.dismiss()

    async def _spawn(self, index: int) -> None:
        assert self._loaded is not None
        setup = self._setup_for(*self._loaded)  # now, since the environment may have changed
        self._children[index] = child = Child(index, _ENTRY)
        await child.set_up(setup)
        self._queues[index] = queue = ChildQueue(child, self)
        self.on_idle(queue)

    async def _keep(self, index: int) -> None:
        while True:
            if child := self._children.get(index):
                await asyncio.wait([child.ended])
                del self._children[index]
                with contextlib.suppress(KeyError, ValueError):
                    self._idle.remove(self._queues.pop(index))
            if index > self.size:
                del self._keepers[index]
                return
            try:
                await self._spawn(index)
            except ImproperlyConfigured as error:
                logger.error("could not start pool process %d: %s", index, error)
                await asyncio.sleep(_RESTART_PAUSE)
