"""Declaring a command. Its dispatch, command line and help all come from the one function."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeVar

from aqworker.control.shapes import RequestInfo
from aqworker.errors import ImproperlyConfigured
from aqworker.formats.codec import TaskCodec, signature_of

Kind = Literal["control", "inspect"]
Handler = TypeVar("Handler", bound=Callable[..., object])


class WorkerHandle(Protocol):
    """What a custom command can see of its worker, and do to it."""

    @property
    def hostname(self) -> str:
        """The node's name."""

    @property
    def queues(self) -> Sequence[str]:
        """The queues that it consumes."""

    @property
    def concurrency(self) -> int:
        """The size of its pool."""

    @property
    def prefetch_count(self) -> int:
        """How many tasks it may hold, running or reserved."""

    def change_prefetch_count(self, by: int) -> None:
        """Hold more tasks, or with a negative number fewer."""

    def active(self) -> list[RequestInfo]:
        """Describe the tasks that are running."""

    def reserved(self) -> list[RequestInfo]:
        """Describe the tasks that it holds and has not started."""

    def stop(self, *, cold: bool = False) -> None:
        """Begin to shut down."""


class Command:
    """A command or parameter whose name starts with an underscore is kept off the command line."""

    def __init__(self, function: Callable[..., object], kind: Kind) -> None:
        if not inspect.isfunction(function) or not signature_of(function).parameters:
            raise ImproperlyConfigured(
                f"a command is a function whose first parameter takes the worker, not {function!r}"
            )
        self.function = function
        self.kind = kind
        self.name = function.__name__
        self.help = inspect.getdoc(function) or ""

    @functools.cached_property
    def codec(self) -> TaskCodec:
        """Checks and decodes the command's arguments."""
        return TaskCodec(self.name, self.function, skip=1)

    async def run(self, worker: object, arguments: dict[str, Any]) -> object:
        """Call the command's function, and return its reply."""
        result = self.function(worker, **arguments)
        if inspect.isawaitable(result):
            result = await result
        if self.kind == "control" and not isinstance(result, dict):
            return {"ok": "done" if result is None else str(result)}
        return result


class Registry:
    """A decorator that declares commands of one kind."""

    def __init__(self, kind: Kind) -> None:
        self._kind: Kind = kind
        self.commands: dict[str, Command] = {}

    def __call__(self, function: Handler) -> Handler:
        self.commands[function.__name__] = Command(function, self._kind)
        return function
