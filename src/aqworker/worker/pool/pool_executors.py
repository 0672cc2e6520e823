"""The executor of plain functions that `--pool` chooses."""

import contextvars
import logging
from collections.abc import Collection
from importlib.metadata import entry_points

from aqworker.app import App
from aqworker.config import names, plugins
from aqworker.config.settings import Settings
from aqworker.errors import ImproperlyConfigured
from aqworker.middleware import Stack
from aqworker.worker.pool.process_pool import ProcessPool
from aqworker.worker.pool.thread_pool import Pool, SoloPool, ThreadPool
from aqworker.worker.run.attempts import of_plain_call
from aqworker.worker.run.executors import Begin
from aqworker.worker.run.outcomes import Outcome
from aqworker.worker.run.runs import Run
from aqworker.worker.run.slots import Slots

logger = logging.getLogger("aqworker")

ENTRY_POINTS = "aqworker.pools"

_BUILT_IN: dict[str, type[Pool]] = {"threads": ThreadPool, "solo": SoloPool}
_PROCESSES = ("processes", "prefork")
_GREEN = ("gevent", "eventlet")


class InProcessExecutor:
    """Runs tasks in a `Pool`, behind the same methods as `ProcessPool`."""

    can_stop = False

    def __init__(self, cls: type[Pool], settings: Settings, middleware: Stack) -> None:
        self.name = f"{cls.__module__}:{cls.__qualname__}"
        self.fixed_size = cls.fixed_size
        self.pids: list[int] = []
        self.busy: set[Run] = set()
        """The runs whose code is executing, even if the worker has given up on them."""
        self._cls = cls
        self._settings = settings
        self._middleware = middleware
        self._pool: Pool | None = None

    def serve(self, slots: Slots) -> None:
        """Only a pool of processes takes runs before they have slots."""

    def load(self, app: App, queues: Collection[str]) -> None:
        """Only a pool of processes has to be told which tasks it runs."""

    async def check(self, app: App, queues: Collection[str]) -> None:
        """Only a pool of processes can fail to import tasks."""

    async def start(self, size: int) -> None:
        self._pool = self._cls(size)
        await self._pool.start()

    def resize(self, size: int) -> None:
        if self._pool is not None and size != self._pool.size:
            self._pool.resize(size)

    async def close(self) -> None:
        if self._pool is not None:
            await self._pool.close()

    async def execute(self, run: Run, begin: Begin) -> Outcome:
        assert self._pool is not None
        begin(run)
        context = contextvars.copy_context()
        return await self._pool.run(lambda: context.run(self._call, run))

    def _call(self, run: Run) -> Outcome:
        self.busy.add(run)
        try:
            return of_plain_call(run.task.declared, run.message, self._settings, self._middleware)
        finally:
            self.busy.discard(run)


PoolExecutor = ProcessPool | InProcessExecutor


def choose_pool(settings: Settings, middleware: Stack) -> PoolExecutor:
    """Return the executor that the setting `worker_pool` names."""
    choice = settings.worker_pool
    if choice.lower() in _PROCESSES:
        return ProcessPool(settings, middleware)
    for setting in ("worker_max_tasks_per_child", "worker_max_memory_per_child"):
        if getattr(settings, setting) is not None:
            raise ImproperlyConfigured(f"{setting} needs the processes pool, not {choice}")
    if choice.lower() in _GREEN:
        logger.warning("there is no %s pool, so plain functions run in threads", choice)
        choice = "threads"
    if choice.lower() in _BUILT_IN:
        return InProcessExecutor(_BUILT_IN[choice.lower()], settings, middleware)
    if ":" not in choice:
        registered = {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}
        if choice not in registered:
            known = [_PROCESSES[0], *_BUILT_IN, *registered]
            hint = names.suggestion(choice, known) or f" Use {', '.join(known)} or module:Class"
            raise ImproperlyConfigured(f"there is no pool named {choice!r}.{hint}")
        choice = registered[choice]
    cls = plugins.load_subclass("worker_pool", choice, Pool)  # type: ignore[type-abstract]
    return InProcessExecutor(cls, settings, middleware)
