"""Making the event loops that aqworker owns, and running them."""

import asyncio
import contextlib
import warnings
from collections.abc import Coroutine
from typing import Any

_NEEDS_ASYNCIO = (
    "Can't patch loop of type",
    "this event loop is already running",
    "asyncio.run() cannot be called from a running event loop",
    "Cannot run the event loop while another loop is running",
    "attached to a different loop",
)


def main_loop(kind: str) -> asyncio.AbstractEventLoop:
    """Return the loop for a process that has imported the app. `kind` is from `worker_loop`."""
    if kind == "uvloop":
        import uvloop

        return uvloop.new_event_loop()
    # A library may have bound itself to `get_event_loop()` while it was imported.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
        loop = asyncio.get_event_loop()
        if isinstance(loop, asyncio.SelectorEventLoop) and not loop.is_closed():
            return loop
    return asyncio.SelectorEventLoop()


def run_on(loop: asyncio.AbstractEventLoop, main: Coroutine[Any, Any, None]) -> None:
    """Not asyncio.run, which would wait for ever on a coroutine that ignores its cancellation."""
    mend_current_task()
    asyncio.set_event_loop(loop)
    running = loop.create_task(main)
    while not running.done():
        # asyncio lets these out of any task, such as one that a user's coroutine has started.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_until_complete(running)
    running.result()


def cancel_leftovers(loop: asyncio.AbstractEventLoop, patience: float) -> bool:
    """Cancel the tasks of a loop that has stopped, and say whether all have ended in time."""
    if leftovers := asyncio.all_tasks(loop):
        for task in leftovers:
            task.cancel()
        loop.run_until_complete(asyncio.wait(leftovers, timeout=patience))
    return not asyncio.all_tasks(loop)


def close(loop: asyncio.AbstractEventLoop) -> None:
    """Close a loop that has no tasks left."""
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


def mend_current_task() -> None:
    """Let `current_task` see the pure-Python tasks that nest_asyncio has asyncio make.

    Since Python 3.14 it sees only those written in C, so every `asyncio.timeout` would raise.
    """
    tasks: Any = asyncio.tasks
    if asyncio.Task is tasks._PyTask and tasks.current_task is getattr(tasks, "_c_current_task", 0):

        def current_task(loop: asyncio.AbstractEventLoop | None = None) -> Any:
            return tasks._py_current_task(loop) or tasks._c_current_task(loop)

        asyncio.current_task = tasks.current_task = current_task


def suggest_asyncio(error: BaseException) -> None:
    """Add a note to an error that a coroutine may have met only because it runs on uvloop."""
    on_uvloop = not isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop)
    is_bare = type(error) in (RuntimeError, ValueError) and not hasattr(error, "__notes__")
    if on_uvloop and is_bare and any(text in repr(error) for text in _NEEDS_ASYNCIO):
        error.add_note(
            "The worker runs on uvloop. If this code needs asyncio's own loop, as nest_asyncio "
            "does, start the worker with --loop asyncio"
        )
