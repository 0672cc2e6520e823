"""A worker's life: putting its parts together, and taking them down in the right order."""

import asyncio
import contextlib
import copy
import functools
import importlib
import logging
from collections.abc import Awaitable, Coroutine, Iterable, Mapping
from typing import Any, NoReturn, Self

from aqworker import lanes, names
from aqworker.app import App
from aqworker.backend import Backend
from aqworker.brokers.base import Lane
from aqworker.client.recorder import Recorder
from aqworker.errors import AqworkerError, ImproperlyConfigured
from aqworker.timing import spawn, stop
from aqworker.worker import node
from aqworker.worker.dispatcher import Dispatcher
from aqworker.worker.executors import Executor, LoopExecutor, ThreadExecutor
from aqworker.worker.intake import Intake
from aqworker.worker.logs import stamp_all_handlers
from aqworker.worker.outages import Outages
from aqworker.worker.pooled import PoolExecutor
from aqworker.worker.reporter import Reporter
from aqworker.worker.settler import Settler
from aqworker.worker.watchdog import watch_loop

logger = logging.getLogger("aqworker")

DEFAULT_COROUTINES = 100


class Worker:
    """Runs an app's tasks. `async with` starts it, and shuts it down warmly on the way out."""

    def __init__(
        self,
        app: App,
        *,
        queues: Iterable[str] | None = None,
        hostname: str | None = None,
        overrides: Mapping[str, object] | None = None,
    ) -> None:
        self.settings = settings = copy.copy(app.conf)
        settings.update(**(overrides or {}))
        if shared := [
            name for name in overrides or () if not name.startswith(("worker_", "task_"))
        ]:
            raise ImproperlyConfigured(f"{shared[0]} is the whole app's setting. Set it on the App")
        for module in settings.imports:
            importlib.import_module(module)
        self._app_name = app.name
        self.tasks = dict(app.tasks)
        self.hostname = node.node_name(hostname)
        self.queues = app.declared_queues() if queues is None else _read_queues(queues)
        self.coroutines = (
            settings.worker_coroutines or settings.worker_concurrency or DEFAULT_COROUTINES
        )
        self._pool_tasks = [task for task in self.tasks.values() if task.spec.track == lanes.POOL]
        wanted = settings.worker_concurrency or node.available_cpus()
        self.processes = wanted if self._pool_tasks else 0

        self._threads = ThreadExecutor(settings, self.coroutines + 1)  # one more, for a suspect
        self._warm = asyncio.Event()
        self._cold = asyncio.Event()
        self._failure: Exception | None = None
        self._life: asyncio.Task[None] | None = None

    @property
    def has_strays(self) -> bool:
        """After a shutdown, whether thread tasks that were requeued are still running here."""
        return bool(self._threads.busy)

    @property
    def stopping(self) -> bool:
        return self._warm.is_set()

    def stop(self, *, cold: bool = False) -> None:
        """Begin to shut down: let running tasks finish, or if `cold`, cancel and requeue them."""
        self._warm.set()
        if cold:
            self._cold.set()

    async def wait(self) -> None:
        """Wait until the worker has stopped. Raises the error that stopped it, if one did."""
        assert self._life is not None, "the worker has not been started"
        await asyncio.wait([self._life])
        if not self._life.cancelled():
            self._life.result()

    async def __aenter__(self) -> Self:
        if self._life is not None:
            raise RuntimeError("a worker runs only once. Call app.worker() for another")
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._life = asyncio.create_task(self._live(started), name="aqworker")
        called_off = spawn(self._warm.wait())
        try:
            ends: list[asyncio.Future[Any]] = [started, self._life, called_off]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await stop(called_off, None if started.done() else self._life)
        if not started.done():
            await self.wait()  # raises what kept it from starting, unless that was `stop`
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop(cold=kind is not None and not issubclass(kind, Exception))
        try:
            await self.wait()
        except asyncio.CancelledError:
            assert self._life is not None
            self.stop(cold=True)
            await asyncio.wait([self._life])
            raise

    async def _live(self, started: asyncio.Future[None]) -> None:
        """Parts stop in the reverse of this order, so that settling outlives running."""
        async with contextlib.AsyncExitStack() as parts:
            stamp_all_handlers()
            backend = Backend(self.settings)
            parts.push_async_callback(backend.close)
            await backend.connect()
            await backend.broker.check_durability()
            executors = await self._start_executors(parts)

            outages = Outages(backend.connect)
            recorder = Recorder(backend, self.settings.result_expires)
            settler = Settler(recorder, outages, self.settings.worker_successful_max, self._fail)
            reporter = Reporter(recorder)
            dispatcher = Dispatcher(
                self.tasks,
                self.settings,
                {lanes.INLINE: self.coroutines, lanes.POOL: self.processes},
                executors,
                store=backend.store,
                settler=settler,
                reporter=reporter,
                is_torn_down=self._is_torn_down,
            )
            intakes = [
                await self._open_intake(backend, dispatcher, track, parts) for track in lanes.TRACKS
            ]
            parts.push_async_callback(settler.close)
            parts.push_async_callback(dispatcher.close)
            helpers = map(self._supervise, (reporter.run(), watch_loop(dispatcher.running)))
            parts.push_async_callback(stop, *helpers)
            parts.push_async_callback(self._wind_down, intakes, dispatcher, settler)
            feeders = [intake.run(dispatcher.admit, outages) for intake in intakes]
            parts.push_async_callback(
                stop, *map(self._supervise, (*feeders, dispatcher.quarantine.run()))
            )
            parts.callback(dispatcher.hold)

            started.set_result(None)
            try:
                await self._warm.wait()
            except asyncio.CancelledError:
                self.stop(cold=True)
                raise
        if self._failure is not None:
            raise self._failure

    async def _start_executors(self, parts: contextlib.AsyncExitStack) -> dict[str, Executor]:
        settings = self.settings
        parts.callback(self._threads.close)
        threaded = [name for name, task in self.tasks.items() if task.spec.executor == "thread"]
        if threaded and (settings.task_time_limit or settings.task_soft_time_limit):
            logger.warning(
                "a thread cannot be stopped, so the time limits do not apply to %s",
                ", ".join(threaded),
            )
        pooled = PoolExecutor(self._app_name, self._pool_tasks, settings, self.processes)
        parts.push_async_callback(pooled.pool.close)
        await pooled.pool.start()
        return {"loop": LoopExecutor(settings), "thread": self._threads, "process": pooled}

    async def _open_intake(
        self, backend: Backend, dispatcher: Dispatcher, track: str, parts: contextlib.AsyncExitStack
    ) -> Intake:
        # Even with no pool its track is read, so that a task which no worker knows is reported.
        slots = max(1, dispatcher.slots[track].size) if track in dispatcher.slots else 0
        window = slots * self.settings.worker_prefetch_multiplier
        consumer = backend.broker.consume(
            [Lane(queue, track) for queue in self.queues],
            window,
            functools.partial(dispatcher.disown_waiting, track),
        )
        parts.push_async_callback(consumer.close)
        await consumer.start()
        return Intake(consumer, max(1, window))

    async def _wind_down(
        self, intakes: list[Intake], dispatcher: Dispatcher, settler: Settler
    ) -> None:
        timeout = self.settings.broker_connection_timeout
        # Consumers stop before anything is given back, or it would come straight back here.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(_stop_consumers(intakes), timeout)
        dispatcher.give_back()
        await self._unless_cold(dispatcher.until_idle(), self.settings.worker_shutdown_timeout)
        dispatcher.interrupt()
        await dispatcher.until_idle()
        await self._unless_cold(settler.flush(), 5 * timeout)
        try:
            await asyncio.wait_for(settler.flush(), timeout)
        except TimeoutError:
            logger.error("stopping with some tasks unsettled. They will run again")

    async def _unless_cold(self, work: Awaitable[None], seconds: float | None) -> None:
        waits = [asyncio.ensure_future(work), spawn(self._cold.wait())]
        try:
            await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await stop(*waits)

    def _supervise(self, service: Coroutine[Any, Any, NoReturn]) -> asyncio.Task[NoReturn]:
        def on_done(task: asyncio.Task[NoReturn]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._fail(error)

        task = spawn(service)
        task.add_done_callback(on_done)
        return task

    def _fail(self, error: Exception) -> None:
        if self._failure is None:
            self._failure = error
            trace = None if isinstance(error, AqworkerError) else error
            logger.error("the worker has to stop: %s", error, exc_info=trace)
        self.stop()

    def _is_torn_down(self) -> bool:
        """Whether something, such as the end of `asyncio.run`, is cancelling every task."""
        return self._life is not None and self._life.cancelling() > 0


async def _stop_consumers(intakes: list[Intake]) -> None:
    # One that cannot reach the broker gives its messages back by vanishing.
    await asyncio.gather(*(intake.consumer.stop() for intake in intakes), return_exceptions=True)


def _read_queues(queues: Iterable[str]) -> list[str]:
    try:
        chosen = [queues] if isinstance(queues, str) else list(queues)
        if not chosen:
            raise ValueError("is needed")
        return list(dict.fromkeys(map(names.name, chosen)))
    except ValueError as error:
        raise ImproperlyConfigured(f"a queue's name {error}") from None
