"""The durable methods of a task that is called as a function, as in a unit test."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn


class DirectCall:
    """Steps simply run, and nothing is stored."""

    is_suspending = False

    async def step(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        value = function(*args, **kwargs)
        return await value if inspect.isawaitable(value) else value

    async def run(self, name: str, work: object) -> NoReturn:
        raise _needs_worker("run", name)

    async def sleep(self, name: str, duration: object) -> None:
        raise _needs_worker("sleep", name)

    async def wait_for(self, name: str, hint: object, timeout: object, signal: str) -> None:
        raise _needs_worker("wait_for", name)

    async def emit(self, item: object) -> None:
        pass

    def emit_sync(self, item: object) -> None:
        pass


def _needs_worker(method: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"{method}({name!r}) needs a worker, and this task was called directly. "
        "Enqueue it, in a test under aqworker's harness"
    )
