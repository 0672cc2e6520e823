"""When a failed task is tried again."""

import random

from aqworker.config import units
from aqworker.errors import ImproperlyConfigured, read


class Retry:
    """A task's retry policy.

    `attempts` counts every try, the first included. An exception is retried if it matches `on`,
    or is an exception group with such a member. `RetryLater` is retried whatever `on` says, so
    `Retry(attempts=5, on=RetryLater)` caps it and retries nothing else.

    The wait starts at `backoff` seconds and doubles each time, up to `max_backoff`. With `jitter`,
    each wait is shortened by up to half, so that tasks which failed together retry apart.
    """

    def __init__(
        self,
        attempts: int = 3,
        *,
        on: type[BaseException] | tuple[type[BaseException], ...] = Exception,
        backoff: units.Duration = 1.0,
        max_backoff: units.Duration = 600.0,
        jitter: bool = True,
    ) -> None:
        self.attempts = read("Retry: attempts", units.count, attempts, ImproperlyConfigured)
        """The most times that a job is tried, the first included."""
        self.on = read("Retry: on", _exception_classes, on, ImproperlyConfigured)
        """The exception classes that are retried."""
        self.backoff = read("Retry: backoff", units.seconds, backoff, ImproperlyConfigured)
        """The seconds to wait after the first attempt."""
        longest = read("Retry: max_backoff", units.seconds, max_backoff, ImproperlyConfigured)
        self.max_backoff = max(self.backoff, longest)
        """The longest wait, in seconds."""
        self.jitter = jitter
        """Whether each wait is shortened at random, by up to half."""

    def delay_after(self, attempt: int) -> float:
        """Return the seconds to wait after the given attempt, counted from 1."""
        return self.shortest_delay_after(attempt) * (random.uniform(1, 2) if self.jitter else 1)

    def shortest_delay_after(self, attempt: int) -> float:
        """Return the least that `delay_after` can be, given the jitter."""
        delay = min(self.backoff * 2.0 ** min(attempt - 1, 64), self.max_backoff)
        return delay / 2 if self.jitter else delay

    def __repr__(self) -> str:
        return f"Retry({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def _exception_classes(value: object) -> tuple[type[BaseException], ...]:
    classes = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise ValueError(f"must be an exception class or a tuple of them, not {value!r}")
    return classes
