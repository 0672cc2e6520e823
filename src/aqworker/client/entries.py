"""How a job's record becomes the entries that a store keeps. No I/O."""

from typing import NamedTuple

import msgspec

from aqworker.config import units
from aqworker.config.names import digest
from aqworker.drivers.store import Entry, JoinTerms, Membership, Space
from aqworker.formats.message import encode
from aqworker.formats.records import FINAL_STATES, Record

UNFINISHED_TTL = 30 * units.DAY
"""How long a record outlives its job's due time. The task itself waits for ever."""

_FREED_KEY_TTL = 600.0  # long enough to outlast a late confirmation from the sender
_ENDED_STEP = 2**40  # later than any step of a job


class Holder(NamedTuple):
    """The job that has an id or a unique key."""

    id: str
    token: str


def of_record(record: Record, result_expires: float, delay: float = 0) -> Entry:
    final = record.state in FINAL_STATES
    # As long as a key leads to the job, the job has a record.
    ttl = max(result_expires, record.unique_for) if final else UNFINISHED_TTL + delay
    membership = None
    if final and (cohort := record.cohort) is not None:
        ttl = max(ttl, UNFINISHED_TTL + cohort.delay)
        terms = JoinTerms(cohort.size, 0, ttl, result_expires)
        membership = Membership(f"{cohort.id}:ended", terms)
    claimed_in = record.queue if final else None
    body = encode(record)
    return Entry(record.id, record.token, record.step, final, ttl, body, membership, claimed_in)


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
