"""Starting a worker, and shutting it down warmly or coldly."""

import asyncio
import contextlib
import copy
import importlib
import logging
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

from aqworker.app import App
from aqworker.client import default_file
from aqworker.client.client import leave_deferred_blocks
from aqworker.config.plugins import require_extra
from aqworker.config.settings import CONNECTION_SETTINGS
from aqworker.drivers.backend import Backend
from aqworker.errors import (
    AqworkerError,
    BrokerUnavailable,
    ImproperlyConfigured,
    ServerRefused,
    TooManyConnections,
)
from aqworker.runtime.forks import default_signals_in_forks
from aqworker.runtime.outages import Outages
from aqworker.runtime.timing import spawn, stop
from aqworker.worker import node
from aqworker.worker.bridge import Bridge
from aqworker.worker.observe import log_routing
from aqworker.worker.run.held_runs import everything
from aqworker.worker.run.outcomes import Interrupted
from aqworker.worker.settle.effects import Observer
from aqworker.worker.wiring import Parts

logger = logging.getLogger("aqworker")


class Worker:
    """Runs an app's tasks. `async with` starts it, and shuts it down warmly on the way out."""

    running: ClassVar[set["Worker"]] = set()
    """The workers in this process."""

    def __init__(
        self,
        app: App,
        *,
        queues: Iterable[str] | None = None,
        hostname: str | None = None,
        overrides: Mapping[str, object] | None = None,
        embedded: bool = True,
        bridges: Sequence[Bridge] = (),
    ) -> None:
        self.is_embedded = embedded
        """Whether it runs inside another program, rather than as `aqworker run`."""
        self.app = app
        """The app whose tasks it runs."""
        self.settings = settings = copy.copy(app.conf)
        """The worker's own copy of the app's settings, with its overrides."""
        self._overrides = dict(overrides or {})
        settings.update(**self._overrides)
        for name in overrides or ():
            if not name.startswith(("worker_", "task_")):
                raise ImproperlyConfigured(f"{name} is the whole app's setting. Set it on the App")
        if settings.worker_http_port is not None:
            require_extra("monitor", "--http-port", "prometheus_client")
        for module in settings.imports:
            importlib.import_module(module)
        app._search_for_tasks()
        self.hostname = node.node_name(hostname)
        """The name by which remote control and events know the worker."""
        self.bridges = bridges
        """Its links to other task queues."""
        bridged = [queue for bridge in bridges for queue in bridge.queues]
        self._queues = list(dict.fromkeys([*app.choose_queues(queues, settings), *bridged]))
        if not self._queues:
            raise ImproperlyConfigured("a worker needs at least one queue")
        self.parts: Parts | None = None
        self.stop_requests = 0
        self._warm = asyncio.Event()
        self._cold = asyncio.Event()
        self._has_connected = False
        self._failure: Exception | None = None
        self._main: asyncio.Task[None] | None = None

    @property
    def stopping(self) -> bool:
        """Whether a shutdown has begun."""
        return self._warm.is_set()

    def stop(self, *, cold: bool = False) -> None:
        """Begin to shut down: let running tasks finish, or if `cold`, cancel and requeue them."""
        self.stop_requests += 1
        self._warm.set()
        if cold:
            self._cold.set()

    def fail(self, error: Exception) -> None:
        """Shut down because of an error, which `wait` then raises."""
        if self._failure is None:
            self._failure = error
            trace = None if isinstance(error, AqworkerError) else error
            logger.error("the worker has to stop: %s", error, exc_info=trace)
        self.stop()

    def is_torn_down(self) -> bool:
        return self._main is not None and self._main.cancelling() > 0

    async def wait(self) -> None:
        """Wait until the worker has stopped. Raises the error that stopped it, if one did."""
        assert self._main is not None, "the worker has not been started"
        await asyncio.wait([self._main])
        if not self._main.cancelled():
            self._main.result()

    async def __aenter__(self) -> Self:
        if self._main is not None:
            raise RuntimeError("a worker runs only once. Call app.worker() for another")
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._main = asyncio.create_task(self._serve(started), name="aqworker")
        stopped = spawn(self._warm.wait())
        try:
            ends: list[asyncio.Future[Any]] = [started, self._main, stopped]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await stop(stopped, None if started.done() else self._main)
        if not started.done():
            await self.wait()  # raises what kept it from starting, unless that was `stop`
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        cold = kind is not None and not issubclass(kind, Exception)
        if cold or not self.stopping:
            self.stop(cold=cold)
        try:
            await self.wait()
        except asyncio.CancelledError:
            assert self._main is not None
            self.stop(cold=True)
            await asyncio.wait([self._main])
            raise

    async def _serve(self, started: asyncio.Future[None]) -> None:
        leave_deferred_blocks()  # or one around the worker would hold what its tasks enqueue
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.enter_context(log_routing.for_tasks)
            self.running.add(self)
            cleanup.callback(self.running.discard, self)
            cleanup.enter_context(self.app.conf._held_by("a worker"))
            latest = {name: getattr(self.app.conf, name) for name in CONNECTION_SETTINGS}
            self.settings.update(**latest | self._overrides)
            default_file.adopt(self.settings, search=True)
            cleanup.enter_context(default_signals_in_forks())
            observers = await self._open_endpoints(cleanup)
            await Outages(self._starts_again_after).retry_until_available(
                lambda: self._start(observers, cleanup)
            )
            started.set_result(None)
            try:
                await self._warm.wait()
            except asyncio.CancelledError:
                self.stop(cold=True)
                raise
        if self._failure is not None:
            raise self._failure

    def _starts_again_after(self, error: BrokerUnavailable) -> bool:
        """A lost connection is an outage. RabbitMQ has some when workers race to declare queues."""
        lost = isinstance(error, TooManyConnections) or (
            self._has_connected and not isinstance(error, ServerRefused)
        )
        settings = self.settings
        return settings.broker_connection_retry_on_startup or (
            lost and settings.broker_connection_retry
        )

    async def _start(self, observers: list[Observer], cleanup: contextlib.AsyncExitStack) -> None:
        """Start every part, or leave none, so that this can be tried again."""
        async with contextlib.AsyncExitStack() as so_far:
            backend = Backend(self.settings, acks=True)
            so_far.push_async_callback(backend.close)
            await backend.connect_all()
            self._has_connected = True
            await backend.check_server()
            answers = {bridge.system: bridge.answer for bridge in self.bridges}
            self.parts = parts = Parts(self, backend, list(observers), answers)
            try:
                for bridge in self.bridges:
                    await so_far.enter_async_context(bridge.connected(self, parts))
                await parts.start(self._queues, so_far)
            except BaseException:
                self.parts = None
                raise
            so_far.push_async_callback(self._wind_down, parts)
            for bridge in self.bridges:
                await so_far.enter_async_context(bridge.taking())
            cleanup.push_async_exit(so_far.pop_all())

    async def _open_endpoints(self, cleanup: contextlib.AsyncExitStack) -> list[Observer]:
        """First of all, so that probes are answered while the worker waits for its broker."""
        if (port := self.settings.worker_http_port) is None:
            return []
        from aqworker.worker.observe.endpoints import Endpoints

        endpoints = Endpoints(
            self.hostname,
            self.app.tasks,
            lambda: self.parts.health if self.parts else None,
            self._warm.is_set,
        )
        await cleanup.enter_async_context(endpoints.serving(self.settings.worker_http_host, port))
        return [endpoints]

    async def _wind_down(self, parts: Parts) -> None:
        timeout = self.settings.broker_connection_timeout
        parts.held_runs.close()
        # Consumers stop before anything is given back, or it would come straight back here.
        await asyncio.gather(parts.queue_consumers.stop(), parts.keyed_intake.stop())
        parts.held_runs.give_back()
        await self._unless_cold(self._let_finish(parts), self.settings.worker_shutdown_timeout)
        parts.held_runs.cancel(everything, Interrupted())
        await parts.held_runs.until_idle()
        await self._unless_cold(parts.settler.flush(), 5 * timeout)
        try:
            await asyncio.wait_for(parts.settler.flush(), timeout)
        except TimeoutError:
            logger.error("stopping with some tasks unsettled. They will run again")

    async def _let_finish(self, parts: Parts) -> None:
        requeueing = spawn(parts.stranded_runs.run())
        try:
            await parts.held_runs.until_idle()
        finally:
            await stop(requeueing)

    async def _unless_cold(self, work: Awaitable[None], seconds: float | None) -> None:
        waits = [asyncio.ensure_future(work), spawn(self._cold.wait())]
        try:
            await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await stop(*waits)
