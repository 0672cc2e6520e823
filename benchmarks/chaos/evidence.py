"""All that a run leaves behind, as plain data for the checks."""

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.chaos.strikes import Excuses, Strike
from benchmarks.chaos.trace import Note, Run

ANYTHING = ...
"""Expected of a job whose result has a check of its own."""


class Promise(NamedTuple):
    """A job that was accepted."""

    id: str
    expected: object
    kind: str = ""
    due: float | None = None
    """The earliest time at which it may start. A workflow's last step has none."""


@dataclass
class Votes:
    """The signals that were sent to one job, each with a value of its own."""

    stored: list[int] = field(default_factory=list)
    in_doubt: list[int] = field(default_factory=list)
    """`signal` raised, so these may or may not have been stored."""


@dataclass
class Orders:
    """The application's table, which alone says whether a sender's transaction committed."""

    committed: dict[int, list[str]] = field(default_factory=dict)
    """Each order's jobs."""
    rolled_back: set[int] = field(default_factory=set)
    unknown: set[str] = field(default_factory=set)
    """The jobs that read as UNKNOWN after their order had committed."""


@dataclass
class Evidence:
    is_rabbitmq: bool = False
    promises: list[Promise] = field(default_factory=list)
    outcomes: dict[str, object] = field(default_factory=dict)
    """The result or the error of each job that has ended."""
    leftovers: list[str] = field(default_factory=list)
    """Dead letters, queues that did not drain, and faults after which work did not go on."""
    runs: list[Run] = field(default_factory=list)
    """In the order in which they began."""
    notes: list[Note] = field(default_factory=list)
    strikes: list[Strike] = field(default_factory=list)
    unplaced: set[tuple[str, int]] = field(default_factory=set)
    """The keys and places of the ordered jobs whose enqueue raised. They may arrive at any time."""
    votes: dict[str, Votes] = field(default_factory=dict)
    streams: dict[str, list[object]] = field(default_factory=dict)
    """What a reader got from each job, while it ran."""
    orders: Orders = field(default_factory=Orders)
    casualties: list[str] = field(default_factory=list)
    """The logs of the processes that ended without having been told to."""

    @functools.cached_property
    def runs_of(self):
        return grouped(self.runs, lambda run: run.job)

    @functools.cached_property
    def notes_of(self):
        """By job and name, each with its run."""
        runs = {run.id: run for run in self.runs}
        noted = [(runs[note.run], note) for note in self.notes]
        return grouped(noted, lambda pair: (pair[0].job, pair[1].name))

    @functools.cached_property
    def excuses(self):
        due = {each.id: each.due for each in self.promises} if self.is_rabbitmq else None
        return Excuses(self.runs, self.strikes, due)


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
