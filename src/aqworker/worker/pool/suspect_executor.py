"""Running suspects in child processes: the worker's side.

A cell is a group of suspects that share a child, with an event loop and the worker's resources.
When the child dies they split into two cells, so a few deaths leave the culprit alone in one.
"""

import asyncio
import contextlib
import itertools
import logging
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import psutil
from msgspec import Raw

from aqworker.config.settings import Settings
from aqworker.context import CurrentJob, current_job
from aqworker.errors import ImproperlyConfigured
from aqworker.formats.message import encode
from aqworker.formats.records import Failure
from aqworker.runtime.timing import spawn, stop, wait_for_event
from aqworker.worker import node
from aqworker.worker.pool import protocol, run_notes
from aqworker.worker.pool.child_handle import Child, ChildDied, Listener
from aqworker.worker.pool.child_setup import setup_for
from aqworker.worker.run.executors import Begin, Executor
from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.outcomes import Crashed, Interrupted, Outcome, Raised
from aqworker.worker.run.runs import Run

logger = logging.getLogger("aqworker")

_MAX_CHILDREN = 16
_OVERFLOW_INTERVAL = 3.0
"""Harmless suspects may keep that many children busy for hours, so one more starts this often."""
_LINGER = 2.0
_BLAME_DELAY = 0.25
"""Whoever kills a worker with all its children may reach a child first."""
_MEMORY_INTERVAL = 0.02
_MOST_MEMORY = 0.9


@dataclass
class SuspectExecutor:
    """Runs each suspect in its cell's child, where a crash cannot take the worker with it."""

    tasks: LoadedTasks
    settings: Settings
    in_worker: Mapping[str, Executor]
    """These run the suspects if no child can."""

    def __post_init__(self) -> None:
        self._cancel_timeout = self.settings.worker_cancel_timeout
        self._cells: dict[str, _Cell] = {}
        self._quota = _ChildQuota()
        self._cell_tasks: set[asyncio.Task[None]] = set()
        self._memory_guard: asyncio.Task[None] | None = None

    async def execute(self, run: Run, begin: Begin) -> Outcome:
        cell = self._cell(run.message.cell)
        with cell.joined(run):
            if child := await asyncio.shield(cell.ready):
                run.pid = child.pid
                return await cell.execute(run, begin(run), self._cancel_timeout)
        return await self.in_worker[run.spec.executor].execute(run, begin)

    def outdate(self) -> None:
        """Give later suspects new children, because the tasks or the resources have changed."""
        self._cells = {secrets.token_hex(8): cell for cell in self._cells.values()}

    async def close(self) -> None:
        for cell in self._cells.values():
            cell.retire()
        if self._cell_tasks:
            await asyncio.wait(self._cell_tasks, timeout=self._cancel_timeout)
        await stop(self._memory_guard, *self._cell_tasks)

    def _setup(self) -> bytes:
        loaded, app = self.tasks, self.tasks.app
        tasks = [each.declared for each in loaded.values() if loaded.runs_in_worker(each.spec)]
        resources = loaded.resources_in_worker()
        return setup_for(app, tasks, resources, self.settings, app.middleware)

    def _cell(self, name: str) -> "_Cell":
        self._cells = {key: each for key, each in self._cells.items() if each.is_open}
        if name not in self._cells:
            self._cells[name] = cell = _Cell()
            self._cell_tasks.add(task := spawn(cell.keep_child(self._setup, self._quota)))
            task.add_done_callback(self._cell_tasks.discard)
            if self._memory_guard is None or self._memory_guard.done():
                self._memory_guard = spawn(self._guard_memory())
        return self._cells[name]

    async def _guard_memory(self) -> None:
        """At its limit, Kubernetes kills a whole container. Killing one child avoids that."""
        while self._cell_tasks and (share := node.memory_in_use()) is not None:
            children = [each.child for each in self._cells.values() if each.child]
            if share > _MOST_MEMORY and children:
                largest = max(children, key=Child.resident_bytes)
                if largest.resident_bytes() > psutil.Process().memory_info().rss:
                    logger.error("memory is running out, so a process of suspects is killed")
                    largest.kill()
                    await asyncio.wait([largest.ended])
            await asyncio.sleep(_MEMORY_INTERVAL)


class _ChildQuota:
    """Bounds how fast the number of children grows."""

    def __init__(self) -> None:
        self._children = 0
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    async def __aenter__(self) -> None:
        async with self._queue:
            if self._children >= _MAX_CHILDREN:
                self._freed.clear()
                await wait_for_event(self._freed, _OVERFLOW_INTERVAL)
            self._children += 1

    async def __aexit__(self, *exc_info: object) -> None:
        self._children -= 1
        self._freed.set()


class _Cell(Listener):
    """Some suspects and their child."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[Child | None] = self._loop.create_future()
        self.child: Child | None = None
        self.is_open = True
        self._members: set[Run] = set()
        self._running: dict[int, tuple[Run, asyncio.Future[Outcome]]] = {}
        self._jobs: dict[str, CurrentJob] = {}
        self._serials = itertools.count()
        self._idle_timer: asyncio.TimerHandle | None = None

    async def keep_child(self, setup: Callable[[], bytes], quota: _ChildQuota) -> None:
        try:
            async with quota:
                if self.is_open:
                    await self._run_child(setup)
        finally:
            self.is_open = False
            if not self.ready.done():
                self.ready.set_result(None)

    @contextlib.contextmanager
    def joined(self, run: Run) -> Iterator[None]:
        self._members.add(run)
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        try:
            yield
        finally:
            self._members.remove(run)
            if not self._members:
                self._idle_timer = self._loop.call_later(_LINGER, self.retire)

    def retire(self) -> None:
        self.is_open = False
        if self.child is not None:
            self.child.dismiss()

    async def execute(self, run: Run, soft_limit: float | None, patience: float) -> Outcome:
        child, serial, body = self.child, next(self._serials), run.body
        assert child is not None
        ended: asyncio.Future[Outcome] = self._loop.create_future()
        self._running[serial] = run, ended
        self._jobs[run.message.id] = current_job()
        start = protocol.Start(
            Raw(body),
            run.queue,
            soft_limit,
            run.crashes,
            run.item_bodies,
            serial,
            run.half_time,
            run.worker,
        )
        child.tell(encode(start))
        try:
            return await asyncio.shield(ended)
        except asyncio.CancelledError:
            time_limit = run.spec.time_limit if isinstance(run.stop, Raised) else None
            child.tell(encode(protocol.Cancel(serial, time_limit, run.is_interrupted)))
            if (await asyncio.wait([ended], timeout=patience))[1]:
                logger.error("%s ignored its cancellation, so it ends with its process", str(run))
                self.is_open = False
            raise
        finally:
            del self._running[serial]
            self._jobs.pop(run.message.id, None)

    async def _run_child(self, setup: Callable[[], bytes]) -> None:
        try:
            self.child = child = Child(0, "aqworker.worker.pool.suspect_child:serve")
            node.kill_first_when_out_of_memory(child.pid)
            await child.set_up(setup())
            child.listener = self
            self.ready.set_result(child)
            death = ChildDied(await asyncio.shield(child.ended))
        except ImproperlyConfigured as error:
            if self.is_open:
                logger.warning("suspects run in the worker's own process, because %s", error)
            return
        finally:
            self.is_open = False
            if self.child is not None:
                self.child.kill()
        await asyncio.sleep(_BLAME_DELAY)
        self._blame(death)

    def _blame(self, death: ChildDied) -> None:
        present = [ended for _, ended in self._running.values() if not ended.done()]
        failure = Failure("WorkerLost", f"its process {death}")
        halves = secrets.token_hex(8), secrets.token_hex(8)
        for place, ended in enumerate(present):
            ended.set_result(Crashed(failure, halves[place % 2], alone=len(present) == 1))

    def find_job(self, id: str) -> CurrentJob | None:
        return self._jobs.get(id)

    def on_note(self, note: protocol.JobNote) -> None:
        if note.serial in self._running:
            run, ended = self._running[note.serial]
            if isinstance(note, protocol.ProgressNote):
                run.set_progress(note.progress)
            elif isinstance(note, protocol.RunNote):
                run_notes.receive(run, note)
            elif not ended.done():
                ended.set_result(note.outcome or Interrupted())
