"""How a job's record becomes the entries that a store keeps. No I/O."""

from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from aqworker.client import listings
from aqworker.config import units
from aqworker.config.names import digest
from aqworker.drivers.history import Arguments, Listing
from aqworker.drivers.store import Entry, JoinTerms, Membership, Space
from aqworker.formats.journal import job_name
from aqworker.formats.message import NO_KWARGS, encode
from aqworker.formats.records import (
    ENQUEUED_STEP,
    FINAL_STATES,
    UNKNOWN_ARGS,
    Record,
    abridged,
    whole_arguments,
)

UNFINISHED_TTL = 30 * units.DAY
"""How long a record outlives its job's due time. The task itself waits for ever."""

_FREED_KEY_TTL = 600.0  # long enough to outlast a late confirmation from the sender
_AT_ONCE = 0.001
_ENDED_STEP = 2**40  # later than any step of a job
_JOB = Space.JOB  # every job passes here, and Python 3.11 is slow to look up an enum's member


class Holder(NamedTuple):
    """The job that has an id or a unique key."""

    id: str
    token: str


def final_ttl(record: Record, result_expires: float) -> float:
    """As long as a key leads to a job, or others of its cohort may run, the job has a record."""
    for_cohort = UNFINISHED_TTL + record.cohort.delay if record.cohort else 0
    return max(result_expires, record.unique_for, for_cohort)


def of_record(
    record: Record, result_expires: float, delay: float = 0, history: bool = True
) -> Entry:
    """Without `history`, the job is not listed, and its arguments are not stored."""
    final = record.state in FINAL_STATES
    ttl, membership = result_expires if final else UNFINISHED_TTL + delay, None
    if final and (record.cohort or record.unique_for):
        ttl = final_ttl(record, result_expires)
        if cohort := record.cohort:
            terms = JoinTerms(cohort.size, 0, ttl, result_expires)
            membership = Membership(f"{cohort.id}:ended", terms)
    claimed_in = record.queue if final else None
    listing = arguments = None
    if history or record.memo:  # with a memo, the arguments are part of the result
        listing, stored = listings.of_record(record) if history else None, abridged(record)
        if stored.args_size or (final and record.hides_arguments):
            arguments = _arguments(record, stored, _may_be_first(record))
    else:
        stored = replace(record, args=UNKNOWN_ARGS, kwargs=NO_KWARGS, args_size=0)
    return Entry(
        record.id,
        record.token,
        record.step,
        final,
        ttl,
        encode(stored),
        membership,
        claimed_in,
        _JOB,
        listing,
        arguments,
    )


def of_failed(record: Record, ttl: float) -> Entry:
    """Return the copy of a final record that stands for the job while it has a dead letter.

    Only operators read the copy, so its error is stored without the secrets that it quotes.
    """
    if record.safe_failure:
        record = replace(record, failure=record.safe_failure)
    name, stored = job_name(record), abridged(record)
    listing = listings.of_failure(record, Space.FAILED + name)
    entry = Entry(name, "", ENQUEUED_STEP, True, ttl, encode(stored), space=Space.FAILED)
    has_any = stored.args_size or record.hides_arguments
    arguments = _arguments(record, stored, with_body=True) if has_any else None
    return replace(entry, listing=listing, arguments=arguments)


def expiring(entry: Entry) -> Entry:
    """Return an entry whose write deletes what it replaces, since a store has no other delete."""
    return replace(entry, ttl=_AT_ONCE, arguments=None, listing=None)


def without_listing(entry: Entry) -> Entry:
    """Return a record's entry as it is once `of_failed` stands for the job."""
    assert entry.listing is not None
    return replace(entry, listing=Listing(entry.id, entry.listing.at, None), arguments=None)


def _arguments(record: Record, stored: Record, with_body: bool) -> Arguments:
    """Hidden arguments get size 0, as a sender that did not know the task may have stored them."""
    body = whole_arguments(record) if with_body and stored is not record else b""
    return Arguments(job_name(record), stored.args_size, body)


def _may_be_first(record: Record) -> bool:
    """Whether the store may lack the job's arguments. A later step gets them from a worker."""
    if record.step <= ENQUEUED_STEP:
        return not record.state.final
    return record.workflow is not None and (record.progress is None or record.state.final)


def of_unique_key(record: Record, delay: float = 0) -> Entry:
    """Return the entry that leads from a unique key to its job. A final entry is a free key."""
    assert record.unique is not None
    step, final, body = record.step, False, encode([record.id, record.token])
    if record.state not in FINAL_STATES:
        ttl = UNFINISHED_TTL + delay
    elif record.unique_for:
        step, ttl = _ENDED_STEP, record.unique_for
    else:
        final, ttl, body = True, _FREED_KEY_TTL, b""
    token = digest(record.id, record.token)
    return Entry(record.unique, token, step, final, ttl, body, space=Space.UNIQUE)


def holder_in(key_body: bytes | None) -> Holder | None:
    return msgspec.json.decode(key_body, type=Holder) if key_body else None
