"""The first half of a send: check a plan, and lay it out as rows for the broker and the store.

There is no I/O here, so whatever is wrong with one call is raised before any is sent.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from aqworker.client import entries
from aqworker.client.plans import Draft, Plan
from aqworker.config.settings import Settings
from aqworker.drivers.broker import Outgoing
from aqworker.drivers.store import Entry
from aqworker.errors import InvalidArgument
from aqworker.formats.codec import too_large
from aqworker.formats.message import NO_KWARGS, Message, encode
from aqworker.formats.records import ENQUEUED_STEP, UNKNOWN_ARGS, JobState, Record, record_of

_PENDING = JobState.PENDING  # an enum's member is slow to look up


class ServerTraits(NamedTuple):
    """What preparing must know of the servers."""

    max_delay: float
    """The most seconds by which the broker can delay a task."""
    keeps_records: bool
    """Whether there is a store for jobs' records."""


class UniqueKey(Struct, frozen=True):
    """The rows for a job that was sent with `unique=`."""

    entry: Entry
    """Leads from the key to this job."""
    if_taken: Entry
    """The job's final entry, for its group to count if another job turns out to have the key."""


class PreparedJob(Struct, frozen=True, gc=False):
    """One job's message, with its rows for the broker and the store."""

    message: Message
    outgoing: Outgoing
    pending: Entry | None = None
    """Its PENDING record, if the store keeps one."""
    unique_key: UniqueKey | None = None

    @property
    def claims(self) -> bool:
        """Whether it has a chosen id or a unique key, which another job may have."""
        return self.pending is not None and bool(self.message.token or self.unique_key)


class Prepared(Struct, frozen=True, gc=False):
    """Everything that one send writes."""

    jobs: Sequence[PreparedJob]
    entries: Sequence[Entry] = ()
    """What must be in the store before any of the jobs can run."""


def prepare(plan: Plan, settings: Settings, servers: ServerTraits) -> Prepared:
    """Raises InvalidArgument if a message is too large, or its delay is too long."""
    jobs = [prepare_draft(draft, settings, servers) for draft in plan.starts]
    for draft in plan.later:
        _check_delay(draft, servers)
    if not (servers.keeps_records and plan.promised):
        return Prepared(jobs, plan.entries)
    first = max((draft.delay for draft in plan.starts), default=0)
    delay = min(first + sum(draft.delay for draft in plan.later), servers.max_delay)
    records = [promised_record(draft.message, draft.lane.queue) for draft in plan.promised]
    promised = [
        entries.of_record(record, settings.result_expires, delay, settings.history)
        for record in records
    ]
    return Prepared(jobs, [*plan.entries, *promised])


def pending_record(message: Message, queue: str | None = None) -> Record:
    """Return the record of a job that has just been enqueued."""
    return record_of(message, _PENDING, ENQUEUED_STEP, queue=queue)


def promised_record(last: Message, queue: str | None) -> Record:
    """A chain's last step lacks its first argument, which may turn out to be hidden."""
    record = pending_record(last, queue)
    record.args, record.kwargs = UNKNOWN_ARGS, NO_KWARGS
    return record


def prepare_draft(draft: Draft, settings: Settings, servers: ServerTraits) -> PreparedJob:
    message = draft.message
    outgoing = Outgoing(draft.lane, encode(message), draft.delay)
    if len(outgoing.body) > settings.max_message_size:
        raise too_large(
            f"{message.task}: the message", len(outgoing.body), settings.max_message_size
        )
    if draft.delay:
        _check_delay(draft, servers)
    return prepare_job(message, outgoing, settings, servers.keeps_records)


def prepare_job(
    message: Message, outgoing: Outgoing, settings: Settings, keeps_records: bool
) -> PreparedJob:
    if not (message.tracked and keeps_records):
        return PreparedJob(message, outgoing)
    record, result_expires = pending_record(message, outgoing.lane.queue), settings.result_expires
    pending = entries.of_record(record, result_expires, outgoing.delay, settings.history)
    if message.unique is None:
        return PreparedJob(message, outgoing, pending)
    ending = entries.of_record(record_of(message, JobState.REVOKED), result_expires, history=False)
    key = UniqueKey(entries.of_unique_key(record, outgoing.delay), if_taken=ending)
    return PreparedJob(message, outgoing, pending, key)


def _check_delay(draft: Draft, servers: ServerTraits) -> None:
    if draft.delay > servers.max_delay:
        raise InvalidArgument(
            f"{draft.message.task}: countdown or eta is too far off: "
            f"this broker can delay a task by {servers.max_delay // 86_400:.0f} days"
        )
