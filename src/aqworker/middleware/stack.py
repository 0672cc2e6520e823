"""An app's middleware, nested. An error in a hook cannot change a task's outcome."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar, cast

from aqworker.config.plugins import require_extra
from aqworker.config.settings import Settings
from aqworker.context import CurrentJob, TaskInfo
from aqworker.errors import EnqueueFailed, ImproperlyConfigured, Reject, RetryLater
from aqworker.formats.error_copies import copy_error
from aqworker.formats.message import Message
from aqworker.formats.previews import HIDDEN
from aqworker.formats.records import Failure
from aqworker.middleware.base import Enqueueing, Middleware, NewJob
from aqworker.runtime import blocks

logger = logging.getLogger("aqworker")

T = TypeVar("T", Enqueueing, CurrentJob)
Returns = Callable[[object], None]
"""Takes the task's return value, which each hook then gets from its `yield`."""
Scope = Callable[[CurrentJob], contextlib.AbstractContextManager[None]]


class Stack:
    def __init__(self, find_task: Callable[[str], TaskInfo | None]) -> None:
        self._find_task = find_task
        self.layers: list[Middleware] = []
        """From the outermost. Where there is none, callers skip the stack altogether."""
        self.added: list[Middleware] = []
        self.scope: Scope | None = None
        """What a framework puts around each attempt, outside the layers. It costs less than one."""

    def add(self, middleware: Middleware) -> None:
        if not isinstance(middleware, Middleware):
            raise ImproperlyConfigured(
                f"add_middleware takes an instance of an aqworker.Middleware, not {middleware!r}"
            )
        for hook in (middleware.around_enqueue, middleware.around_run):
            if not inspect.isgeneratorfunction(hook):
                raise ImproperlyConfigured(
                    f"{hook.__qualname__} must be a plain def that yields once, with no decorator"
                )
        self.added.append(middleware)
        self.layers = [*self.layers, middleware]

    def follow(self, settings: Settings) -> None:
        """Put in the built-in middleware that the settings ask for."""
        built_in: list[Middleware] = []
        if settings.tracing:
            require_extra("otel", "the setting tracing", "opentelemetry")
            from aqworker.middleware.tracing import Tracing

            built_in.append(Tracing())
        self.layers = [*built_in, *self.added]

    def names(self) -> list[str]:
        return [type(each).__qualname__ for each in self.added]

    def new_job(self, message: Message, queue: str) -> NewJob:
        return NewJob(message, queue, self._find_task(message.task))

    @blocks.contextmanager
    def around_enqueue(self, enqueueing: Enqueueing) -> Iterator[None]:
        with contextlib.ExitStack() as nest:
            for layer in self.layers:
                try:
                    nest.enter_context(_contained(layer.around_enqueue, enqueueing))
                    _check_headers(enqueueing.headers)
                except Exception as error:
                    raise EnqueueFailed(
                        f"the middleware {type(layer).__qualname__} failed with "
                        f"{Failure.of(error)}. Nothing was enqueued"
                    ) from error
            yield

    @blocks.contextmanager
    def around_run(self, job: CurrentJob) -> Iterator[Returns]:
        result: list[object] = []
        with contextlib.ExitStack() as nest:
            for layer in self.layers:
                nest.enter_context(_contained(layer.around_run, job, result, (RetryLater, Reject)))
            yield result.append


@blocks.contextmanager
def _contained(
    hook: Callable[[T], Iterator[None]],
    subject: T,
    result: Sequence[object] = (),
    may_raise: tuple[type[Exception], ...] = (),
) -> Iterator[None]:
    """A hook as a context manager that can neither swallow an error nor add one on the way out."""
    name, steps = hook.__qualname__, cast(Generator[None, object, None], hook(subject))

    def finish(resume: Callable[[Any], None], value: object) -> None:
        try:
            with contextlib.closing(steps), contextlib.suppress(StopIteration):
                resume(value)
                raise RuntimeError("it must yield only once")
        except may_raise:
            raise
        except Exception as own:
            if not blocks.is_passed_on(own, value):
                jobs = subject.jobs if isinstance(subject, Enqueueing) else [subject]
                hidden = any(job._is_hidden for job in jobs)
                shown = copy_error(own, scrub=lambda _: HIDDEN).rebuild() if hidden else own
                logger.error(
                    "the middleware %s failed, which changes nothing", name, exc_info=shown
                )

    try:
        next(steps)
    except StopIteration:
        raise RuntimeError(f"the middleware {name} returned before its yield") from None
    try:
        yield
    except BaseException as error:
        finish(steps.throw, error)
        raise
    finish(steps.send, result[0] if result else None)


def _check_headers(headers: dict[str, str]) -> None:
    """A worker could not read a message that had any others."""
    for name, value in headers.items():
        if type(name) is not str or type(value) is not str:
            raise TypeError(f"the header {name!r} must be a str, not {type(value).__name__}")
        (name + value).encode()
