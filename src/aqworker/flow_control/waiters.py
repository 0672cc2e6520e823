"""Where in the store a keyed job waits, and what its message is when it comes out. No I/O."""

import math

from msgspec.structs import replace

from aqworker.config.names import slug
from aqworker.drivers.broker import Lane, Outgoing
from aqworker.drivers.waitlists import Stored, Waiter
from aqworker.formats import revocations
from aqworker.formats.journal import job_name
from aqworker.formats.message import Keys, Message, decode_or_none, encode

_NO_KEYS = Keys()


def waiter_of(message: Message, outgoing: Outgoing) -> Waiter:
    """`outgoing` has this message as its body."""
    keys, (queue, track) = message.keys or _NO_KEYS, outgoing.lane
    max_delay = None
    if keys.debounce and not message.turn:  # a later turn must not replace newer arguments
        max_delay = math.inf if keys.max_wait is None else keys.max_wait
    return Waiter(
        job_name(message),
        message.turn,
        Lane(queue, track.partition("-")[0]) if message.priority else outgoing.lane,
        slug(message.task),
        outgoing.body,
        limit_key_of(message),
        slug(keys.fair_by) if keys.fair_by else "",
        message.priority,
        sequence_of(message),
        outgoing.delay,
        max_delay,
        outgoing.even_if_full,
        _tags_of(message) if outgoing.delay and max_delay is None else (),
    )


def _tags_of(delayed: Message) -> tuple[str, ...]:
    """A revocation of a stamp, a workflow or a parent does not name the jobs that it covers."""
    if not ((delayed.stamps or delayed.flows) and sequence_of(delayed)):
        return ()
    return tuple(map(slug, revocations.covering(delayed)))


def limit_key_of(message: Message) -> str:
    return slug(message.limit_key) if message.limit_key else ""


def sequence_of(message: Message) -> str:
    """Name the jobs of a queue that run one at a time with this one. Empty if there are none."""
    if (keys := message.keys) is None:
        return ""
    if keys.debounce:
        task = slug(message.sent_as or message.task)
        return f"{task}:{slug(keys.debounce)}:{limit_key_of(message)}"
    return slug(keys.ordered_by) if keys.ordered_by else ""


def full_sequence(message: Message, queue: str) -> str:
    """Like `sequence_of`, but no other queue has this name."""
    return f"{slug(queue)} {sequence}" if (sequence := sequence_of(message)) else ""


def id_in(job: str) -> str:
    """Return the id in a `job_name`."""
    return job.partition(":")[2]


def body_of(stored: Stored) -> bytes:
    """A burst of debounced calls has the first one's id, and the rest of the last one's message."""
    if not stored.merged or (last := decode_or_none(stored.body)) is None:
        return stored.body
    return encode(replace(last, id=id_in(stored.job)))
