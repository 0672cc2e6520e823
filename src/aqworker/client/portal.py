"""A loop that all synchronous callers share, in a thread of its own."""

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from aqworker.errors import WouldDeadlock
from aqworker.runtime import green, loops

T = TypeVar("T")

_CALLS_GRACE = 1.0
_CLOSING_TIME = 10.0


class Portal:
    """The thread starts at the first call, and again after `close`."""

    def __init__(self) -> None:
        self._thread: _LoopThread | None = None
        self._lock = green.new_lock()

    @property
    def is_open(self) -> bool:
        """Whether there is a thread for `close` to end."""
        return self._thread is not None

    def call(self, function: Callable[[], Awaitable[T]]) -> T:
        """Await `function()` with the caller's context variables, and return its result.

        An exception that interrupts the wait, such as KeyboardInterrupt, cancels the call.
        """
        call, thread = _Call(function), None
        try:
            with self._lock:
                thread = self._thread = self._thread or _LoopThread()
                thread.begin(call)  # the call can be running before this returns
            call.caller.wait()
        except BaseException:
            if thread is not None:
                thread.cancel(call)
            raise
        return call.result()

    def close(self) -> None:
        """Close the loop and its connections. A caller that is still waiting keeps them open."""
        with self._lock:
            thread, self._thread = self._thread, None
        if thread is not None:
            thread.close()


class WaitingCaller:
    """The thread or greenlet that waits in `Portal.call`, and does work that only it may do."""

    def __init__(self) -> None:
        self._inbox: green.Inbox[Callable[[], None] | None] = green.Inbox()
        self._outcomes: list[asyncio.Future[Any]] = []
        self._has_left = False

    async def run(self, function: Callable[[], T]) -> T:
        """Have the caller run `function()`, and return its result."""
        if self._has_left:
            raise asyncio.CancelledError
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._outcomes.append(outcome)
        self._inbox.put(lambda: _run_into(outcome, function))
        try:
            return await outcome
        finally:
            self._outcomes.remove(outcome)

    def wait(self) -> None:
        """In the caller: run what the loop asks for, until `dismiss`."""
        while work := self._inbox.get():
            work()

    def dismiss(self) -> None:
        """On the loop: end the wait, and cancel whatever still counts on the caller."""
        self._has_left = True
        for outcome in self._outcomes:
            outcome.cancel()
        self._inbox.put(None)


waiting_caller: contextvars.ContextVar[WaitingCaller | None] = contextvars.ContextVar(
    "aqworker_caller", default=None
)
"""Who waits for the current coroutine, if that runs for a `_sync` method."""


def refuse_on_loop(method: str, instead: str) -> None:
    """The loop may be the one that has to run the job, or to receive its result."""
    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop()
        raise WouldDeadlock(
            f"{method}() would block this thread's event loop, which the job may need. "
            f"Write `{instead}`, or call the synchronous code through asyncio.to_thread()"
        )


def _run_into(outcome: asyncio.Future[T], function: Callable[[], T]) -> None:
    """An interruption, such as KeyboardInterrupt, is no outcome: it ends the caller's wait."""

    def report(setter: Callable[[Any], object], value: object) -> None:
        with contextlib.suppress(RuntimeError):  # it was cancelled, and the loop has closed
            outcome.get_loop().call_soon_threadsafe(lambda: outcome.done() or setter(value))

    if not outcome.cancelled():
        try:
            result = function()
        except Exception as error:
            report(outcome.set_exception, error)
        else:
            report(outcome.set_result, result)


class _Call(Generic[T]):
    def __init__(self, function: Callable[[], Awaitable[T]]) -> None:
        self.context = contextvars.copy_context()
        self.caller = WaitingCaller()
        self._function = function
        self._error: BaseException | None = None

    async def run(self) -> None:
        waiting_caller.set(self.caller)
        try:
            self._value = await self._function()
        except BaseException as error:  # even SystemExit is the caller's
            self._error = error

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value


class _LoopThread:
    def __init__(self) -> None:
        self._calls: dict[object, asyncio.Task[None]] = {}
        self._closing = asyncio.Event()
        self._closer: green.Inbox[None] | None = None
        # The loop is made in its own thread, to which gevent binds its selector.
        made = green.native("queue", "SimpleQueue")()
        green.start_thread(lambda: self._run(made.put), "aqworker-portal")
        if isinstance(loop := made.get(), Exception):
            raise loop
        self._loop: asyncio.AbstractEventLoop = loop

    def begin(self, call: _Call[T]) -> None:
        if asyncio._get_running_loop() is self._loop:
            raise RuntimeError(
                "a _sync method would wait for the event loop that it was called from. "
                "Await the method without _sync"
            )
        self._loop.call_soon_threadsafe(self._begin, call)

    def cancel(self, call: _Call[T]) -> None:
        with contextlib.suppress(RuntimeError):  # the call has ended, and the loop has closed
            self._loop.call_soon_threadsafe(
                lambda: call in self._calls and self._calls[call].cancel()
            )

    def close(self) -> None:
        self._closer = closed = green.Inbox[None]()
        self._loop.call_soon_threadsafe(self._closing.set)
        closed.get(_CLOSING_TIME)

    def _run(self, tell: Callable[[asyncio.AbstractEventLoop | Exception], None]) -> None:
        try:
            loop = asyncio.SelectorEventLoop()
        except Exception as error:  # such as too many open files
            tell(error)
            return
        loop.set_default_executor(green.RealThreads())
        tell(loop)
        try:
            loops.run_on(loop, self._serve())
            loops.cancel_leftovers(loop, _CLOSING_TIME)  # a session closes when it is cancelled
            loops.close(loop)
        finally:
            self._release_closer()

    async def _serve(self) -> None:
        await self._closing.wait()
        if self._calls:
            asyncio.get_running_loop().call_later(_CALLS_GRACE, self._release_closer)
            await asyncio.wait(self._calls.values())

    def _begin(self, call: _Call[T]) -> None:
        def end(_: object) -> None:
            del self._calls[call]
            call.caller.dismiss()

        self._calls[call] = task = self._loop.create_task(call.run(), context=call.context)
        task.add_done_callback(end)

    def _release_closer(self) -> None:
        closer, self._closer = self._closer, None
        if closer is not None:
            closer.put(None)
