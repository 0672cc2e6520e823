"""The errors of a job's earlier attempts, which travel in its message. No I/O."""

import time

from msgspec.structs import replace

from aqworker.formats import masking
from aqworker.formats.message import Message, PastAttempt, encode
from aqworker.formats.records import Failure, JobState, Record, clip, step_of

MAX_COUNT = 25
MAX_BYTES = 8 * 2**10
_MAX_TYPE = 100
_MAX_MESSAGE = 300
_MAX_TRACEBACK = 2_500

_LOST = Failure("WorkerLost", "its worker died, or lost its connection")


def with_failure(
    message: Message,
    failure: Failure,
    worker: str | None,
    room: int = MAX_BYTES,
    started: float | None = None,
) -> tuple[PastAttempt, ...]:
    """Return the message's earlier attempts, and the present one, in at most `room` bytes.

    Tracebacks give way first, the oldest before the rest. The first error is often the cause of
    the others, so attempts are then dropped from behind it.
    """
    # Scrubbed before it is cut, since a part of a secret could no longer be recognised.
    said = clip(masking.scrubbed(message, failure.message), _MAX_MESSAGE)
    trace = masking.scrubbed(message, failure.traceback) if message.memo else ""
    latest = PastAttempt(
        attempt=message.attempt,
        type=failure.type[:_MAX_TYPE],
        message=said,
        at=time.time(),
        worker=worker,
        started=started,
        class_path=failure.class_path,
        traceback=clip(trace, _MAX_TRACEBACK),
    )
    kept, room = [*message.earlier, latest], min(room, MAX_BYTES)
    for place, each in enumerate(kept):
        if each.traceback and len(encode(kept)) > room:
            kept[place] = replace(each, traceback="")
    while len(kept) > MAX_COUNT or len(encode(kept)) > room:
        if len(kept) == 1:
            return ()
        first, dropped, *rest = kept
        kept = [replace(first, left_out=first.left_out + dropped.left_out + 1), *rest]
    return tuple(kept)


def after_redelivery(message: Message, record: Record) -> tuple[PastAttempt, ...]:
    """A broker redelivers a message as it was, so only the record tells of runs that were lost."""
    if record.step != step_of(message):
        return message.earlier
    known = replace(message, earlier=record.earlier or message.earlier)
    if record.state is not JobState.STARTED:
        return known.earlier
    return with_failure(known, _LOST, record.worker, started=record.started)
