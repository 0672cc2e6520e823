"""Where an enqueue enters: middleware, then any transaction or `deferred` block, or a producer."""

import asyncio
import atexit
import contextlib
import copy
import functools
import os
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import Self, TypeVar

from aqworker.client.commit import Publish
from aqworker.client.deferred import Block, Deferred
from aqworker.client.plans import Draft, Plan
from aqworker.client.portal import Portal
from aqworker.client.producer import Producer
from aqworker.client.routing import Router
from aqworker.client.sessions import Session, Sessions
from aqworker.config.settings import Settings
from aqworker.config.urls import parse_url
from aqworker.drivers.backend import SETTINGS_OF_ONE_DRIVER
from aqworker.drivers.transaction import Transaction
from aqworker.errors import no_store
from aqworker.middleware import Enqueueing, Stack

T = TypeVar("T")

_CREDENTIALS = ("broker_credentials", "store_credentials", "outbox_credentials")
_OF_SERVERS = ("store_url", "outbox_url", *_CREDENTIALS, *SETTINGS_OF_ONE_DRIVER)


class Client:
    """Keeps a session for each event loop, so an app works across loops, threads and forks."""

    def __init__(self, settings: Settings, middleware: Stack) -> None:
        self.settings = settings
        self.middleware = middleware
        self.router = Router(settings)
        self.endless_wait: Callable[[], AbstractAsyncContextManager[None]] = contextlib.nullcontext
        """Goes around a wait for a result that has no timeout. A test harness may end the wait."""
        self.retries_background_work = True
        """Whether a suspended job is woken for work that was cut short. That takes real time."""
        self._block: ContextVar[Block | None] = ContextVar("aqworker_deferred", default=None)
        self._sessions: dict[asyncio.AbstractEventLoop, Sessions] = {}
        self._portal = Portal()
        _clients.add(self)

    def send(self, plan: Plan, deferrable: bool = True) -> Awaitable[None]:
        """Return once the broker, the plan's transaction or a `deferred` block has the messages."""
        producer = self.session().producer  # first, since a new session can add middleware
        block = self._block.get() if deferrable else None
        if self.middleware.layers or block is not None or plan.transaction is not None:
            return self._send_or_hold(plan, producer, block)
        return producer.send(plan)

    def send_one(self, draft: Draft, transaction: Transaction | None) -> Awaitable[None]:
        """Like `send`, for one call. Most need no plan, which would take a tenth of their time."""
        producer, block = self.session().producer, self._block.get()
        if self.middleware.layers or block is not None or transaction is not None:
            return self._send_or_hold(Plan([draft], transaction=transaction), producer, block)
        return producer.send_one(draft)

    async def send_through(self, plan: Plan, publish: Publish) -> bool:
        """Like `send`, but leave the messages to `publish`. No `deferred` block holds them."""
        producer = self.session().producer
        with self.through_middleware(plan):
            return await producer.committer.commit_through(producer.prepare(plan), publish)

    def deferred(self) -> Deferred:
        """The middleware sees a plan before a block holds it, and not again when it is sent."""
        return Deferred(self._block, lambda plan: self.session().producer.send(plan), self.run_sync)

    async def _send_or_hold(self, plan: Plan, producer: Producer, block: Block | None) -> None:
        with self.through_middleware(plan):
            if plan.transaction is not None:
                for draft in plan.starts:
                    draft.is_staged = True
                async with plan.transaction.turn() as transaction:
                    return await producer.send_within(plan, transaction)
            if block is not None:
                producer.prepare(plan)  # now, while an error can still fail the block
            if block is None or not block.hold(plan):
                await producer.send(plan)
        return None

    @contextlib.contextmanager
    def through_middleware(self, plan: Plan) -> Iterator[None]:
        """Let the middleware see an enqueue, and add its headers. The block does the sending."""
        if not (self.middleware.layers and plan.starts):
            yield
            return
        enqueueing = Enqueueing(
            [self.middleware.new_job(each.message, each.lane.queue) for each in plan.starts]
        )
        with self.middleware.around_enqueue(enqueueing):
            for draft in plan.starts:
                draft.message.headers = (draft.message.headers or {}) | enqueueing.headers or None
            yield

    @property
    def has_been_used(self) -> bool:
        return bool(self._sessions)

    @property
    def has_store(self) -> bool:
        return self.settings.store_url is not None or _can_store(self.settings.broker_url)

    def require_store(self, what: str) -> None:
        """Raise if the app has no store. `what` names the feature that needs one."""
        if not self.has_store:
            raise no_store(what)

    def session(self) -> Session:
        """Return this event loop's connections for the present settings."""
        return self.sessions().current()

    def sessions(self) -> Sessions:
        """Return all of this event loop's sessions."""
        loop = asyncio.get_running_loop()
        if (sessions := self._sessions.get(loop)) is None:
            for ended in [other for other in list(self._sessions) if other.is_closed()]:
                self._sessions.pop(ended, None)
            sessions = self._sessions[loop] = Sessions(self.settings, self.middleware)
        return sessions

    def run_sync(self, function: Callable[[], Awaitable[T]]) -> T:
        """Await `function()` on the loop that synchronous callers share, and return its result.

        It sees the caller's context variables. Ctrl-C, a soft time limit or a gevent timeout
        cancels it. Under gevent, other greenlets run during the wait.
        """
        return self._portal.call(function)

    async def close(self) -> None:
        """Close this loop's connections, and those of synchronous callers."""
        if sessions := self._sessions.pop(asyncio.get_running_loop(), None):
            await sessions.close()
        if self._portal.is_open:
            await asyncio.to_thread(self._portal.close)

    def close_sync(self) -> None:
        """Close the connections of synchronous callers."""
        self._portal.close()

    @contextlib.contextmanager
    def redirected(self, url: str) -> Iterator[Self]:
        """Use one other server as broker and store for a while, with connections of its own."""
        before, sessions = dict(vars(self.settings)), self._sessions
        self._portal.close()
        self._sessions = {}
        try:
            other = copy.copy(self.settings)
            other.update(broker_url=url, **{name: getattr(Settings, name) for name in _OF_SERVERS})
            vars(self.settings).update(vars(other))  # even while a dashboard holds the settings
            yield self
        finally:
            self._portal.close()
            for loop, opened in self._sessions.items():
                with contextlib.suppress(RuntimeError):  # it has closed with its loop
                    loop.call_soon_threadsafe(opened.begin_closing)
            self._sessions = sessions
            vars(self.settings).update(before)


@functools.lru_cache(maxsize=8)  # parsing takes longer than a durable step does
def _can_store(broker_url: str | None) -> bool:
    return not broker_url or parse_url(broker_url).can_store


_clients: weakref.WeakSet[Client] = weakref.WeakSet()
_inherited: list[object] = []


def leave_deferred_blocks() -> None:
    """Let no block that is open now hold what this context enqueues."""
    for client in list(_clients):
        client._block.set(None)


@contextlib.contextmanager
def outside_deferred_blocks() -> Iterator[None]:
    """Like `leave_deferred_blocks`, for the length of a block."""
    tokens = [
        client._block.set(None) for client in list(_clients) if client._block.get() is not None
    ]
    try:
        yield
    finally:
        for token in tokens:
            token.var.reset(token)


def _disown_after_fork() -> None:
    for client in _clients:
        # Kept from the garbage collector, whose clean-up would act on the parent's sockets.
        _inherited.append(dict(vars(client)))
        client._sessions, client._portal = {}, Portal()


@atexit.register
def _close_portals() -> None:
    for client in list(_clients):
        client._portal.close()


os.register_at_fork(after_in_child=_disown_after_fork)
