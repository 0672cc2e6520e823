"""Things that are opened once in a process and shared by its tasks, such as an HTTP client."""

import contextlib
import inspect
import logging
import traceback
from collections.abc import AsyncIterator, Callable, Collection, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, Literal, Protocol, Self, TypeVar, cast

from aqworker.config import callables, names
from aqworker.config.origins import Origin
from aqworker.errors import ImproperlyConfigured, read
from aqworker.formats.records import Failure
from aqworker.runtime import blocks

logger = logging.getLogger("aqworker")

T = TypeVar("T")
Where = Literal["worker", "pool"]
"""The processes in which a resource is opened."""
Opener = Callable[[], Iterator[T]] | Callable[[], AsyncIterator[T]]
"""A generator function that opens a resource, yields it once, and then closes it."""


class ResourceValues(dict[Hashable, object]):
    """The open resources of one worker or pool process.

    Tasks find their own worker's through their context. Other code, such as a thread that a task
    has started, has no such context and takes from any in the process.
    """

    def make_own(self) -> None:
        _own_values.set(self)

    @contextlib.contextmanager
    def shared(self) -> Iterator[Self]:
        _all_values[entry := object()] = self
        try:
            yield self
        finally:
            del _all_values[entry]


_own_values: ContextVar[ResourceValues | None] = ContextVar("aqworker_values", default=None)
_all_values: dict[object, ResourceValues] = {}


class Resource(Generic[T]):
    """Something that is opened once in a process and shared by its tasks. See `App.resource`."""

    def __init__(
        self, function: Opener[T], where: Where | None, queues: Iterable[str] | None = None
    ) -> None:
        self.is_async = callables.is_async_generator(function)
        if not (self.is_async or callables.is_generator(function)):
            raise ImproperlyConfigured(
                f"@app.resource takes a function that yields once, with no other decorator, "
                f"not {function!r}"
            )
        self.name = callables.describe(function)
        """The generator's module and name."""
        label, given = f"{self.name}: queues", () if queues is None else queues
        self.queues = read(label, names.one_or_more, given, ImproperlyConfigured)
        """The queues whose workers open it. If there are none, every worker does."""
        if queues is not None and not self.queues:
            raise ImproperlyConfigured(f"{self.name}: queues is empty, so no worker would open it")
        if where not in (None, "worker", "pool"):
            raise ImproperlyConfigured(f"{self.name}: where is 'worker' or 'pool', not {where!r}")
        if self.is_async and where == "pool":
            raise ImproperlyConfigured(f"{self.name}: the pool has no event loop. Use a plain def")
        self.in_worker = where != "pool"
        self.in_pool = where != "worker" and not self.is_async
        self.origin = Origin.here()
        is_named = inspect.isfunction(function) and "<" not in self.name
        self.key: Hashable = self.name if is_named else self
        """The same after a reload. Closures and bound methods share a name with their siblings."""
        self._function: Any = function
        self._replacements: list[T] = []

    def get(self) -> T:
        """Return what the generator has yielded in this process."""
        if self._replacements:
            return self._replacements[-1]
        for values in (_own_values.get(), *_all_values.values()):
            if values and self.key in values:
                return cast(T, values[self.key])
        places = {(True, True): "workers and their pools", (False, True): "the pool"}
        of_queues = f"only for the queues {', '.join(self.queues)}, " if self.queues else ""
        raise RuntimeError(
            f"the resource {self.name} is not open here. It is opened in "
            f"{places.get((self.in_worker, self.in_pool), 'workers, but not their pools')}, "
            f"{of_queues}after those that are declared before it. "
            "In a test, use its .replaced(value)"
        )

    @blocks.contextmanager
    def replaced(self, value: T) -> Iterator[T]:
        """Have `get` return `value` within a block, for a test. Workers then do not open it."""
        self._replacements.append(value)
        try:
            yield value
        finally:
            self._replacements.pop()

    @property
    def is_replaced(self) -> bool:
        return bool(self._replacements)

    @property
    def modules(self) -> list[str]:
        """What another process must import to have this resource."""
        return callables.modules_for(self._function, self.origin)

    def is_for(self, queues: Collection[str]) -> bool:
        return not self.queues or any(queue in queues for queue in self.queues)

    def may_replace(self, old: "Resource[Any]") -> bool:
        return callables.may_replace(self._function, self.origin, old._function, old.origin)

    def needs_opening(self, values: ResourceValues) -> bool:
        return not self.is_replaced and self.key not in values

    @contextlib.contextmanager
    def opened(self, values: ResourceValues) -> Iterator[None]:
        with self._explained(values), contextlib.contextmanager(self._function)() as value:
            values[self.key] = value
            yield

    @contextlib.asynccontextmanager
    async def opened_async(self, values: ResourceValues) -> AsyncIterator[None]:
        with self._explained(values):
            async with contextlib.asynccontextmanager(self._function)() as value:
                values[self.key] = value
                yield

    def __repr__(self) -> str:
        return f"<Resource {self.name}>"

    @contextlib.contextmanager
    def _explained(self, values: ResourceValues) -> Iterator[None]:
        """A failure to open stops the start. A later one is logged, and the others still close."""
        try:
            yield
        except Exception as error:
            if self.key in values:
                logger.exception("the resource %s failed", self.name)
                return
            frames = traceback.extract_tb(error.__traceback__)
            own = [each for each in frames if self.name.endswith(f".{each.name}")]
            place = f" ({own[0].filename}, line {own[0].lineno})" if own else ""
            raise ImproperlyConfigured(
                f"the resource {self.name} could not open: {Failure.of(error)}{place}"
            ) from error
        finally:
            values.pop(self.key, None)


class ResourceDecorator(Protocol):
    def __call__(self, function: Opener[T], /) -> Resource[T]: ...
