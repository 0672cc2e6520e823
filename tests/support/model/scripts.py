"""What a scenario is made of. Its printed form is what a failure shows."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Literal

ATTEMPTS = 3
CRASHES = 3
PERMITS = 2
QUEUES = ("red", "blue")

Trouble = Literal[
    "fails once", "fails twice", "requeues once", "is rate limited once", "crashes once",
    "always fails", "rejects", "always crashes",
]  # fmt: skip
FATAL = ("always fails", "rejects", "always crashes")
"""These end a job, until the scenario mends them for its second round."""


class _Brief:
    def __repr__(self):
        given = (each.name for each in fields(self) if getattr(self, each.name) != each.default)
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in given)})"


def record(cls):
    return dataclass(frozen=True, eq=False, repr=False)(cls)


# What the body of a task does


@record
class Step(_Brief):
    name: str


@record
class Sleep(_Brief):
    name: str


@record
class WaitFor(_Brief):
    name: str
    times_out: bool = False


@record
class Run(_Brief):
    """`current_job().run`. A failure of the work fails the task."""

    name: str
    work: "Work"


@record
class Await(_Brief):
    """Enqueue in a step, and await `result()`. The task takes a failure as a value."""

    name: str
    work: "Call"


# Work


@record
class Call(_Brief):
    name: str
    queue: str
    in_pool: bool = False
    body: tuple[Step | Sleep | WaitFor | Run | Await, ...] = ()
    nap: float = 0
    trouble: Trouble | None = None
    limit_key: str | None = None
    ordered_by: str | None = None
    fair_by: str | None = None
    unique: str | None = None
    debounce: str | None = None
    countdown: float | None = None

    @property
    def never_due(self):
        return (self.countdown or 0) > 60


@record
class Chain(_Brief):
    parts: "tuple[Call | Group, ...]"
    on_error: Call | None = None


@record
class Group(_Brief):
    parts: "tuple[Work, ...]"
    return_exceptions: bool = False


Work = Call | Chain | Group


def calls_in(work: Work, *, attached: bool = False) -> Iterator[Call]:
    """Yield the calls at any depth, or with `attached` only those that a revocation reaches."""
    if isinstance(work, Call):
        yield work
        inner = [op.work for op in work.body if isinstance(op, Run if attached else Run | Await)]
    else:
        inner = list(work.parts)
    if isinstance(work, Chain) and work.on_error and not attached:
        inner.append(work.on_error)
    for each in inner:
        yield from calls_in(each, attached=attached)


# What the application and its operators do. `job` counts the `Send` steps from 0.


@record
class Send(_Brief):
    job: int
    work: Work


@record
class Signal(_Brief):
    job: int
    name: str


@record
class Revoke(_Brief):
    job: int
    terminate: bool = False


@record
class Pause(_Brief):
    queue: str


@record
class Unpause(_Brief):
    queue: str


@record
class Replace(_Brief):
    """Stop a worker and start another, while the next steps go on."""

    worker: int
    how: Literal["warm", "cold", "kill"]


@record
class Linger(_Brief):
    """Give a call a moment to start, so that the next step is likely to meet it running."""

    call: str


@record
class Resume(_Brief):
    """Go on from a job's failure, if it has one."""

    job: int
    by_letter: bool = False


Action = Send | Signal | Revoke | Pause | Unpause | Replace | Linger | Resume


@dataclass(frozen=True)
class Scenario:
    seed: int
    kills: bool
    """Whether the workers are processes of their own, which can be killed."""
    slots: tuple[int, ...]
    """For each worker."""
    rounds: tuple[list[Action], list[Action]]

    @property
    def sent(self) -> list[Work]:
        return [step.work for step in self.rounds[0] if isinstance(step, Send)]

    @property
    def calls(self) -> dict[str, Call]:
        return {call.name: call for work in self.sent for call in calls_in(work)}

    def __str__(self):
        lines = [f"seed {self.seed}, with workers of {self.slots} slots"]
        for number, steps in enumerate(self.rounds, 1):
            lines += [f"round {number}:", *(f"  {step}" for step in steps)]
        return "\n".join(lines)
