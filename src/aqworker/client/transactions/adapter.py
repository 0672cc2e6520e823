"""What the libraries' adapters share: where a statement runs, and how a value is refused."""

import asyncio
import contextlib
import weakref
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import Self, TypeVar

from aqworker.client.portal import waiting_caller
from aqworker.drivers.transaction import Transaction
from aqworker.errors import EnqueueFailed, InvalidArgument

T = TypeVar("T")

# By loop and by the id of a connection, which a lock's users keep alive.
_locks: weakref.WeakValueDictionary[tuple[object, int], asyncio.Lock] = (
    weakref.WeakValueDictionary()
)


class SyncAdapter(Transaction):
    """A blocking connection, which only the thread or greenlet that enqueues may touch."""

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[Self]:
        # Waiting callers send one at a time, and may share a source that is per thread.
        async with contextlib.nullcontext() if waiting_caller.get() else _lock_of(self.source):
            yield self

    async def select(self, expression: str, argument: str) -> str:
        return await self.run(lambda: self._select(expression, argument))

    async def run(self, function: Callable[[], T]) -> T:
        """Call `function` where the application uses its connection."""
        caller = waiting_caller.get()
        return function() if caller is None else await caller.run(function)

    @abstractmethod
    def _select(self, expression: str, argument: str) -> str: ...


class AsyncAdapter(Transaction):
    """A connection that belongs to the application's loop, and runs one statement at a time."""

    def __init__(self, source: object) -> None:
        super().__init__(source)
        self._is_open: Callable[[], bool] | None = None

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[Self]:
        if waiting_caller.get() is not None:
            raise invalid(
                f"is an async {type(self.source).__name__}, which a _sync method cannot use. "
                "Await the method without _sync, as in `await task.options(...).enqueue()`"
            )
        pinned = type(self)(self.source)
        pinned._is_open = self._watch_transaction()
        async with _lock_of(self.source):
            yield pinned

    async def select(self, expression: str, argument: str) -> str:
        self._require_open()
        return await self._select(expression, argument)

    def _require_open(self) -> None:
        if self._is_open is not None and not self._is_open():
            raise EnqueueFailed(
                "the transaction ended while this enqueue was under way, so nothing was enqueued. "
                "Await every enqueue before the commit or the rollback"
            )

    @abstractmethod
    def _watch_transaction(self) -> Callable[[], bool] | None:
        """If a transaction is open, return a function that tells whether it still is."""

    @abstractmethod
    async def _select(self, expression: str, argument: str) -> str: ...


def _lock_of(source: object) -> asyncio.Lock:
    return _locks.setdefault((asyncio.get_running_loop(), id(source)), asyncio.Lock())


def statement(expression: str, placeholder: str) -> str:
    return "SELECT " + expression.replace("$1", placeholder)


def as_text(value: str | bytes) -> str:
    """psycopg returns text as bytes if the connection's encoding is SQL_ASCII."""
    return value if isinstance(value, str) else value.decode()


def unsupported(value: object, advice: str) -> ValueError:
    """Names only the type, since a URL or an engine may show a password."""
    kind = value.__class__
    name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")
    return ValueError(f"must be a session or a connection, not {name}. {advice}")


def closed() -> ValueError:
    return ValueError(
        "is a connection that is not open. Enqueue inside the block that holds the connection, "
        "before the commit"
    )


def invalid(problem: str) -> InvalidArgument:
    return InvalidArgument(f"the option 'transaction' {problem}")


def not_postgres(database: str) -> InvalidArgument:
    return invalid(
        f"leads to {database}, and only PostgreSQL can commit a task with your data. "
        "Enqueue after the commit instead, or in a test use aqworker.testing.Harness"
    )
