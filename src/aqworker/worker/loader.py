"""Making a worker ready for its app's tasks, at the start, for new queues and after a reload."""

import asyncio
import dataclasses
import importlib
import weakref
from collections.abc import Callable, Collection

from aqworker.app import App
from aqworker.config import plugins
from aqworker.errors import InvalidArgument, no_store
from aqworker.worker.fetch.capacity import Capacity
from aqworker.worker.fetch.permits import Permits
from aqworker.worker.pool.suspect_executor import SuspectExecutor
from aqworker.worker.reloads import reloaded
from aqworker.worker.run.held_runs import HeldRuns
from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.open_resources import OpenResources
from aqworker.worker.run.outcomes import Interrupted
from aqworker.worker.run.runs import Run


@dataclasses.dataclass(frozen=True, slots=True)
class Loader:
    tasks: LoadedTasks
    resources: OpenResources
    held_runs: HeldRuns
    capacity: Capacity
    suspects: SuspectExecutor
    permits: Permits
    on_fatal: Callable[[Exception], None]
    _adding: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)
    _retired: dict[App, weakref.WeakSet[Run]] = dataclasses.field(default_factory=dict)

    def load_tasks(self) -> None:
        self.tasks.load()
        self.held_runs.give_back_outdated()
        if limited := [name for name, task in self.tasks.items() if task.spec.limit]:
            if self.tasks.settings.store is None:
                raise no_store(f"{limited[0]}: a Limit")
            self.permits.in_use = True
        self.held_runs.apply_rate_limits()
        self.capacity.pool.load(self.tasks.app, self.tasks.queues)
        self.suspects.outdate()

    async def open_resources(self) -> None:
        await self.resources.open(self.tasks.resources_in_worker(), self._on_broken_resource)

    async def add_queues(self, queues: Collection[str]) -> None:
        """Consume more queues, once the resources that name them are open."""
        tasks, pool = self.tasks, self.capacity.pool
        resources = tasks.app.resources.values()
        async with self._adding:
            before = tasks.queues
            new = [each for each in resources if each.is_for(queues) and not each.is_for(before)]
            in_pool = any(each.in_pool for each in new)
            if in_pool:
                await pool.check(tasks.app, {*before, *queues})
            tasks.queues = {*before, *queues}
            try:
                if new:
                    await self.open_resources()
                    self.suspects.outdate()
            except BaseException:
                tasks.queues = before
                raise
            if in_pool:
                pool.load(tasks.app, tasks.queues)
        await self.capacity.consumers.add_queues(list(queues))

    async def reload(self, modules: list[str] | None, again: bool) -> None:
        """Import modules, by default the tasks' own, and with `again` those imported already."""
        settings, tasks = self.tasks.settings, self.tasks
        if not settings.worker_pool_restarts:
            raise InvalidArgument("pool restarts are off. Set worker_pool_restarts to allow them")
        custom = settings.worker_reloader
        reloader = plugins.load("worker_reloader", custom) if custom else importlib.reload
        if modules is None:
            declared = [each.declared for each in tasks.values() if not each.is_built_in]
            own = [module for each in declared for module in each.modules]
            modules = [*dict.fromkeys(m for m in (*settings.imports, *own) if m != "__main__")]
        old, tasks.app = tasks.app, reloaded(tasks.app, modules, reloader if again else None)
        if tasks.app is not old:
            await self._retire(old)
        settings.imports = (*settings.imports, *modules)
        # If the code on disk is broken, this raises and the old children stay.
        await self.capacity.pool.check(tasks.app, tasks.queues)
        await self.open_resources()
        self.load_tasks()
        self.capacity.apply()

    async def _retire(self, app: App) -> None:
        """Close the apps that reloads have replaced, apart from those whose code still runs."""
        running = set(self.held_runs.running())
        self._retired[app] = weakref.WeakSet(running)
        for each in [each for each, runs in self._retired.items() if running.isdisjoint(runs)]:
            del self._retired[each]
            await each.close()

    def _on_broken_resource(self, error: Exception) -> None:
        """Tasks would fail through no fault of theirs, so they go back to their queues."""
        self.held_runs.close()
        self.held_runs.cancel(lambda run: run.spec.executor == "loop", Interrupted())
        self.on_fatal(error)
