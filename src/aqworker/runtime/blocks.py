"""Context managers for the blocks in which an app's own code runs."""

import functools
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from types import TracebackType
from typing import ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")


def contextmanager(function: Callable[P, Iterator[T]]) -> Callable[P, AbstractContextManager[T]]:
    """Like contextlib's, but the block's exception is neither swallowed nor assigned to.

    contextlib sets `__traceback__`. A frozen dataclass refuses that, and so a FrozenInstanceError
    would take the place of the app's exception.
    """

    @functools.wraps(function)
    def make(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[T]:
        return _Block(cast(Generator[T, None, None], function(*args, **kwargs)))

    return make


def is_passed_on(raised: BaseException, thrown: object) -> bool:
    """Return whether a generator has only let through what was thrown into it."""
    # It turns a StopIteration into a RuntimeError.
    return raised is thrown or (isinstance(thrown, StopIteration) and raised.__cause__ is thrown)


class _Block(AbstractContextManager[T]):
    def __init__(self, steps: Generator[T, None, None]) -> None:
        self._steps = steps

    def __enter__(self) -> T:
        return next(self._steps)

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            next(self._steps, None)
            return
        try:
            self._steps.throw(error)
        except BaseException as raised:
            if not (is_passed_on(raised, error) or isinstance(raised, StopIteration)):
                raise
        error.with_traceback(trace)
