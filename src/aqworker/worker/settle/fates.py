"""The verdicts, and the parts of verdicts, that several decisions share. No I/O."""

import time
from logging import DEBUG, INFO
from typing import Any

from msgspec.structs import replace

from aqworker.client import lanes
from aqworker.client.burial import new_letter
from aqworker.client.status_writer import StatusUpdate
from aqworker.drivers.broker import ACK, Bury, Outgoing, Replace
from aqworker.formats import records
from aqworker.formats.letters import DeathReason
from aqworker.formats.message import Message, encode
from aqworker.formats.records import Failure, JobState, Record, record_of
from aqworker.worker import suspects
from aqworker.worker.settle import verdicts
from aqworker.worker.settle.facts import Facts, RunEnd
from aqworker.worker.settle.verdicts import LogLine, Statuses, Verdict, VerdictEvent
from aqworker.workflows.lifetimes import is_at_risk

SUCCEEDED_EVENT = VerdictEvent("succeeded")
RELEASED_EVENT = VerdictEvent("released")
REVOKED_EVENT = VerdictEvent("revoked")
_STALE_LINE = LogLine(DEBUG, "has gone on without this message, which is dropped")


def succeeded(message: Message, record: Record) -> Verdict:
    statuses = (StatusUpdate(record, message.reply_to),)
    follow_up = for_workflows(message, statuses) if message.flows else None
    return Verdict(ACK, statuses, follow_up, SUCCEEDED_EVENT)


def revoked(job: Facts) -> Verdict:
    message = job.message
    statuses = statuses_of(job, JobState.REVOKED, failure=records.REVOKED)
    log = LogLine(INFO, "was revoked")
    return Verdict(ACK, statuses, for_workflows(message, statuses), REVOKED_EVENT, log)


def already_ended(job: Facts, record: Record) -> Verdict:
    """Finish what a worker left half done: it stored this final record, and then vanished."""
    if record.state is JobState.SUCCESS or record.failure is None:
        return succeeded(job.message, record)
    if record.failure == records.REVOKED:
        return revoked(job)
    is_purged = record.state is JobState.REVOKED and record.failure != records.EXPIRED
    if job.message.journal and (is_purged or record.step > records.step_of(job.message)):
        return Verdict(ACK, log=_STALE_LINE)  # any dead letter is that of a later turn
    reason = DeathReason.EXPIRED if record.state is JobState.REVOKED else DeathReason.FAILED
    return buried(job, reason, record.failure)


def stale(message: Message) -> Verdict:
    """For a job that has gone on or ended. Whoever ended it may have left the rest undone."""
    return Verdict(ACK, (), verdicts.ReadRecord(message), RELEASED_EVENT, _STALE_LINE)


def buried(job: Facts, reason: DeathReason, failure: Failure) -> Verdict:
    message, state = job.message, JobState.FAILURE
    event = VerdictEvent("rejected" if reason is DeathReason.REJECTED else "failed", failure)
    if reason is DeathReason.EXPIRED:
        state, event = JobState.REVOKED, VerdictEvent("revoked", expired=True)
    progress = job.progress if isinstance(job, RunEnd) else None
    statuses = statuses_of(job, state, failure=failure, progress=progress)
    statuses = statuses or (
        StatusUpdate(record_for(job, message, state, failure=failure), letter_only=True),
    )
    statuses = tuple(replace(each, buried_in=job.delivery.lane.queue) for each in statuses)
    shown = replace(failure, args="")  # those are for the sender, and a letter is for operators
    action = Bury(new_letter(message.id, message, job.delivery.body, reason, shown))
    log = LogLine.of_dead_letter(reason, failure)
    return Verdict(action, statuses, for_workflows(message, statuses), event, log)


def for_workflows(message: Message, statuses: Statuses) -> verdicts.FollowUp | None:
    """Return what a step's final record means for the workflows that it is part of."""
    if not (message.flows and statuses and (record := statuses[0].record).state.final):
        return None
    if record.state is JobState.SUCCESS:
        return verdicts.AdvanceWorkflow(message, record.result)
    return verdicts.FailWorkflows(message, record.failure or records.REVOKED)


def for_delay(message: Message, delay: float) -> verdicts.FollowUp | None:
    """Return what it means for a job's workflows or group that the job is put off."""
    return verdicts.OutlastDelay(message, delay) if is_at_risk(message, delay) else None


def next_turn(job: Facts, track: str, delay: float = 0, **changes: Any) -> Replace:
    """Send a job round again, with its options and count of deaths, unless `changes` has others."""
    message, deaths = job.message, suspects.deaths(job.delivery, job.message)
    eta = time.time() + delay if delay else message.eta
    usual = {"turn": message.turn + 1, "eta": eta, "deaths": deaths}
    again = replace(message, **usual | changes)
    lane = lanes.lane(job.delivery.lane.queue, track_for(again.deaths, track), again.priority)
    return Replace((Outgoing(lane, encode_as_sent(again), delay),))


def encode_as_sent(message: Message) -> bytes:
    """A job goes back under the name that it came with, which older workers know too."""
    return encode(
        replace(message, task=message.sent_as, sent_as=None) if message.sent_as else message
    )


def track_for(deaths: int, usual: str) -> str:
    return lanes.SUSPECT if deaths >= suspects.SUSPECT_AFTER else usual


def waiting_again(job: Facts, delay: float = 0) -> Statuses:
    """A job whose worker died still reads as STARTED. A worker that lives writes STARTED again."""
    return statuses_of(job, JobState.PENDING, delay) if job.delivery.crashes else ()


def statuses_of(
    job: Facts, state: JobState, delay: float = 0, of: Message | None = None, **fields: Any
) -> Statuses:
    """`of` is the message that takes the delivered one's place, if any does."""
    if not records.has_record(message := of or job.message):
        return ()
    record = record_for(job, message, state, **fields)
    if delay and state is not JobState.WAITING:
        record.due = record.at + delay
    return (StatusUpdate(record, message.reply_to, delay),)


def record_for(job: Facts, message: Message, state: JobState, **fields: Any) -> Record:
    queue = message.bound_for[0] if message.bound_for else job.delivery.lane.queue
    record = record_of(message, state, queue=queue, **fields)
    if isinstance(job, RunEnd) and job.began:
        record.worker, record.started = job.worker, job.started or record.at - job.elapsed
    return record
