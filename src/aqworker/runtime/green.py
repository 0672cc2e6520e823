"""Living beside gevent, whose monkey-patching turns threads into greenlets.

asyncio keeps one running loop for each real thread. A greenlet that shares a thread with a loop
runs only if that loop yields to gevent, and Django takes it for async code. So the threads that
aqworker depends on are real ones, whether or not gevent has patched the process.
"""

import contextlib
import importlib
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_LONGEST_WAIT = 3600.0

_has_declined = False


def is_patched() -> bool:
    """Whether gevent has replaced this process's threads with greenlets."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def can_start_processes() -> bool:
    """Whether `subprocess` works in this thread. gevent's version needs the main one."""
    return not is_patched() or bool(importlib.import_module("gevent").get_hub().loop.default)


def native(module: str, name: str) -> Any:
    """Return something from the standard library, as it was before gevent patched it."""
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original(module, name)
    return getattr(importlib.import_module(module), name)


def new_lock() -> threading.Lock:
    """Return a lock for real threads. A greenlet must not yield while it holds the lock."""
    lock: threading.Lock = native("_thread", "allocate_lock")()
    return lock


def start_thread(target: Callable[[], object], name: str) -> None:
    """Run a function in a real thread, which does not keep the process from exiting."""

    def run_and_free_hub() -> None:
        try:
            target()
        finally:
            if hub := _hub():
                hub.destroy(destroy_loop=True)

    if is_patched():
        start_unlisted_thread(run_and_free_hub)
    else:
        threading.Thread(target=target, name=name, daemon=True).start()


def start_unlisted_thread(target: Callable[[], object]) -> None:
    """Like `start_thread`, for a process whose tasks may yet patch it.

    gevent mends the locks that are held, such as an import's, only if `threading` lists no other
    thread.
    """
    native("_thread", "start_new_thread")(target, ())


class RealThreads(ThreadPoolExecutor):
    """An executor that makes each call in a new thread from `start_thread`."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Start the call, and return the future of its result."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        start_thread(run, "aqworker-call")
        return future


class Inbox(Generic[T]):
    """Its maker waits for what any thread puts in. Other greenlets run in the meantime."""

    def __init__(self) -> None:
        self._hub = _hub()
        self._items: queue.SimpleQueue[T] = (
            native("queue", "SimpleQueue")()
            if self._hub is None
            else importlib.import_module("gevent.queue").Queue()
        )

    def put(self, item: T) -> None:
        """Add an item, without waiting."""
        if self._hub is None:
            self._items.put(item)
        elif loop := self._hub.loop:  # None once the waiter's thread has ended
            loop.run_callback_threadsafe(self._items.put, item)

    def get(self, seconds: float = float("inf")) -> T | None:
        """Return the next item, or None when the time is up. A signal's handler can raise here."""
        end = time.monotonic() + seconds
        # Always with a timer: a hub that has nothing of its own to wait for raises LoopExit.
        while (left := min(end - time.monotonic(), _LONGEST_WAIT)) > 0:
            try:
                return self._items.get(timeout=left)
            except queue.Empty:
                continue
        return None


def interrupt(error: BaseException) -> None:
    """From a signal's handler, raise an error in the main greenlet, whichever one was running."""
    if not (hub := _hub()):
        raise error
    hub.handle_system_error(type(error), error)


def decline_patches() -> None:
    """Have `monkey.patch_all()` do nothing, in a process that belongs to an event loop."""
    # gevent announces a patch through zope.event, which is far cheaper to import than gevent.
    with contextlib.suppress(ImportError):
        importlib.import_module("zope.event").subscribers.append(_decline)


def has_declined() -> bool:
    """Whether something has called `monkey.patch_all()` since `decline_patches`."""
    return _has_declined


def _decline(event: object) -> None:
    global _has_declined
    events = sys.modules.get("gevent.events")
    if events is not None and isinstance(event, events.GeventWillPatchAllEvent):
        _has_declined = True
        raise events.DoNotPatch


def _hub() -> Any:
    """Return this thread's gevent scheduler, if it has one."""
    local = sys.modules.get("gevent._hub_local")
    return local and local.get_hub_if_exists()
