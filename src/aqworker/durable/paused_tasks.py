"""What a paused asyncio task awaits, until when, and inside which `with` and `except` blocks.

asyncio has no public way to ask, so this reads frames and private attributes. A way of waiting that
it does not recognise looks like ordinary work, for which a job is not suspended.
"""

import asyncio
import contextlib
import gc
import inspect
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextvars import Context
from types import AsyncGeneratorType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

Task = asyncio.Task[Any]
_Future = asyncio.Future[Any]

_ANYIO, _TASKS = "anyio._backends._asyncio", "asyncio.tasks"
_EXITS = ("__exit__", "__aexit__")
_GENERATOR_BLOCKS = (contextlib._GeneratorContextManager, contextlib._AsyncGeneratorContextManager)


class Pause(NamedTuple):
    futures: list[_Future]
    """The pending ones, seen through gathers, waits and task groups."""
    deadline: float = math.inf
    """By the loop's clock, if the call that the task is paused in has a `timeout`."""


def context_of(task: Task) -> Context:
    if sys.version_info >= (3, 12):
        return task.get_context()
    found = (each for each in gc.get_referents(task) if type(each) is Context)
    return getattr(task, "_context", None) or next(found, Context())


def future_of(task: Task | None) -> _Future | None:
    """Return what the task is paused at, unless it is running or about to."""
    return getattr(task, "_fut_waiter", None)


def pause_of(task: Task, siblings: Iterable[Task] = ()) -> Pause:
    """`as_completed` is seen through only if its tasks are among the `siblings`."""
    if (future := future_of(task)) is None or future.done():
        return Pause([])
    for frame in _frames(task):
        if _is(frame, "_wait_for_one", _TASKS):
            return _of_as_completed(siblings)
        if _is(frame, "_wait", _TASKS):
            return _of_wait(frame.f_locals["fs"], frame.f_locals)
        if _is(frame, "wait_for", _TASKS) and "waiter" in frame.f_locals:  # before Python 3.12
            return _of_wait([frame.f_locals["fut"]], frame.f_locals)
        is_exit = _is(frame, "__aexit__ _aexit", "asyncio.taskgroups", _ANYIO)
        if is_exit and (members := getattr(frame.f_locals["self"], "_tasks", None)):
            return Pause([*_pending(members)])
    return Pause([*_pending([future])])


def wanted_lock(task: Task) -> object:
    """Return the lock or semaphore that a task is queuing for, or None."""
    if (future := future_of(task)) is not None and not future.done():
        for frame in _frames(task):
            if _is(frame, "acquire", "asyncio.locks", _ANYIO):
                return frame.f_locals["self"]
    return None


def blocks_around(task: Task) -> list[object]:
    """Return the context managers that a task has entered, and not left."""
    return [block for link in _links(task) for block in _blocks_in(link)]


def deadline_of(block: Any) -> float:
    """Return when a timeout or a cancel scope expires, by the loop's clock."""
    if type(block) is asyncio.Timeout:
        return _due(getattr(block, "_timeout_handler", None))
    is_anyios = type(block).__module__ == _ANYIO
    return _due(getattr(block, "_timeout_handle", None)) if is_anyios else math.inf


def error_in_hand(task: Task) -> BaseException | None:
    """Return what `sys.exception()` would in the task. A coroutine refers to that last."""
    found = [gc.get_referents(link)[-1] for link in _links(task)]
    return next((each for each in reversed(found) if issubclass(type(each), BaseException)), None)


def _of_wait(futures: Iterable[_Future], state: Mapping[str, Any]) -> Pause:
    return Pause([*_pending(futures)], _due(state.get("timeout_handle")))


def _of_as_completed(siblings: Iterable[Task]) -> Pause:
    names = ("_on_completion", "_handle_completion")
    callbacks = {each: _callback(each, *names) for each in siblings}
    if not (members := [each for each, callback in callbacks.items() if callback]):
        return Pause([])
    return _of_wait(members, _state_of(callbacks[members[0]]))


def _pending(futures: Iterable[_Future]) -> Iterator[_Future]:
    for each in futures:
        if each.done():
            continue
        if hasattr(each, "_children"):  # a `gather`
            yield from _pending(each._children)
        elif type(each) is asyncio.Future and (shield := _callback(each, "_outer_done_callback")):
            yield from _pending([_state_of(shield)["inner"]])
        else:
            yield each


def _callback(future: _Future, *names: str) -> Any:
    for each, _ in getattr(future, "_callbacks", None) or ():
        if getattr(each, "__module__", "") == _TASKS and each.__name__ in names:
            return each
    return None


def _state_of(callback: Any) -> Mapping[str, Any]:
    if type(callback) is MethodType:
        return {name.lstrip("_"): value for name, value in vars(callback.__self__).items()}
    return inspect.getclosurevars(callback).nonlocals


def _due(timer: Any) -> float:
    if timer is None:
        return math.inf
    return float(timer.when()) if hasattr(timer, "when") else -math.inf


def _blocks_in(coroutine: object) -> Iterator[object]:
    """A frame keeps each block's exit method on its stack: bound, or followed by its object."""
    for method, after in itertools.pairwise([*gc.get_referents(coroutine), coroutine]):
        if type(method) in (MethodType, FunctionType) and getattr(method, "__name__", "") in _EXITS:
            yield from _with_inner(getattr(method, "__self__", after))


def _with_inner(block: Any) -> Iterator[object]:
    yield block
    if issubclass(type(block), _GENERATOR_BLOCKS):
        yield from _blocks_in(block.gen)
    elif issubclass(type(block), contextlib.ExitStack | contextlib.AsyncExitStack):
        for _, method in block._exit_callbacks:
            yield from _with_inner(getattr(method, "__self__", method))


def _links(task: Task) -> Iterator[Any]:
    """Yield the coroutines and generators in which a task is paused, from the outermost."""
    link: Any = task.get_coro()
    while frame := _frame_of(link := _generator_behind(link)):
        yield link
        if inspect.isgenerator(link):  # the worker's, which drives a `coroutine` under a soft limit
            link = frame.f_locals.get("coroutine")
        else:
            link = link.ag_await if inspect.isasyncgen(link) else link.cr_await


def _generator_behind(link: object) -> object:
    """`async for` awaits an object that refers to its generator."""
    if type(link).__name__ == "async_generator_asend":
        return next(each for each in gc.get_referents(link) if type(each) is AsyncGeneratorType)
    return link


def _frames(task: Task) -> list[FrameType]:
    return [*filter(None, map(_frame_of, _links(task)))]


def _frame_of(link: object) -> FrameType | None:
    frames = (getattr(link, name, None) for name in ("cr_frame", "gi_frame", "ag_frame"))
    return next((each for each in frames if type(each) is FrameType), None)


def _is(frame: FrameType, functions: str, *modules: str) -> bool:
    return frame.f_globals.get("__name__") in modules and frame.f_code.co_name in functions.split()
