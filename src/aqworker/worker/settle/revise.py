"""The next verdict, when carrying one out has yielded a new fact. No I/O."""

from collections.abc import Sequence
from logging import ERROR

from msgspec.structs import replace

from aqworker.client.refusals import failure_of
from aqworker.client.status_writer import StatusUpdate
from aqworker.drivers.broker import ACK, Ack, Bury, Delivery, Outgoing, Replace
from aqworker.drivers.journals import Ownership
from aqworker.errors import PermanentRefusal, TooLargeForServer
from aqworker.formats.letters import DeathReason, shrink_letter
from aqworker.formats.message import decode, encode
from aqworker.formats.records import Failure, JobState, Record
from aqworker.worker.settle import fates, verdicts
from aqworker.worker.settle.facts import Facts
from aqworker.worker.settle.verdicts import LogLine, Statuses, Verdict

_LONGEST_DEFERRAL = 30.0
_GOES_ON = Verdict(Ack(goes_on=True))


def after_follow_up(delivery: Delivery, verdict: Verdict, found: verdicts.Found) -> Verdict:
    follow_up = verdict.follow_up
    assert follow_up is not None
    match found:
        case Failure():  # the reason that a step's workflow cannot go on
            return Verdict(verdict.action, (), verdicts.FailWorkflows(follow_up.message, found))
        case Ownership.HELD:
            return _GOES_ON
        case Ownership.SUPERSEDED:
            return fates.stale(follow_up.message)
        case Ownership():  # it was not suspended, and its next turn finds out why
            return Verdict(Replace(verdict.successors()))
        case Record() if found.state.final:
            return fates.already_ended(Facts(delivery, follow_up.message), found)
        case Record():
            return _GOES_ON
    # Successors take the message's place, so that the broker sees to it that they are sent once.
    return Verdict(Replace(tuple(found)) if found else verdict.action)


def after_refusal(
    job: Facts | None, verdict: Verdict, refusal: PermanentRefusal, of_statuses: bool = False
) -> Verdict | None:
    """Replace a verdict that a server has refused for good. An undecodable message has no `job`.

    None means that nothing can. The delivery then stays with the worker until the server is fixed.
    """
    too_large = isinstance(refusal, TooLargeForServer)
    if job and of_statuses:
        return _with_less_to_store(job, verdict, refusal) if too_large else None
    if job and (unsent := verdict.successors()):
        if not too_large:
            return _detoured(job, unsent, refusal)
        return _without_past(verdict) or without_successors(job, unsent, refusal)
    if too_large and type(verdict.action) is Bury and verdict.follow_up is None:
        smaller = shrink_letter(verdict.action.letter)
        return Verdict(Bury(smaller)) if smaller else None
    return None


def _with_less_to_store(job: Facts, verdict: Verdict, refusal: PermanentRefusal) -> Verdict | None:
    def shortened(status: StatusUpdate) -> StatusUpdate:
        record = replace(status.record, earlier=())
        record.failure = record.failure and record.failure.brief()
        record.safe_failure = record.safe_failure and record.safe_failure.brief()
        record.waiting_for = record.waiting_for[:1]
        return replace(status, record=record)

    if verdict.result():
        return fates.buried(job, DeathReason.FAILED, failure_of(refusal, "its result"))
    if (brief := tuple(map(shortened, verdict.statuses))) == verdict.statuses:
        return None
    return Verdict(
        verdict.action, brief, fates.for_workflows(job.message, brief) or verdict.follow_up
    )


def _without_past(verdict: Verdict) -> Verdict | None:
    """A job's next message may fit a server's limit without the errors of earlier attempts."""
    first, *others = verdict.successors()
    if others or not (message := decode(first.body)).earlier:
        return None
    lighter = replace(first, body=encode(replace(message, earlier=())))
    if isinstance(verdict.follow_up, verdicts.Divert | verdicts.Suspend):
        return Verdict(verdict.action, follow_up=replace(verdict.follow_up, successor=lighter))
    assert type(verdict.action) is Replace
    return Verdict(replace(verdict.action, successors=(lighter,)))


def without_successors(job: Facts, unsent: Sequence[Outgoing], why: PermanentRefusal) -> Verdict:
    largest = decode(max((each.body for each in unsent), key=len))
    failure = failure_of(why, f"the message for {largest.task}")
    if largest.id == job.message.id:
        return fates.buried(job, DeathReason.FAILED, failure)
    # The step has succeeded, and its record keeps the result that cannot be passed on.
    failure = replace(failure, type="WorkflowError")
    log = LogLine(ERROR, "has failed its workflow, because %s", (failure.message,))
    return Verdict(ACK, follow_up=verdicts.FailWorkflows(job.message, failure), log=log)


def _detoured(job: Facts, unsent: Sequence[Outgoing], why: PermanentRefusal) -> Verdict | None:
    """Steps bound for other queues wait in this one, holding no slot, and are offered again."""
    lane, log = job.delivery.lane, None
    successors = [each for each in unsent if each.lane.queue == lane.queue]
    statuses: Statuses = ()
    for each in [each for each in unsent if each.lane.queue != lane.queue]:
        step = decode(each.body)
        failure = failure_of(why, f"the message for {step.task}")
        delay = max(each.delay, min(1 + step.turn / 2, _LONGEST_DEFERRAL))
        step = replace(step, bound_for=each.lane, turn=step.turn + 1)
        successors.append(Outgoing(lane, encode(step), delay))
        statuses += fates.statuses_of(job, JobState.PENDING, delay, step, failure=failure)
        log = LogLine(ERROR, "will be sent again in %.3g s, because %s", (delay, failure.message))
    return Verdict(Replace(tuple(successors)), statuses, log=log) if log else None
