"""Limits that hold across all workers."""

from aqworker.config import units
from aqworker.errors import ImproperlyConfigured, read


class Limit:
    """Limits a task across all workers, as in `@app.task(limit=Limit(concurrency=2))`.

    `concurrency` is how many of the task's jobs may run at once. `rate` is how often one may
    start, written as `"5/s"`, `"200/m"` or `"100/h"`. Give either or both. With
    `options(limit_key=...)`, the limit applies to each key separately. A limit needs a store.
    """

    def __init__(self, *, concurrency: int | None = None, rate: str | float | None = None) -> None:
        self.concurrency: int | None = None
        """How many jobs may run at once, or None for any number."""
        self.per_second: float | None = None
        """How many jobs may start each second, or None for any number."""
        if concurrency is not None:
            self.concurrency = read(
                "Limit: concurrency", units.count, concurrency, ImproperlyConfigured
            )
        if rate is not None:
            self.per_second = read("Limit: rate", units.rate, rate, ImproperlyConfigured) or None
        if self.concurrency is None and self.per_second is None:
            raise ImproperlyConfigured("Limit needs a concurrency or a rate above zero")

    def __repr__(self) -> str:
        return f"Limit(concurrency={self.concurrency}, rate={self.per_second})"
