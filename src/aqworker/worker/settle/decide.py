"""The one place that decides a task's fate: facts go in, and a verdict comes out.

A delivery is judged `on_arrival` and, if it gets a run, `after_run`. Where carrying a verdict out
yields a new fact, revise.py gives the next verdict. Nothing here does I/O or changes its arguments.
Only timestamps, jitter and a new id vary between calls.
"""

import math
import random
import time
from logging import DEBUG, ERROR, INFO, WARNING
from typing import Any, assert_never

from msgspec.structs import replace

from aqworker.client import notices
from aqworker.client.burial import new_letter
from aqworker.config import units
from aqworker.config.settings import Settings
from aqworker.drivers.broker import ACK, RELEASE, Bury, Delivery, Lane, Outgoing, Replace
from aqworker.flow_control.limit import terms_of
from aqworker.flow_control.waiters import sequence_of
from aqworker.formats import records
from aqworker.formats.letters import DeathReason
from aqworker.formats.message import Keys, Message, Undecodable, decode, due_since, encode, new_id
from aqworker.formats.records import Failure, JobState, Record, record_of
from aqworker.task_options import TaskSpec
from aqworker.worker import suspects
from aqworker.worker.run import outcomes
from aqworker.worker.settle import fates, past_attempts, verdicts
from aqworker.worker.settle.facts import Arrival, Facts, RunEnd
from aqworker.worker.settle.verdicts import LogLine, Verdict, VerdictEvent

_LONGEST_SUSPENSION = 365 * units.DAY
"""A job that waits for longer is woken and suspended again, which renews all that it has stored."""
_SLOWING_FOR_NO_TIME = 1.0
"""A Retry-After of 0, or in the past, would otherwise repeat the job at full speed for ever."""
_LONG_HOLD_BACK = 300.0
_TURN_BYTES = 200
"""What else a message can gain from one turn to the next: counts and times."""
_SUCCESS = JobState.SUCCESS
_HAS_RUN = (JobState.STARTED, JobState.SUCCESS, JobState.FAILURE)

DONE = Verdict(ACK, event=fates.SUCCEEDED_EVENT)
GIVE_BACK = Verdict(RELEASE, event=fates.RELEASED_EVENT)


def undecodable(delivery: Delivery, error: Undecodable) -> Verdict:
    id, failure = new_id(), Failure("Undecodable", records.clip(str(error)))
    letter = new_letter(id, None, delivery.body, DeathReason.UNDECODABLE, failure)
    template = "in the queue %r became the dead letter %s: %s"
    return Verdict(
        Bury(letter), log=LogLine(ERROR, template, (delivery.lane.queue, id, str(error)))
    )


def is_routine(delivery: Delivery, message: Message, spec: TaskSpec, track: str) -> bool:
    """Whether only a revocation, a closed queue or the store could keep a delivery from running.

    This spares most deliveries the gathering of an `Arrival`.
    """
    has_past = delivery.crashes or delivery.started or message.deaths
    is_special = message.foreign or message.bound_for or message.keys or spec.limit
    return track == spec.track and not (has_past or is_special)


def on_arrival(job: Arrival, settings: Settings) -> Verdict | None:
    """Return None if the delivery is to run here and now."""
    delivery, message, record = job.delivery, job.message, job.record
    if message.foreign and (ended := notices.record_in(message)):
        event = fates.REVOKED_EVENT if ended.state is JobState.REVOKED else None
        return Verdict(ACK, event=event, ended=ended)
    if job.surplus:
        return Verdict(ACK, log=LogLine(DEBUG, "was relayed twice, and this copy is dropped"))
    if job.lacks_bridge:
        return _for_a_bridge(job)
    # A purge leaves what is running, even if that is delivered again afterwards.
    if job.purged and not (delivery.started or (record and record.state in _HAS_RUN)):
        log = LogLine(INFO, "was purged while it was delayed")
        end = verdicts.EndPurged(message, delivery.lane.queue)
        return Verdict(ACK, (), end, fates.REVOKED_EVENT, log)
    if record and record.state.final:
        return fates.already_ended(job, record)
    if record and message.journal and _has_gone_on(message, record):
        return fates.stale(message)
    if job.revoked:
        return fates.revoked(job)
    if delivery.started:
        return _lost_for_good(job, "its worker was lost")
    if message.bound_for is not None:
        body = fates.encode_as_sent(replace(message, bound_for=None, turn=message.turn + 1))
        return Verdict(Replace((Outgoing(Lane(*message.bound_for), body),)))
    if job.spec is None:
        return _unknown(job, settings)
    is_keyed = message.keys or job.spec.limit
    if is_keyed and not job.has_permit:
        (successor,) = fates.next_turn(job, job.spec.track, keys=message.keys or Keys()).successors
        return Verdict(ACK, fates.waiting_again(job), verdicts.Divert(message, successor))
    is_unusual = delivery.crashes or message.deaths or job.track != job.spec.track
    if is_unusual and (verdict := _rerouted(job, job.spec, settings)):
        return verdict
    if is_keyed and job.is_at_shut_gate:
        action = replace(fates.next_turn(job, job.spec.track), ahead=True)
        return Verdict(action, fates.waiting_again(job))
    return None if job.accepted else GIVE_BACK


def after_run(job: RunEnd, settings: Settings) -> Verdict:
    message, outcome = job.message, job.outcome
    if not isinstance(outcome, outcomes.Returned):
        verdict = _without_result(job, outcome, settings)
        if job.revoked and not (verdict.is_conclusive() or type(verdict.action) is Bury):
            return fates.revoked(job)  # in place of another try
        return verdict
    if not records.has_record(message):
        return DONE
    record = record_of(
        message,
        _SUCCESS,
        result=outcome.result,
        progress=job.progress,
        queue=job.delivery.lane.queue,
        worker=job.worker,
        started=job.started,
    )
    return fates.succeeded(message, record)


def reason_to_bury(
    message: Message, spec: TaskSpec, outcome: outcomes.AnyFailed
) -> DeathReason | None:
    """Return None if a job whose task has raised is to run again."""
    tries_left = spec.retry is None or message.attempt < spec.retry.attempts
    match outcome:
        case outcomes.Rejected(requeue=requeue):
            return None if requeue else DeathReason.REJECTED
        case outcomes.RetryRequested() if tries_left or outcome.is_rate_limited:
            return None
        case outcomes.Raised(retryable=True) if spec.retry and tries_left:
            return None
    return DeathReason.FAILED


def _rerouted(job: Arrival, spec: TaskSpec, settings: Settings) -> Verdict | None:
    """Judge a message that has been in workers that died, or has come on the wrong track."""
    deaths, log = suspects.deaths(job.delivery, job.message), None
    if deaths >= suspects.SUSPECT_AFTER and job.journaled > job.message.journaled:
        # It has got further, so no one step kills its worker every time.
        action = fates.next_turn(job, spec.track, deaths=0, cell="", journaled=job.journaled)
        return Verdict(action, fates.waiting_again(job))
    if deaths >= suspects.SUSPECT_AFTER and not spec.acks_late:
        deaths = 0  # a run would have marked it as started, so it has killed no worker
    elif deaths >= suspects.ALONE_AFTER + settings.task_max_crashes:
        failure = Failure("WorkerLost", f"{deaths} workers have died while they held it")
        return fates.buried(job, DeathReason.CRASHED, failure)
    # A server may drop a message that it has delivered often, so the server's count is kept low.
    elif (
        job.track == fates.track_for(deaths, spec.track)
        and job.delivery.crashes < suspects.SUSPECT_AFTER
    ):
        return None
    elif job.message.deaths < suspects.SUSPECT_AFTER <= deaths:
        log = LogLine(WARNING, "was lost with two workers, so it is now a suspect")
    return Verdict(
        fates.next_turn(job, spec.track, deaths=deaths), fates.waiting_again(job), log=log
    )


def _for_a_bridge(job: Arrival) -> Verdict:
    """Even to end the job here would leave its sender waiting. So it is offered again, for ever."""
    message = job.message
    assert message.foreign is not None
    template = "came from %s, and waits for a worker that can answer its sender"
    is_first = message.held_since is None
    log = LogLine(WARNING if is_first else DEBUG, template, (message.foreign.system,))
    delay, since = random.uniform(1, 3), due_since(message) or time.time()
    return Verdict(fates.next_turn(job, job.track, delay, held_since=since), log=log)


def _unknown(job: Arrival, settings: Settings) -> Verdict:
    failure = Failure("UnknownTask", f"no worker has a task named {job.message.task!r}")
    has = f", which has {job.namesake}" if job.namesake else ""
    why = LogLine(WARNING, "is not a task of this worker%s", (has,))
    offered = _for_another_version(job, job.track, failure, why, settings)
    return offered or fates.buried(job, DeathReason.UNKNOWN_TASK, failure)


def _mismatched(job: RunEnd, failure: Failure, settings: Settings) -> Verdict:
    why = LogLine(WARNING, "has arguments that this worker does not know (%s)", (failure.message,))
    offered = _for_another_version(job, job.spec.track, failure, why, settings)
    return offered or fates.buried(job, DeathReason.FAILED, failure)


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
    action = fates.next_turn(job, track, delay, deferred=deferred + delay)
    again = replace(job.message, turn=job.message.turn + 1)
    statuses = fates.statuses_of(job, JobState.PENDING, delay, again, failure=failure)
    return Verdict(action, statuses, event=fates.RELEASED_EVENT, log=log)


def _has_gone_on(message: Message, record: Record) -> bool:
    """Whether a later turn has run. The next turn's record alone is written before it is sent."""
    turns_ahead = record.step - records.step_of(message)
    return turns_ahead > (0 if record.state is JobState.STARTED else 1)


def _suspend(job: RunEnd, outcome: outcomes.Suspended) -> Verdict:
    message, now = job.message, time.time()
    until = min(math.inf if outcome.until is None else outcome.until, now + _LONGEST_SUSPENSION)
    (successor,) = _to_go_on(job, due=until, deaths=0, cell="", journaled=outcome.seen).successors
    again, delay = replace(message, turn=message.turn + 1), max(0, until - now)
    shown = {"progress": job.progress, "waiting_for": outcome.waiting_for}
    statuses = fates.statuses_of(job, JobState.WAITING, delay, again, **shown)
    suspend = verdicts.Suspend(message, successor, outcome.holder, outcome.seen, until)
    event = VerdictEvent("suspended", waiting_for=outcome.waiting_for)
    return Verdict(ACK, statuses, suspend, event)


def _to_go_on(job: RunEnd, **changes: Any) -> Replace:
    """The next turn continues this attempt. The job has started, so it can no longer expire."""
    ran = job.message.ran + job.elapsed
    return fates.next_turn(
        job, job.spec.track, ran=ran, expires=None, eta=None, deferred=0, **changes
    )


def _without_result(job: RunEnd, outcome: outcomes.NoResult, settings: Settings) -> Verdict:
    message, spec = job.message, job.spec
    if isinstance(outcome, outcomes.Failed) and (reason := reason_to_bury(message, spec, outcome)):
        return fates.buried(job, reason, outcome.failure)
    match outcome:
        case outcomes.Raised(failure):
            assert spec.retry is not None
            delay = spec.retry.delay_after(message.attempt)
            return _retry(job, failure, delay, settings)
        case outcomes.RetryRequested(failure, delay, is_rate_limited):
            if is_rate_limited:
                return _slow_down(_noting(job, failure, settings), failure, delay)
            return _retry(job, failure, delay, settings)
        case outcomes.Rejected(failure):
            log = LogLine(INFO, "requeued itself")
            return _requeue(_noting(job, failure, settings), failure, log)
        case outcomes.Mismatched(failure):
            return _mismatched(job, failure, settings)
        case outcomes.Crashed(failure, cell, alone):
            crashes = message.crashes + alone
            if crashes >= settings.task_max_crashes or not spec.acks_late:
                return fates.buried(job, DeathReason.CRASHED, failure)
            log = LogLine(WARNING, "will run again, because %s", (failure.message,))
            return _requeue(
                _noting(job, failure, settings), failure, log, crashes=crashes, cell=cell
            )
        case outcomes.Throttled(delay):
            action = fates.next_turn(job, spec.track, delay, held_since=due_since(message))
            outlast = fates.for_delay(message, delay)
            return Verdict(action, fates.waiting_again(job, delay), outlast, fates.RELEASED_EVENT)
        case outcomes.Suspended():
            return _suspend(job, outcome)
        case outcomes.Displaced(superseded):
            return (
                fates.stale(message)
                if superseded
                else Verdict(_to_go_on(job), event=fates.RELEASED_EVENT)
            )
        case outcomes.Revoked():
            return fates.revoked(job)
        case outcomes.Interrupted() if not job.began:  # a release would keep the mark
            return Verdict(
                fates.next_turn(job, spec.track) if job.marked else RELEASE,
                event=fates.RELEASED_EVENT,
            )
        case outcomes.Interrupted() if not spec.acks_late:
            return _lost_for_good(job, "it was interrupted")
        case outcomes.Interrupted():
            log = LogLine(WARNING, "was interrupted, and goes back to its queue")
            event = VerdictEvent("rejected", requeue=True)
            # A message that went back as it came would not say that its job now has a journal.
            is_outdated = message.journal and not decode(job.delivery.body).journal
            back = fates.next_turn(job, spec.track) if is_outdated else RELEASE
            return Verdict(back, fates.statuses_of(job, JobState.PENDING), None, event, log)
        case outcomes.Expired():
            return fates.buried(job, DeathReason.EXPIRED, records.EXPIRED)
        case _:
            assert_never(outcome)


def _noting(job: RunEnd, failure: Failure, settings: Settings) -> RunEnd:
    """Add this run to the earlier attempts, as far as the next message has room for them."""
    bare = len(job.delivery.body) - len(encode(job.message.earlier))
    room = settings.max_message_size - bare - _TURN_BYTES
    earlier = past_attempts.with_failure(job.message, failure, job.worker, room, job.started)
    return replace(job, message=replace(job.message, earlier=earlier))


def _anew(job: RunEnd, delay: float, **changes: Any) -> Replace:
    """An attempt that ended by itself killed no worker, so the job is no longer a suspect."""
    changes |= {"due": time.time(), "deaths": 0, "cell": "", "deferred": 0, "ran": 0}
    return fates.next_turn(job, job.spec.track, delay, **changes)


def _retry(job: RunEnd, failure: Failure, delay: float, settings: Settings) -> Verdict:
    attempt, expires = job.message.attempt, job.message.expires
    if expires is not None and expires < time.time() + delay and sequence_of(job.message):
        return fates.buried(job, DeathReason.EXPIRED, records.EXPIRED)  # now, to free its key
    job = _noting(job, failure, settings)
    again = replace(job.message, attempt=attempt + 1, turn=job.message.turn + 1)
    template = "will be retried in %.3g s, after attempt %d ended in %s"
    log = LogLine(WARNING, template, (delay, attempt, str(failure)))
    action = _anew(job, delay, attempt=again.attempt)
    statuses = fates.statuses_of(job, JobState.RETRY, delay, again, failure=failure)
    outlast = fates.for_delay(job.message, delay)
    return Verdict(action, statuses, outlast, VerdictEvent("retried", failure), log)


def _slow_down(job: RunEnd, failure: Failure, delay: float) -> Verdict:
    """Under a Limit the gate does the waiting, and the job is the first to pass it afterwards."""
    message, limit = job.message, job.spec.limit if job.has_permit else None
    delay = delay or _SLOWING_FOR_NO_TIME
    action, follow_up = _anew(job, 0 if limit else delay), fates.for_delay(message, delay)
    if limit is not None:
        action = replace(action, ahead=True)
        follow_up = verdicts.HoldBack(message, terms_of(limit, job.spec.name).limit, delay)
    again = replace(message, turn=message.turn + 1)
    statuses = fates.statuses_of(job, JobState.RETRY, delay, again, failure=failure)
    template = "was told to slow down, and will run again in %.1f s"
    log = LogLine(INFO, template, (delay,))
    if limit is not None and delay > _LONG_HOLD_BACK:
        log = LogLine(
            WARNING, f"{template}. Its limit starts no job with its key until then", (delay,)
        )
    return Verdict(action, statuses, follow_up, VerdictEvent("retried", failure), log)


def _requeue(job: RunEnd, failure: Failure, log: LogLine, **changes: Any) -> Verdict:
    action = fates.next_turn(job, job.spec.track, due=time.time(), **changes)
    statuses = fates.statuses_of(
        job, JobState.PENDING, of=replace(job.message, turn=job.message.turn + 1)
    )
    return Verdict(action, statuses, None, VerdictEvent("rejected", failure, requeue=True), log)


def _lost_for_good(job: Facts, how: str) -> Verdict:
    failure = Failure("WorkerLost", f"{how}, and with acks_late off runs only once")
    return fates.buried(job, DeathReason.CRASHED, failure)
