"""A verdict: all that is to become of one delivery, as plain immutable data."""

import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Raw, Struct

from aqworker.client.status_writer import StatusUpdate
from aqworker.drivers.broker import ACK, Ack, Action, Bury, Outgoing, Replace
from aqworker.drivers.journals import JournalWriter, Ownership
from aqworker.formats.letters import DeathReason
from aqworker.formats.message import Message
from aqworker.formats.records import NO_RESULT, Awaited, Failure, Record


class AdvanceWorkflow(Struct, frozen=True, gc=False):
    """Pass a step's result on. This finds the step's successors, or a reason that it has none."""

    message: Message
    result: Raw


class FailWorkflows(Struct, frozen=True, gc=False):
    """End every workflow that a step is part of, and send their error tasks."""

    message: Message
    failure: Failure


class Divert(Struct, frozen=True, gc=False):
    """Put the next turn of a keyed job, which has come through the broker, in the store."""

    message: Message
    successor: Outgoing


class HoldBack(Struct, frozen=True, gc=False):
    """Let no job start under a limit, with this message's `limit_key`."""

    message: Message
    limit: str
    seconds: float


class Suspend(Struct, frozen=True, gc=False):
    """Keep the job's next message beside its journal. This finds how the run stands towards it."""

    message: Message
    successor: Outgoing
    holder: JournalWriter
    seen: int
    until: float


class OutlastDelay(Struct, frozen=True, gc=False):
    """Keep what a step's workflows have in the store, while its next message is delayed."""

    message: Message
    delay: float


class ReadRecord(Struct, frozen=True, gc=False):
    """Find out how the job has ended, if it has."""

    message: Message


class EndPurged(Struct, frozen=True, gc=False):
    """End a job, and its workflows, that was purged while the broker was delaying it."""

    message: Message
    queue: str


Statuses = tuple[StatusUpdate, ...]
FollowUp = (
    AdvanceWorkflow
    | FailWorkflows
    | Divert
    | HoldBack
    | Suspend
    | OutlastDelay
    | ReadRecord
    | EndPurged
)
"""Work in the store that must be done before the broker's action. Each is safe to repeat."""
Found = Sequence[Outgoing] | Failure | Ownership | Record
"""What a follow-up has found out."""

_KEEP_SUCCESSOR = (Divert, Suspend)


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

    kind: Literal["succeeded", "failed", "retried", "rejected", "released", "revoked", "suspended"]
    failure: Failure | None = None
    requeue: bool = False
    expired: bool = False
    waiting_for: tuple[Awaited, ...] = ()


class Verdict(Struct, frozen=True, gc=False):
    """The settler writes `statuses`, then does `follow_up`, and only then takes `action`."""

    action: Action
    statuses: Statuses = ()
    follow_up: FollowUp | None = None
    event: VerdictEvent | None = None
    log: LogLine | None = None
    ended: Record | None = None
    """For a notice, what the sender of its foreign job is told. The store has this already."""

    def is_conclusive(self) -> bool:
        """Whether the message has done its work, so that the verdict counts from any worker.

        Only the worker that holds the delivery may carry out any other verdict.
        """
        if (action := self.action) is ACK and self.follow_up is None:
            return True
        return (
            type(action) is Ack
            and not action.goes_on
            and type(self.follow_up) not in _KEEP_SUCCESSOR
        )

    def successors(self) -> tuple[Outgoing, ...]:
        """The messages that take this one's place, in the broker or in the store."""
        if isinstance(self.follow_up, _KEEP_SUCCESSOR):
            return (self.follow_up.successor,)
        return tuple(self.action.successors) if type(self.action) is Replace else ()

    def cut_short(self) -> Record | None:
        """Return the final record, if the job ends though its task has not returned or raised."""
        if not self.statuses or (failure := (record := self.statuses[0].record).failure) is None:
            return None
        return record if record.state.final and not failure.traceback else None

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
