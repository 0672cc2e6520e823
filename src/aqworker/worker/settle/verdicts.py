"""A verdict: all that is to become of one delivery, as plain immutable data."""

import logging
from typing import Literal, NamedTuple

from msgspec import Raw, Struct

from aqworker.client.status_writer import StatusUpdate
from aqworker.drivers.broker import Ack, Action, Bury, Outgoing, Replace
from aqworker.flow_control.parking import Permit
from aqworker.formats.message import Message
from aqworker.formats.records import NO_RESULT, DeathReason, Failure


class AdvanceWorkflow(Struct, frozen=True, gc=False):
    """Pass a step's result on. This finds the step's successors, or a reason that it has none."""

    message: Message
    result: Raw


class FailWorkflows(Struct, frozen=True, gc=False):
    """End every workflow that a step is part of, and send their error tasks."""

    message: Message
    failure: Failure


class Park(Struct, frozen=True, gc=False):
    """Keep the job's next message in the store until its Limit has a permit for it."""

    message: Message
    successor: Outgoing
    concurrency: int


class EndPurged(Struct, frozen=True, gc=False):
    """End a job, and its workflows, that was purged while the broker was delaying it."""

    message: Message


Statuses = tuple[StatusUpdate, ...]
FollowUp = AdvanceWorkflow | FailWorkflows | Park | EndPurged
"""Work in the store that must be done before the broker's action. Each is safe to repeat."""


class LogLine(NamedTuple):
    """What the log says of a job, after its name and id."""

    level: int
    template: str
    """Error reporters group lines by this, so whatever varies between jobs goes in `args`."""
    args: tuple[str | float, ...] = ()
    traceback: str = ""
    """This follows the line if the exception itself is not at hand."""

    @classmethod
    def of_dead_letter(cls, reason: DeathReason, failure: Failure) -> "LogLine":
        """Return the line for a job's final failure."""
        kind = f"became a dead letter ({reason}): {failure.type}".replace("%", "%%")
        template, args = (f"{kind}: %s", (failure.message,)) if failure.message else (kind, ())
        return cls(logging.ERROR, template, args, failure.traceback)

    @property
    def text(self) -> str:
        """The line, without its traceback."""
        return self.template % self.args


class VerdictEvent(Struct, frozen=True, gc=False):
    """What task events and metrics say of a verdict."""

    kind: Literal["succeeded", "failed", "retried", "rejected", "released", "revoked"]
    failure: Failure | None = None
    requeue: bool = False
    expired: bool = False


class Verdict(Struct, frozen=True, gc=False):
    """The settler writes `statuses`, then does `follow_up`, and only then takes `action`."""

    action: Action
    statuses: Statuses = ()
    follow_up: FollowUp | None = None
    event: VerdictEvent | None = None
    log: LogLine | None = None
    frees: tuple[Permit, ...] = ()
    """These permits are freed at once, whatever becomes of the rest."""

    def is_conclusive(self) -> bool:
        """Whether the message has done its work, so that the verdict counts from any worker.

        Only the worker that holds the delivery may carry out any other verdict.
        """
        return type(self.action) is Ack and type(self.follow_up) is not Park

    def successors(self) -> tuple[Outgoing, ...]:
        """The messages that take this one's place, in the broker or in the store."""
        if type(self.follow_up) is Park:
            return (self.follow_up.successor,)
        return tuple(self.action.successors) if type(self.action) is Replace else ()

    def result(self) -> Raw:
        return self.statuses[0].record.result if self.statuses else NO_RESULT

    def size(self) -> int:
        """The bytes of result, successors and dead letter that it holds."""
        size = len(self.statuses[0].record.result) if self.statuses else 0
        if type(self.action) is Ack and self.follow_up is None:
            return size
        if type(self.action) is Bury:
            return size + len(self.action.letter)
        return size + sum(len(each.body) for each in self.successors())
