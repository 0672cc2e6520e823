"""Running tasks in the process pool: the worker's side."""

import asyncio
import contextlib
import functools
import logging
from collections import deque
from collections.abc import Collection

from msgspec import Raw

from aqworker.app import App
from aqworker.client import lanes
from aqworker.config.settings import Settings
from aqworker.errors import ImproperlyConfigured, raise_first
from aqworker.formats.message import encode
from aqworker.formats.records import Failure
from aqworker.middleware import Stack
from aqworker.runtime.timing import spawn, stop
from aqworker.worker.pool import protocol, run_notes
from aqworker.worker.pool.child_handle import EXIT_GRACE, Child, ChildDied
from aqworker.worker.pool.child_setup import setup_for
from aqworker.worker.run import attempts
from aqworker.worker.run.executors import Begin
from aqworker.worker.run.outcomes import Crashed, Outcome
from aqworker.worker.run.runs import Run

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
        self._idle: deque[Child] = deque()
        self._outdated: set[Child] = set()
        self._available = asyncio.Event()
        self._keepers: dict[int, asyncio.Task[None]] = {}

    @property
    def pids(self) -> list[int]:
        """The ids of the live children, in the order of their numbers."""
        return [child.pid for _, child in sorted(self._children.items()) if not child.ended.done()]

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
        self._review_idle()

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
        self._review_idle()

    async def execute(self, run: Run, begin: Begin) -> Outcome:
        """Run a task in an idle child. Cancelling this stops that child."""
        child = await self._acquire()
        child.on_note, run.pid = functools.partial(_on_note, run), child.pid
        request = protocol.Start(
            Raw(run.body), run.queue, begin(run), run.crashes, run.item_bodies, worker=run.worker
        )
        try:
            return protocol.decode_outcome(await child.ask(encode(request)))
        except ChildDied as death:
            self._report_for_child(death)
            return Crashed(Failure("WorkerLost", f"its pool process {death}"))
        except BaseException as error:
            self._report_for_child(run.explain(error))
            # Whatever it makes of the signal, this child takes no other task.
            child.kill(run.stop_signal)
            child.dismiss()
            await asyncio.wait([child.ended])
            raise
        finally:
            if child.usable and self._is_worn(child):
                child.dismiss()
            self._release(child)

    async def close(self) -> None:
        """Let idle children exit, and kill the busy ones."""
        await stop(*self._keepers.values())
        children = list(self._children.values())
        try:
            for child in children:
                if child in self._idle:
                    child.dismiss()
                elif child.usable:
                    child.kill()
            if children:
                await asyncio.wait([child.ended for child in children], timeout=2 * EXIT_GRACE)
        finally:
            for child in children:
                child.kill()

    def _setup_for(self, app: App, queues: Collection[str]) -> bytes:
        tasks = [each for each in app.tasks.values() if each.spec.track == lanes.POOL]
        resources = [
            each for each in app.resources.values() if each.in_pool and each.is_for(queues)
        ]
        return setup_for(app, tasks, resources, self._settings, self._middleware) if tasks else b""

    def _report_for_child(self, error: BaseException) -> None:
        """A child that is killed cannot tell its middleware, so ours hears of the attempt."""
        with contextlib.suppress(Exception, type(error)), attempts.within(self._middleware):
            raise error

    def _is_worn(self, child: Child) -> bool:
        tasks = self._settings.worker_max_tasks_per_child
        memory = self._settings.worker_max_memory_per_child
        if tasks is not None and child.requests > tasks:  # the first request was its set-up
            return True
        return memory is not None and child.resident_bytes() > memory * 1024

    async def _acquire(self) -> Child:
        while True:
            while self._idle:
                if (child := self._idle.popleft()).usable:
                    return child
            self._available.clear()
            await self._available.wait()

    def _release(self, child: Child) -> None:
        child.on_note = None
        if child.index > self.size or child in self._outdated:
            child.dismiss()
        if child.usable:
            self._idle.append(child)
            self._available.set()

    def _review_idle(self) -> None:
        for _ in range(len(self._idle)):
            self._release(self._idle.popleft())

    async def _spawn(self, index: int) -> None:
        assert self._loaded is not None
        setup = self._setup_for(*self._loaded)  # now, since the environment may have changed
        self._children[index] = child = Child(index, _ENTRY)
        await child.set_up(setup)
        self._release(child)

    async def _keep(self, index: int) -> None:
        while True:
            if child := self._children.get(index):
                await asyncio.wait([child.ended])
                del self._children[index]
                with contextlib.suppress(ValueError):
                    self._idle.remove(child)
            if index > self.size:
                del self._keepers[index]
                return
            try:
                await self._spawn(index)
            except ImproperlyConfigured as error:
                logger.error("could not start pool process %d: %s", index, error)
                await asyncio.sleep(_RESTART_PAUSE)


def _on_note(run: Run, note: protocol.Note) -> None:
    if isinstance(note, protocol.ProgressNote):
        run.set_progress(note.progress)
    elif isinstance(note, protocol.RunNote):
        run_notes.receive(run, note)
