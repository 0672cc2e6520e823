"""The loop that takes messages while the worker has room, hands them over and acks them."""

import asyncio
import contextlib
import functools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn, Self

import kombu
from celery import Celery
from celery.app.task import Context

from aqworker.config import names
from aqworker.errors import AqworkerError, ImproperlyConfigured, InvalidArgument, read
from aqworker.integrations.celery import jobs
from aqworker.integrations.celery.intake import tokens
from aqworker.integrations.celery.intake.backpressure import Backpressure
from aqworker.integrations.celery.intake.conversion import Converter, NewJob, RefusedMessage
from aqworker.integrations.celery.intake.feed import Feed
from aqworker.integrations.celery.intake.hand_back import HandBack
from aqworker.integrations.celery.intake.hand_over import HandOver, IntakeEvents
from aqworker.integrations.celery.intake.sources import Quotas, TakenMessage
from aqworker.runtime.outages import Outages
from aqworker.runtime.timing import spawn, stop
from aqworker.worker.wiring import Owner, Parts

logger = logging.getLogger("aqworker")

_KEEP_ALIVE_INTERVAL = 1.0


class _Route(NamedTuple):
    source: kombu.Queue
    queue: str
    """Where its jobs wait."""


class Intake:
    """`async with` connects to Celery's broker, and declares the queues."""

    def __init__(
        self,
        celery_app: Celery,
        queues: Iterable[kombu.Queue],
        worker: Owner,
        parts: Parts,
        refuse: Callable[[Context, Exception], Awaitable[None]],
        listener: IntakeEvents,
    ) -> None:
        self.is_revoked: Callable[[Context], bool] = lambda request: False
        self._celery_app, self._worker, self._parts = celery_app, worker, parts
        self._routes = {queue.name: self._route(queue) for queue in queues}
        backend, settings = parts.backend, worker.settings
        self._feed = feed = Feed(celery_app)
        self._backpressure = Backpressure(backend, settings, parts.queue_consumers, parts.held_runs)
        self._converter = Converter(
            celery_app, parts.tasks, backend.broker.max_delay, feed.source.urgency
        )
        self._hand_over = HandOver(
            backend, settings, parts.outages, refuse, lambda job: self.is_revoked(job), listener
        )
        self._outages = Outages(
            lambda _: settings.broker_connection_retry, lambda: feed.call(lambda: None)
        )
        parts.bridge_outages.append(self._outages)
        self._handing_over = asyncio.Lock()
        self._served: dict[str, _Route] = {}
        """The routes whose jobs can go back to Celery, including any that have been cancelled."""
        self._unstarted = Counter[str]()
        self._has_begun = False

    async def __aenter__(self) -> Self:
        try:
            for route in self._routes.values():
                await self._feed.declare(route.source)
        except BaseException:
            await self._feed.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._feed.close()
        if self._has_begun and not self._worker.is_torn_down():
            await self._hand_back()

    @property
    def queues(self) -> list[str]:
        """The names of the Celery queues from which it takes."""
        return list(self._routes)

    async def add_queue(self, name: str, **options: Any) -> None:
        """Take from one more queue. Unless the app knows it, the options say how to declare it."""
        route = self._route(self._find_queue(read("a queue's name", names.name, name), options))
        try:
            await self._feed.declare(route.source)
        except ImproperlyConfigured as error:
            raise InvalidArgument(str(error)) from None
        await self._consume([route])
        self._routes[route.source.name] = route
        self._feed.wake()

    async def cancel_queue(self, name: str) -> None:
        """Take no more from a queue. The jobs that have come from it still run."""
        read("a queue's name", names.name, name)
        self._routes = {
            own: route
            for own, route in self._routes.items()
            if name not in (own, jobs.shown_name(route.source))
        }
        self._feed.wake()

    @contextlib.asynccontextmanager
    async def taking(self) -> AsyncIterator[None]:
        await self._consume(list(self._routes.values()))
        self._has_begun = True
        services = list(map(self._parts.supervisor.spawn, (self._run(), self._keep_alive())))
        try:
            yield
        finally:
            # A hand-over that is cut short is repeated, and with no store its tasks then run twice.
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._worker.settings.broker_connection_timeout):
                        await self._handing_over.acquire()
            finally:
                await stop(*services)
                await self._feed.close()
                reserved = self._parts.held_runs.reserved()
                self._unstarted.update(run.queue for run in reserved if not run.permit)

    def _route(self, source: kombu.Queue) -> _Route:
        return _Route(source, jobs.queue_of(source, self._worker.hostname))

    def _find_queue(self, name: str, options: Mapping[str, Any]) -> kombu.Queue:
        known: Any = self._celery_app.amqp.queues
        given = {option: value for option, value in options.items() if value is not None}
        try:
            if (
                name not in known
                and name not in known.aliases
                and (given or not known.create_missing)
            ):
                known.add(name, **{"exchange": name, "exchange_type": "direct"} | given)
            queue: kombu.Queue = known[name]
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"cannot declare the queue {name!r}: {error}") from None
        return queue

    async def _consume(self, routes: list[_Route]) -> None:
        shared = {route.queue: route for route in routes if not jobs.is_private(route.source)}
        await self._parts.queue_consumers.add_queues([route.queue for route in routes])
        if shared:
            await self._parts.backend.broker.note_queues(shared)
        self._served |= shared

    async def _hand_back(self) -> None:
        settings, feed = self._worker.settings, Feed(self._celery_app)
        timeout = settings.broker_connection_timeout
        cutoff = asyncio.get_running_loop().time() + 2 * timeout
        hand_back = HandBack(self._parts.backend, settings, feed, cutoff)
        drained = [q for q in self._parts.queue_consumers.queues if q.startswith(jobs.PREFIX)]
        queues = sorted({*self._served, *drained})
        try:
            async with asyncio.timeout_at(cutoff + timeout):
                for source, queue in self._served.values():
                    await hand_back.move(source, queue, self._unstarted[queue])
                for queue in queues:
                    await hand_back.warn_of_rest(queue)
        except Exception as error:  # the jobs are safe where they are
            template = "cannot make sure that none of %s still has tasks from Celery: %s"
            logger.warning(template, ", ".join(queues), str(error) or "that took too long")
        finally:
            await feed.close()

    async def _run(self) -> NoReturn:
        retry, quotas = self._outages.retry_until_available, await self._quotas()
        while True:
            if batch := await self._take(quotas):
                async with self._handing_over:
                    await self._hand_over(batch)
                    self._backpressure.count(each for each in batch if isinstance(each, NewJob))
                    quotas = await self._quotas()
                    await self._ack([each.taken for each in batch], quotas)
            else:
                await retry(functools.partial(self._wait, quotas))
                quotas = await self._quotas()

    async def _quotas(self) -> Quotas:
        routes = self._open_routes()
        count = functools.partial(
            self._backpressure.quotas, [route.queue for route in routes.values()]
        )
        room = await self._parts.outages.retry_until_available(count)
        return {name: room[route.queue] for name, route in routes.items()}

    def _open_routes(self) -> dict[str, _Route]:
        return {
            name: each
            for name, each in self._routes.items()
            if self._backpressure.is_open(each.queue)
        }

    async def _take(self, quotas: Quotas) -> list[NewJob | RefusedMessage]:
        def take(routes: Mapping[str, _Route]) -> list[NewJob | RefusedMessage]:
            taken = self._feed.source.take(
                {name: quotas[name] for name in quotas if name in routes}
            )
            return [self._converter.convert(each, *routes[each.queue]) for each in taken]

        return await self._outages.retry_until_available(
            lambda: self._feed.call(take, self._open_routes())
        )

    async def _ack(self, done: list[TakenMessage], quotas: Quotas) -> None:
        ack = functools.partial(self._feed.call, self._feed.source.ack, done, quotas)
        if await self._outages.retry_until_available(ack):
            with contextlib.suppress(AqworkerError):  # they expire
                await tokens.forget(self._parts.backend.store, done)

    async def _wait(self, quotas: Quotas) -> None:
        """Wait for a message in a queue that has room, or for room in another."""
        arrival = self._feed.wait(quotas)
        if not all(quotas.values()):
            room = spawn(self._backpressure.until_changed())
            try:
                await asyncio.wait([arrival, room], return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                arrival.cancel()
                raise
            finally:
                await stop(room)
            if not arrival.done():
                self._feed.wake()
        await arrival

    async def _keep_alive(self) -> NoReturn:
        keep_alive = functools.partial(self._feed.call, self._feed.source.keep_alive)
        while True:
            await self._outages.retry_until_available(keep_alive)
            await asyncio.sleep(_KEEP_ALIVE_INTERVAL)
