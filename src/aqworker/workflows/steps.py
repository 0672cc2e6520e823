"""How a workflow is written into its messages, so that it advances with nobody waiting on it.

A message lists the hops that its result takes next, and the workflows that it is part of. What
follows a fan-in is kept in the store, once, rather than in each member.
"""

import time

from msgspec import Raw, Struct
from msgspec.structs import replace

from aqworker.drivers.store import Entry, Space
from aqworker.formats.message import Flow, Hop, Message, Step, Versioned, decoder
from aqworker.formats.records import ENQUEUED_STEP, REVOKED, Failure, JobState, Record
from aqworker.formats.records import VERSION as RECORD_VERSION

VERSION = 1


class Gathering(Versioned):
    """What follows a fan-in."""

    size: int
    known: dict[int, Raw]
    """The results of members that are empty groups, by position."""
    next: list[Hop]


decode_gathering = decoder(Gathering, VERSION, "a fan-in")


class StepFailure(Struct, frozen=True):
    """The first argument of an `on_error` task. It describes the step that failed the workflow."""

    workflow_id: str
    """The id of the chain or group that failed. A chain has the id of its last job."""
    job_id: str
    """The job id of the step that failed."""
    task: str
    """The name of that step's task."""
    type: str
    """The name of the exception's class, or `Revoked`, `Expired` or `WorkerLost`."""
    message: str
    """The exception's message."""
    traceback: str
    """The traceback as text. It is empty if there is none, or if it is too large for the broker."""


def fan_in_entry(group: str, body: bytes, ttl: float, final: bool) -> Entry:
    return Entry(group, "", ENQUEUED_STEP, final, ttl, body, space=Space.FAN_IN)


def as_list(results: list[Raw] | list[bytes]) -> Raw:
    return Raw(b"[%b]" % b",".join(results))


def begin(step: Step, argument: Raw, hops: list[Hop], parent: str | None) -> tuple[Message, float]:
    """Return a step's message, with its first argument filled in, and how long it is to wait."""
    template, now = step.message, time.time()
    others = bytes(template.args).strip()[1:-1].strip()
    args = Raw(b"[%b%b%b]" % (bytes(argument), b"," if others else b"", others))
    delay = step.countdown or max(0, (template.eta or 0) - now)
    eta = now + delay if delay else None
    return replace(template, args=args, next=hops or None, parent=parent, eta=eta, due=now), delay


def ending(flow: Flow, failure: Failure, revoked: bool = False, hidden: bool = False) -> Record:
    """Return the final record of a chain whose last step will never run."""
    return Record(
        v=RECORD_VERSION,
        id=flow.id,
        task=flow.task or "",
        state=JobState.REVOKED if revoked else JobState.FAILURE,
        step=0,
        at=time.time(),
        failure=REVOKED if revoked else failure,
        hidden=hidden,
        cohort=flow.cohort,
    )
