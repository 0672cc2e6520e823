"""Limits that hold across all workers."""

import math

from aqworker.config import names, units
from aqworker.drivers.waitlists import LimitTerms
from aqworker.errors import ImproperlyConfigured, read


class Limit:
    """Limits a task across all workers, as in `@app.task(limit=Limit(concurrency=2))`.

    `concurrency` is how many of the task's jobs may run at once. `rate` is how often one may
    start, written as `"5/s"`, `"200/m"` or `"100/h"`. Give either or both. Tasks whose limits have
    the same `name` count together. With `options(limit_key=...)`, the limit applies to each key
    separately. A limit needs a store.
    """

    def __init__(
        self,
        *,
        concurrency: int | None = None,
        rate: str | float | None = None,
        name: str | None = None,
    ) -> None:
        self.concurrency: int | None = None
        """How many jobs may run at once, or None for any number."""
        self.per_second: float | None = None
        """How many jobs may start each second, or None for any number."""
        self.name: str | None = None
        """The name under which tasks share it, or None if it is one task's own."""
        if concurrency is not None:
            self.concurrency = read(
                "Limit: concurrency", units.count, concurrency, ImproperlyConfigured
            )
        if rate is not None:
            self.per_second = read("Limit: rate", units.rate, rate, ImproperlyConfigured) or None
        if name is not None:
            self.name = read("Limit: name", names.name, name, ImproperlyConfigured)
        if self.concurrency is None and self.per_second is None:
            raise ImproperlyConfigured("Limit needs a concurrency or a rate above zero")

    def __repr__(self) -> str:
        name = "" if self.name is None else f", name={self.name!r}"
        return f"Limit(concurrency={self.concurrency}, rate={self.per_second}{name})"


def terms_of(limit: Limit, task: str) -> LimitTerms:
    """Return a task's limit as the store takes it. No slug has an @, so no names can clash."""
    gate = names.slug(task) if limit.name is None else f"@{names.slug(limit.name)}"
    return LimitTerms(gate, limit.concurrency, 1 / limit.per_second if limit.per_second else 0)


def check_apart(task: str, limit: Limit, other_task: str, other: Limit) -> None:
    """Raise if it is unclear whether, or on which terms, two tasks share a limit."""
    if limit.name is None and limit is other:
        raise ImproperlyConfigured(
            f"{other_task} and {task} have the same Limit, and it has no name. To have them share "
            "it, write Limit(..., name=...). To limit each by itself, give each a Limit of its own"
        )
    if limit.name is not None and limit.name == other.name and not _have_same_terms(limit, other):
        raise ImproperlyConfigured(
            f"the limit {limit.name!r} has different terms in two tasks: {other!r} in "
            f"{other_task}, and {limit!r} in {task}. Make them equal, or use two names"
        )


def _have_same_terms(one: Limit, other: Limit) -> bool:
    """Two spellings of one rate may differ in their last digit."""
    rates = one.per_second or 0, other.per_second or 0
    return one.concurrency == other.concurrency and math.isclose(*rates)
