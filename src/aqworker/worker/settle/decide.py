"""The one place that decides a task's fate: facts go in, and a verdict comes out.

A delivery is judged `on_arrival` and, if it gets a run, `after_run`. Where carrying a verdict out
yields a new fact, `after_follow_up` or `after_refusal` gives the next verdict. Nothing here does
I/O or changes its arguments. Only timestamps, jitter and a new id vary between calls.
"""

import random
import time
from collections.abc import Sequence
from logging import DEBUG, ERROR, INFO, WARNING
from typing import Any, assert_never

from msgspec import Struct
from msgspec.structs import replace

from aqworker.client import lanes
from aqworker.client.burial import new_letter
from aqworker.client.refusals import failure_of
from aqworker.client.status_writer import StatusUpdate
from aqworker.config.settings import Settings
from aqworker.drivers.broker import ACK, RELEASE, Bury, Delivery, Lane, Outgoing, Replace
from aqworker.errors import PermanentRefusal, TooLargeForServer
from aqworker.flow_control.parking import Permit, permit_kept_for
from aqworker.formats import records
from aqworker.formats.message import Message, Undecodable, decode, encode, new_id
from aqworker.formats.records import DeathReason, Failure, JobState, Progress, Record, record_of
from aqworker.task_options import TaskSpec
from aqworker.worker import suspects
from aqworker.worker.run import outcomes
from aqworker.worker.settle import verdicts
from aqworker.worker.settle.verdicts import LogLine, Statuses, Verdict, VerdictEvent

_LONGEST_DEFERRAL = 30.0
_HAS_RUN = (JobState.STARTED, JobState.SUCCESS, JobState.FAILURE)
_SUCCEEDED = VerdictEvent("succeeded")
_RELEASED = VerdictEvent("released")
_REVOKED = VerdictEvent("revoked")

DONE = Verdict(ACK, event=_SUCCEEDED)
GIVE_BACK = Verdict(RELEASE, event=_RELEASED)


class Facts(Struct, frozen=True, gc=False):
    delivery: Delivery
    message: Message


class Arrival(Facts, frozen=True, gc=False):
    """A delivery that has just been fetched."""

    spec: TaskSpec | None
    """None if this worker does not know the task."""
    track: str
    accepted: bool = True
    """Whether this worker still takes from the delivery's queue."""
    revoked: bool = False
    purged: bool = False
    record: Record | None = None
    """The job's record, if it was looked up because the job may have run before."""
    namesake: str | None = None
    """For an unknown task, a known one whose name differs only in its module."""
    surplus: bool = False
    """Whether a relay published the message twice, and the other copy came first."""


class RunEnd(Facts, frozen=True, gc=False):
    """A run that is over, whether or not the task's own code `began`."""

    spec: TaskSpec
    outcome: outcomes.Outcome
    began: bool = True
    marked: bool = False
    """Whether the broker may have the delivery marked as started."""
    revoked: bool = False
    progress: Progress | None = None
    permit: Permit | None = None


def undecodable(delivery: Delivery, error: Undecodable) -> Verdict:
    id, failure = new_id(), Failure("Undecodable", records.clip(str(error)))
    letter = new_letter(id, None, delivery.body, DeathReason.UNDECODABLE, failure)
    template = "in the queue %r became the dead letter %s: %s"
    return Verdict(
        Bury(letter), log=LogLine(ERROR, template, (delivery.lane.queue, id, str(error)))
    )


def on_arrival(job: Arrival, settings: Settings) -> Verdict | None:
    """Return None if the delivery is to run here and now."""
    verdict = _turn_away(job, settings)
    if verdict is None or not job.message.waited:
        return verdict
    return replace(verdict, frees=(permit_kept_for(job.delivery.lane.queue, job.message),))


def after_run(job: RunEnd, settings: Settings) -> Verdict:
    message, outcome = job.message, job.outcome
    if not isinstance(outcome, outcomes.Returned):
        verdict = _without_result(job, outcome, settings)
        if job.revoked and not (verdict.is_conclusive() or type(verdict.action) is Bury):
            verdict = _revoked(message)  # in place of another try
    elif message.tracked:
        record = record_of(message, JobState.SUCCESS, result=outcome.result, progress=job.progress)
        verdict = _succeeded(message, record)
    else:
        verdict = DONE
    if job.spec.limit is None:
        return verdict
    frees = [job.permit] if job.permit else []
    if message.waited and not job.began:
        frees.append(permit_kept_for(job.delivery.lane.queue, message))
    return replace(verdict, frees=tuple(frees))


def reason_to_bury(
    message: Message, spec: TaskSpec, outcome: outcomes.AnyFailed
) -> DeathReason | None:
    """Return None if a job whose task has raised is to run again."""
    tries_left = spec.retry is None or message.attempt < spec.retry.attempts
    match outcome:
        case outcomes.Rejected(requeue=requeue):
            return None if requeue else DeathReason.REJECTED
        case outcomes.RetryRequested() if tries_left:
            return None
        case outcomes.Raised(retryable=True) if spec.retry and tries_left:
            return None
    return DeathReason.FAILED


def after_follow_up(verdict: Verdict, found: Sequence[Outgoing] | Failure) -> Verdict:
    """`found` is a step's successors, or the reason that its workflow cannot go on."""
    if isinstance(found, Failure):
        assert verdict.follow_up is not None
        return Verdict(verdict.action, (), verdicts.FailWorkflows(verdict.follow_up.message, found))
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
        return (_without_successors if too_large else _detoured)(job, unsent, refusal)
    if too_large and type(verdict.action) is Bury and verdict.follow_up is None:
        smaller = records.shrink_letter(verdict.action.letter)
        return Verdict(Bury(smaller)) if smaller else None
    return None


def _turn_away(job: Arrival, settings: Settings) -> Verdict | None:
    delivery, message, record = job.delivery, job.message, job.record
    if job.surplus:
        return Verdict(ACK, log=LogLine(DEBUG, "was relayed twice, and this copy is dropped"))
    # A purge leaves what is running, even if that is delivered again afterwards.
    if job.purged and not (delivery.started or (record and record.state in _HAS_RUN)):
        log = LogLine(INFO, "was purged while it was delayed")
        return Verdict(ACK, (), verdicts.EndPurged(message), _REVOKED, log)
    if record and record.state.final:
        return _already_ended(job, record)
    if job.revoked:
        return _revoked(message)
    if delivery.started:
        return _lost_for_good(job, "its worker was lost")
    if message.bound_for is not None:
        body = _encode_as_sent(replace(message, bound_for=None, turn=message.turn + 1))
        return Verdict(Replace((Outgoing(Lane(*message.bound_for), body),)))
    if job.spec is None:
        return _unknown(job, settings)
    is_unusual = delivery.crashes or message.deaths or job.track != job.spec.track
    if is_unusual and (verdict := _rerouted(job, job.spec, settings)):
        return verdict
    return None if job.accepted else GIVE_BACK


def _rerouted(job: Arrival, spec: TaskSpec, settings: Settings) -> Verdict | None:
    """Judge a message that has been in workers that died, or has come on the wrong track."""
    deaths, log = suspects.deaths(job.delivery, job.message), None
    if deaths >= suspects.SUSPECT_AFTER and not spec.acks_late:
        deaths = 0  # a run would have marked it as started, so it has killed no worker
    elif deaths >= suspects.ALONE_AFTER + settings.task_max_crashes:
        failure = Failure("WorkerLost", f"{deaths} workers have died while they held it")
        return _bury(job, DeathReason.CRASHED, failure)
    # A server may drop a message that it has delivered often, so the server's count is kept low.
    elif job.track == _track(deaths, spec.track) and job.delivery.crashes < suspects.SUSPECT_AFTER:
        return None
    elif job.message.deaths < suspects.SUSPECT_AFTER <= deaths:
        log = LogLine(WARNING, "was lost with two workers, so it is now a suspect")
    return Verdict(_next_turn(job, spec.track, deaths=deaths), _waiting_again(job), log=log)


def _unknown(job: Arrival, settings: Settings) -> Verdict:
    failure = Failure("UnknownTask", f"no worker has a task named {job.message.task!r}")
    has = f", which has {job.namesake}" if job.namesake else ""
    why = LogLine(WARNING, "is not a task of this worker%s", (has,))
    offered = _for_another_version(job, job.track, failure, why, settings)
    return offered or _bury(job, DeathReason.UNKNOWN_TASK, failure)


def _mismatched(job: RunEnd, failure: Failure, settings: Settings) -> Verdict:
    why = LogLine(WARNING, "has arguments that this worker does not know (%s)", (failure.message,))
    offered = _for_another_version(job, job.spec.track, failure, why, settings)
    return offered or _bury(job, DeathReason.FAILED, failure)


def _for_another_version(
    job: Facts, track: str, failure: Failure, why: LogLine, settings: Settings
) -> Verdict | None:
    """During a deploy another worker may understand the job, so it is offered again for a while.

    Which worker gets it is chance. So the offers are many, and jitter parts it from its neighbours.
    """
    deferred = job.message.deferred
    if (left := settings.task_unknown_grace - deferred) < 0.001:
        return None
    delay = min(random.uniform(1, 3 if deferred else 1.5), left)
    template = f"{why.template}. It will be offered again for %g s"
    log = LogLine(DEBUG if deferred else why.level, template, (*why.args, left))
    action = _next_turn(job, track, delay, deferred=deferred + delay)
    again = replace(job.message, turn=job.message.turn + 1)
    statuses = _status(again, JobState.PENDING, delay, failure=failure)
    return Verdict(action, statuses, event=_RELEASED, log=log)


def _already_ended(job: Facts, record: Record) -> Verdict:
    """Finish what a worker left half done: it stored this final record, and then vanished."""
    if record.state is JobState.SUCCESS or record.failure is None:
        return _succeeded(job.message, record)
    if record.failure == records.REVOKED:
        return _revoked(job.message)
    reason = DeathReason.EXPIRED if record.state is JobState.REVOKED else DeathReason.FAILED
    return _bury(job, reason, record.failure)


def _without_result(job: RunEnd, outcome: outcomes.NoResult, settings: Settings) -> Verdict:
    message, spec = job.message, job.spec
    if isinstance(outcome, outcomes.Failed) and (reason := reason_to_bury(message, spec, outcome)):
        return _bury(job, reason, outcome.failure)
    match outcome:
        case outcomes.Raised(failure):
            assert spec.retry is not None
            return _retry(job, failure, spec.retry.delay_after(message.attempt))
        case outcomes.RetryRequested(failure, delay):
            return _retry(job, failure, delay)
        case outcomes.Rejected(failure):
            return _requeue(job, failure, LogLine(INFO, "requeued itself"))
        case outcomes.Mismatched(failure):
            return _mismatched(job, failure, settings)
        case outcomes.Crashed(failure, cell, alone):
            crashes = message.crashes + alone
            if crashes >= settings.task_max_crashes or not spec.acks_late:
                return _bury(job, DeathReason.CRASHED, failure)
            log = LogLine(WARNING, "will run again, because %s", (failure.message,))
            return _requeue(job, failure, log, crashes=crashes, cell=cell)
        case outcomes.Throttled(delay, has_turn):
            action = _next_turn(job, spec.track, delay, waited=has_turn)
            return Verdict(action, _waiting_again(job, delay), event=_RELEASED)
        case outcomes.Blocked(concurrency):
            (successor,) = _next_turn(job, spec.track, waited=True).successors
            park = verdicts.Park(message, successor, concurrency)
            return Verdict(ACK, _waiting_again(job), park, _RELEASED)
        case outcomes.Revoked():
            return _revoked(message)
        case outcomes.Interrupted() if not job.began:  # a release would keep the mark
            return Verdict(_next_turn(job, spec.track) if job.marked else RELEASE, event=_RELEASED)
        case outcomes.Interrupted() if not spec.acks_late:
            return _lost_for_good(job, "it was interrupted")
        case outcomes.Interrupted():
            log = LogLine(WARNING, "was interrupted, and goes back to its queue")
            event = VerdictEvent("rejected", requeue=True)
            return Verdict(RELEASE, _status(message, JobState.PENDING), None, event, log)
        case outcomes.Expired():
            failure = Failure("Expired", "it expired before it could start")
            return _bury(job, DeathReason.EXPIRED, failure)
        case _:
            assert_never(outcome)


def _with_less_to_store(job: Facts, verdict: Verdict, refusal: PermanentRefusal) -> Verdict | None:
    def shortened(status: StatusUpdate) -> StatusUpdate:
        failure = status.record.failure
        return replace(status, record=replace(status.record, failure=failure and failure.brief()))

    if verdict.result():
        return _bury(job, DeathReason.FAILED, failure_of(refusal, "its result"))
    if (brief := tuple(map(shortened, verdict.statuses))) == verdict.statuses:
        return None
    return Verdict(verdict.action, brief, _for_workflows(job.message, brief))


def _without_successors(job: Facts, unsent: Sequence[Outgoing], why: PermanentRefusal) -> Verdict:
    largest = decode(max((each.body for each in unsent), key=len))
    failure = failure_of(why, f"the message for {largest.task}")
    if largest.id == job.message.id:
        return _bury(job, DeathReason.FAILED, failure)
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
        statuses += _status(step, JobState.PENDING, delay, failure=failure)
        log = LogLine(ERROR, "will be sent again in %.3g s, because %s", (delay, failure.message))
    return Verdict(Replace(tuple(successors)), statuses, log=log) if log else None


def _succeeded(message: Message, record: Record) -> Verdict:
    statuses = (StatusUpdate(record, message.reply_to),)
    follow_up = _for_workflows(message, statuses) if message.flows else None
    return Verdict(ACK, statuses, follow_up, _SUCCEEDED)


def _revoked(message: Message) -> Verdict:
    statuses = _status(message, JobState.REVOKED, failure=records.REVOKED)
    log = LogLine(INFO, "was revoked")
    return Verdict(ACK, statuses, _for_workflows(message, statuses), _REVOKED, log)


def _retry(job: RunEnd, failure: Failure, delay: float) -> Verdict:
    attempt = job.message.attempt
    again = replace(job.message, attempt=attempt + 1, turn=job.message.turn + 1)
    template = "will be retried in %.3g s, after attempt %d ended in %s"
    log = LogLine(WARNING, template, (delay, attempt, str(failure)))
    # An attempt that ended by itself killed no worker, so the job is no longer a suspect.
    changes = {"attempt": again.attempt, "due": time.time(), "deaths": 0, "cell": "", "deferred": 0}
    action = _next_turn(job, job.spec.track, delay, **changes)
    statuses = _status(again, JobState.RETRY, delay, failure=failure)
    return Verdict(action, statuses, None, VerdictEvent("retried", failure), log)


def _requeue(job: RunEnd, failure: Failure, log: LogLine, **changes: Any) -> Verdict:
    action = _next_turn(job, job.spec.track, due=time.time(), **changes)
    statuses = _status(replace(job.message, turn=job.message.turn + 1), JobState.PENDING)
    return Verdict(action, statuses, None, VerdictEvent("rejected", failure, requeue=True), log)


def _lost_for_good(job: Facts, how: str) -> Verdict:
    failure = Failure("WorkerLost", f"{how}, and with acks_late off runs only once")
    return _bury(job, DeathReason.CRASHED, failure)


def _bury(job: Facts, reason: DeathReason, failure: Failure) -> Verdict:
    message, state = job.message, JobState.FAILURE
    event = VerdictEvent("rejected" if reason is DeathReason.REJECTED else "failed", failure)
    if reason is DeathReason.EXPIRED:
        state, event = JobState.REVOKED, VerdictEvent("revoked", expired=True)
    progress = job.progress if isinstance(job, RunEnd) else None
    statuses = _status(message, state, failure=failure, progress=progress)
    action = Bury(new_letter(message.id, message, job.delivery.body, reason, failure))
    log = LogLine.of_dead_letter(reason, failure)
    return Verdict(action, statuses, _for_workflows(message, statuses), event, log)


def _for_workflows(message: Message, statuses: Statuses) -> verdicts.FollowUp | None:
    """Return what a step's final record means for the workflows that it is part of."""
    if not (message.flows and statuses and (record := statuses[0].record).state.final):
        return None
    if record.state is JobState.SUCCESS:
        return verdicts.AdvanceWorkflow(message, record.result)
    return verdicts.FailWorkflows(message, record.failure or records.REVOKED)


def _next_turn(job: Facts, track: str, delay: float = 0, **changes: Any) -> Replace:
    """Send a job round again, with its options and count of deaths, unless `changes` has others."""
    message, deaths = job.message, suspects.deaths(job.delivery, job.message)
    eta = time.time() + delay if delay else message.eta
    usual = {"turn": message.turn + 1, "eta": eta, "waited": False, "deaths": deaths}
    again = replace(message, **usual | changes)
    lane = lanes.lane(job.delivery.lane.queue, _track(again.deaths, track), again.priority)
    return Replace((Outgoing(lane, _encode_as_sent(again), delay),))


def _encode_as_sent(message: Message) -> bytes:
    """A job goes back under the name that it came with, which older workers know too."""
    return encode(
        replace(message, task=message.sent_as, sent_as=None) if message.sent_as else message
    )


def _track(deaths: int, usual: str) -> str:
    return lanes.SUSPECT if deaths >= suspects.SUSPECT_AFTER else usual


def _waiting_again(job: Facts, delay: float = 0) -> Statuses:
    """A job whose worker died still reads as STARTED. A worker that lives writes STARTED again."""
    return _status(job.message, JobState.PENDING, delay) if job.delivery.crashes else ()


def _status(message: Message, state: JobState, delay: float = 0, **fields: Any) -> Statuses:
    if not message.tracked:
        return ()
    return (StatusUpdate(record_of(message, state, **fields), message.reply_to, delay),)
