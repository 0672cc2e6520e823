"""One set of connections per event loop, so that an app works across loops, threads and forks."""

import asyncio
import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, TypeVar

from aqworker.backend import Backend
from aqworker.client.outbox import Outbox
from aqworker.client.plans import Draft, Plan
from aqworker.client.producer import Producer
from aqworker.client.recorder import Recorder
from aqworker.client.replies import Replies
from aqworker.errors import InvalidArgument, no_store
from aqworker.middleware import Stack
from aqworker.settings import Settings
from aqworker.timing import spawn

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal

T = TypeVar("T")


class Session:
    """An app's connections on one event loop. They close when the loop cancels its tasks."""

    def __init__(self, settings: Settings, hooks: Stack) -> None:
        hooks.follow(settings)
        self.backend = Backend(settings)
        self.recorder = Recorder(self.backend, settings)
        self._replies = Replies(self.backend.broker, 2 * settings.broker_connection_timeout)
        self.producer = Producer(self.backend, self.recorder, self._replies, hooks, settings)
        self.caller: object = None
        """Remote control's end of this session, once it has been used."""
        self.users = 0
        """How many `async with app` blocks are open on this loop."""
        self._closing = asyncio.Event()
        self._keeper = spawn(self._keep())

    @property
    def closed(self) -> bool:
        return self._keeper.done()

    def begin_closing(self) -> None:
        self._closing.set()

    async def close(self) -> None:
        self.begin_closing()
        await asyncio.shield(self._keeper)

    async def _keep(self) -> None:
        try:
            await self._closing.wait()
            await self.producer.flush()
        finally:
            self._replies.close()
            await self.producer.close()
            await self.backend.close()


class Client:
    _sessions: dict[asyncio.AbstractEventLoop, Session]
    _portal: "BlockingPortal | None"
    _portal_scope: contextlib.ExitStack
    _portal_lock: threading.Lock

    def __init__(self, settings: Settings, middleware: Stack) -> None:
        self.settings = settings
        self.middleware = middleware
        self.outbox: ContextVar[Outbox | None] = ContextVar("aqworker_outbox", default=None)
        self.queues_of_tasks: list[str] = []
        self._start_afresh()
        _clients.add(self)

    def declared_queues(self, settings: Settings | None = None) -> list[str]:
        settings = settings or self.settings
        listed = [queue.name for queue in settings.task_queues]
        routed = [route.queue for route in (settings.task_routes or {}).values() if route.queue]
        queues = [settings.task_default_queue, *listed, *routed, *self.queues_of_tasks]
        return list(dict.fromkeys(queues))

    def check_queue(self, queue: str, settings: Settings | None = None) -> None:
        settings = settings or self.settings
        if not settings.task_create_missing_queues and queue not in self.declared_queues(settings):
            raise InvalidArgument(
                f"the queue {queue!r} is not in task_queues, and task_create_missing_queues is off"
            )

    def route(self, task: str, queue: str | None, priority: int | None) -> tuple[str, int]:
        """Fill in a call's queue and priority from the first route that matches its task."""
        settings = self.settings
        for pattern, route in (settings.task_routes or {}).items():
            if fnmatchcase(task, pattern):
                if priority is None and queue in (None, route.queue or queue):
                    priority = route.priority
                queue = queue or route.queue
                break
        queue = queue or settings.task_default_queue
        self.check_queue(queue)
        if priority and priority >= settings.priorities(queue):
            raise InvalidArgument(
                f"{task}: priority {priority} needs "
                f"task_queues=[Queue({queue!r}, priorities={priority + 1})] or more"
            )
        return queue, priority or 0

    def require_store(self, what: str) -> None:
        if self.settings.store_url is None and not self.settings.broker.can_store:
            raise no_store(what)

    def session(self) -> Session:
        loop = asyncio.get_running_loop()
        session = self._sessions.get(loop)
        if session is None or session.closed:
            for ended in [other for other in list(self._sessions) if other.is_closed()]:
                self._sessions.pop(ended, None)
            session = self._sessions[loop] = Session(self.settings, self.middleware)
        return session

    def send(self, drafts: list[Draft]) -> Awaitable[None]:
        if self.outbox.get() is None:
            return self.session().producer.send(drafts)
        return self.send_plan(Plan(drafts))

    async def send_plan(self, plan: Plan) -> None:
        """Return once the broker has the messages, or a `deferred` block has them."""
        producer = self.session().producer
        if (outbox := self.outbox.get()) is not None:
            producer.check(plan)  # now, while an error can still undo the caller's transaction
            if outbox.hold(plan):
                return
        await producer.send_plan(plan)

    def run_sync(self, function: Callable[[], Awaitable[T]]) -> T:
        """Await a call on a loop that all synchronous callers share, in a thread of its own."""
        with self._portal_lock:
            if self._portal is None:
                from anyio.from_thread import start_blocking_portal

                self._portal = self._portal_scope.enter_context(start_blocking_portal())
            portal = self._portal
        return portal.call(function)

    async def close(self) -> None:
        """Close this loop's connections, and those of synchronous callers."""
        if session := self._sessions.pop(asyncio.get_running_loop(), None):
            await session.close()
        if self._portal is not None:
            await asyncio.to_thread(self._close_portal)

    @contextlib.contextmanager
    def redirected(self, **settings: object) -> Iterator[None]:
        """Use other settings for a while, with connections of their own."""
        before, sessions = dict(vars(self.settings)), self._sessions
        self._close_portal()
        self._sessions = {}
        try:
            self.settings.update(**settings)
            yield
        finally:
            self._close_portal()
            for loop, session in self._sessions.items():
                with contextlib.suppress(RuntimeError):  # it has closed with its loop
                    loop.call_soon_threadsafe(session.begin_closing)
            self._sessions = sessions
            vars(self.settings).update(before)

    def _close_portal(self) -> None:
        with self._portal_lock:
            self._portal = None
            self._portal_scope.close()

    def _start_afresh(self) -> None:
        self._sessions = {}
        self._portal = None
        self._portal_scope = contextlib.ExitStack()
        self._portal_lock = threading.Lock()


_clients: weakref.WeakSet[Client] = weakref.WeakSet()
_inherited: list[object] = []


def _disown_after_fork() -> None:
    for client in _clients:
        # Kept from the garbage collector, whose clean-up would act on the parent's sockets.
        _inherited.append(dict(vars(client)))
        client._start_afresh()


@atexit.register
def _close_portals() -> None:
    for client in list(_clients):
        client._close_portal()


os.register_at_fork(after_in_child=_disown_after_fork)
