"""How a workflow is written into its messages, so that it advances with nobody waiting on it.

A message lists the hops that its result takes next, and the workflows that it is part of. What
follows a fan-in is kept in the store, once, rather than in each member. So are the members of a
group that follows a step.
"""

import time
from collections.abc import Sequence

from msgspec import Raw, Struct
from msgspec.structs import replace

from aqworker.drivers.store import Entry, Space
from aqworker.formats import masking, records
from aqworker.formats.message import Flow, Fork, Hop, Join, Message, Start, Step, Versioned, decoder
from aqworker.formats.previews import HIDDEN
from aqworker.formats.records import ENQUEUED_STEP, REVOKED, Failure, JobState, Record, StoppedBy

VERSION = 1

Route = list[Hop]
"""A first step, and then the hops that its result takes."""

_CALLED_OFF = ("Revoked", "Expired", "Purged")


class Gathering(Versioned):
    """What follows a fan-in."""

    size: int
    known: dict[int, Raw]
    """The results of members that are empty groups, by position."""
    next: list[Hop]


decode_gathering = decoder(Gathering, VERSION, "a fan-in")


class Page(Versioned):
    """Some of the members of a Fork."""

    routes: list[Route]


decode_page = decoder(Page, VERSION, "the members of a group")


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


def page_ids(fork: Fork) -> list[str]:
    return [f"{fork.id}:{number}" for number in range(fork.pages)]


def prepend(argument: Raw, args: Raw) -> Raw:
    others = bytes(args).strip()[1:-1].strip()
    return Raw(b"[%b%b%b]" % (bytes(argument), b"," if others else b"", others))


def begin(step: Step, result: Raw, hops: list[Hop], parent: str | None) -> tuple[Message, float]:
    """Return a step's message, with all its arguments, and how long it is to wait."""
    template, now = step.message, time.time()
    args = template.args if isinstance(step, Start) else prepend(result, template.args)
    delay = step.countdown or max(0, (template.eta or 0) - now)
    eta = now + delay if delay else None
    return replace(template, args=args, next=hops or None, parent=parent, eta=eta, due=now), delay


def ending(flow: Flow, step: Message, failure: Failure, revoked: bool = False) -> Record:
    """Return the final record of a chain that has stopped at a step before its last."""
    record = _final(flow, step, JobState.REVOKED if revoked else JobState.FAILURE)
    record.failure = REVOKED if revoked else failure
    record.stopped_by = StoppedBy(step.id, step.task)
    if masking.has_secrets(step):
        record.hidden = record.hides_arguments = step.hidden
        record.safe_failure, _ = records.safe_errors(step, record.failure)
    return record


def success(flow: Flow, step: Message, result: Raw) -> Record:
    """Return the final record of a chain that ends in a group."""
    return replace(_final(flow, step, JobState.SUCCESS), result=result)


def _final(chain: Flow, step: Message, state: JobState) -> Record:
    last = (hop for hop in step.next or () if isinstance(hop, Step) and hop.message.id == chain.id)
    return Record(
        v=records.VERSION,
        id=chain.id,
        task=chain.task or "",
        state=state,
        step=0,
        at=time.time(),
        cohort=chain.cohort,
        sent_to=next((hop.queue for hop in last), None),
        sent=step.sent,
        root=step.root,
        workflow=step.workflow,
    )


def fans_in(step: Message) -> bool:
    return any(isinstance(hop, Join) for hop in step.next or ())


def up_to_catch(flows: Sequence[Flow]) -> list[Flow]:
    """Return the workflows that a failure reaches. The last may catch it."""
    stop = next((at for at, flow in enumerate(flows) if flow.catch), len(flows))
    return list(flows[: stop + 1])


def failure_is_taken(step: Message) -> bool:
    """Whether a fan-in takes this step's failure in place of a result, and goes on without it."""
    return any(flow.catch and flow.catch.slot for flow in step.flows or ())


def outside(step: Message, flow: str) -> Message:
    """Return a step as the workflows around one of its workflows see it."""
    flows = step.flows or []
    ended = max((at for at, each in enumerate(flows) if each.id == flow), default=-1)
    return replace(step, flows=flows[ended + 1 :])


def was_called_off(failure: Failure) -> bool:
    """A task's own exception may have one of these names, but it has a traceback too."""
    return failure.type in _CALLED_OFF and not failure.traceback


def fit_to_share(step: Message, failure: Failure) -> Failure:
    """Return a failure for another job, whose log and dead letter hide only its own secrets."""
    return Failure(failure.type, HIDDEN) if step.hidden and not was_called_off(failure) else failure
