"""Making the event loops that aqworker owns, and running them."""

import asyncio
import contextlib
import warnings
from collections.abc import Coroutine
from typing import Any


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
