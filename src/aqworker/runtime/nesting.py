"""Helping code that runs an event loop inside another, as nest_asyncio lets it."""

import asyncio
import importlib.util
import sys
from typing import Any

_NEEDS_ASYNCIO = (
    "Can't patch loop of type",
    "this event loop is already running",
    "asyncio.run() cannot be called from a running event loop",
    "Cannot run the event loop while another loop is running",
    "attached to a different loop",
)

_tasks: Any = asyncio.tasks


def suggest_asyncio(error: BaseException) -> None:
    """Add a note to an error that a coroutine may have met only because it runs on uvloop."""
    if type(error) not in (RuntimeError, ValueError) or hasattr(error, "__notes__"):
        return
    text = error.args[0] if error.args and isinstance(error.args[0], str) else ""
    on_uvloop = not isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop)
    if (
        on_uvloop
        and "nest_asyncio" in sys.modules
        and any(symptom in text for symptom in _NEEDS_ASYNCIO)
    ):
        error.add_note(
            "The worker runs on uvloop, and nest_asyncio needs asyncio's own loop. "
            "Start the worker with --loop asyncio"
        )


def prepare_for_nest_asyncio() -> None:
    """Keep nest_asyncio from breaking asyncio on Python 3.14. Call this before it is applied.

    It switches asyncio to its pure-Python tasks. In 3.14 those note the current task apart from
    the tasks written in C, so `current_task` misses them and every `asyncio.timeout` raises, the
    worker's own too. This has both kinds keep one record again.
    """
    if sys.version_info[:2] == (3, 14) and importlib.util.find_spec("nest_asyncio"):
        _tasks._py_enter_task = _tasks._c_enter_task
        _tasks._py_leave_task = _tasks._c_leave_task
        _tasks._py_swap_current_task = _tasks._c_swap_current_task
        _tasks._current_tasks = _CurrentTasks()


class _CurrentTasks:
    """Stands for the dict in which nest_asyncio sets aside a loop's current task."""

    def get(self, loop: asyncio.AbstractEventLoop) -> object:
        return _tasks._c_current_task(loop)

    def pop(self, loop: asyncio.AbstractEventLoop, default: None) -> object:
        return _tasks._c_swap_current_task(loop, default)

    def __setitem__(self, loop: asyncio.AbstractEventLoop, task: object) -> None:
        _tasks._c_swap_current_task(loop, task)
