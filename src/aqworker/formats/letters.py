"""A dead letter: a header that says why a job could not go on, and then the job's message."""

import zlib
from enum import StrEnum
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from aqworker.formats.message import Undecodable, Versioned, decode, decoder, encode
from aqworker.formats.records import Failure, JobState, Record, record_of

VERSION = 1


class DeathReason(StrEnum):
    """Why a message became a dead letter."""

    FAILED = "failed"
    """The last attempt raised or ran out of time, or the arguments or result did not fit."""
    REJECTED = "rejected"
    """The task raised `Reject`."""
    EXPIRED = "expired"
    """The job's `expires` passed before it could start."""
    CRASHED = "crashed"
    """Its process died too often, or it was interrupted with `acks_late` off."""
    UNKNOWN_TASK = "unknown-task"
    """No worker knew the task within `task_unknown_grace`."""
    UNDECODABLE = "undecodable"
    """The bytes in the queue were not a message that this release can read."""


class DeadLetterHeader(Versioned, kw_only=True, omit_defaults=True):
    """The first line of a dead letter. The message follows it, byte for byte."""

    id: str
    task: str | None = None
    reason: DeathReason
    failure: Failure
    attempt: int = 1
    died: Annotated[float, Meta(ge=0, le=2**36)]
    hidden: bool = False
    deflated: Annotated[int, Meta(ge=0, le=2**31)] = 0
    """The size of the message, if it follows in zlib's format because it would not fit as it is."""


_decode_header = decoder(DeadLetterHeader, VERSION, "a dead letter")


def encode_letter(header: DeadLetterHeader, body: bytes) -> bytes:
    """Return a dead letter's bytes: the header's line, and then the message."""
    return b"%b\n%b" % (encode(header), zlib.compress(body) if header.deflated else body)


def decode_letter(letter: bytes) -> tuple[DeadLetterHeader, bytes]:
    """Split a dead letter into its header and message. Raises Undecodable if it is none."""
    head, _, body = letter.partition(b"\n")
    if (header := _decode_header(head)).deflated:
        try:
            body = zlib.decompressobj().decompress(body, header.deflated)
        except zlib.error as error:
            raise Undecodable(f"it is not a dead letter: {error}") from None
    return header, body


def record_of_letter(letter: bytes, queue: str, step: int | None = None) -> Record | None:
    """Return the record that a worker writes with a dead letter. What is no message has none."""
    try:
        header, body = decode_letter(letter)
        message = decode(body)
    except Undecodable:
        return None
    message.hidden |= header.hidden
    message.by_name &= header.reason is DeathReason.UNKNOWN_TASK
    state = JobState.REVOKED if header.reason is DeathReason.EXPIRED else JobState.FAILURE
    record = record_of(message, state, step, failure=header.failure, queue=queue)
    record.at = header.died
    return record


def shrink_letter(letter: bytes) -> bytes | None:
    """Return the next smaller form of a letter that a server has refused. No form cuts the message.

    Compressing a JSON message always saves more than a brief header takes. Other bytes may not
    compress, and are then stored with no header, which also reads as an undecodable letter.
    """
    try:
        header, body = decode_letter(letter)
    except Undecodable:
        return None
    if body and not header.deflated:
        return encode_letter(replace(header, deflated=len(body)), body)
    if (brief := header.failure.brief()) != header.failure:
        return encode_letter(replace(header, failure=brief), body)
    return body if header.reason is DeathReason.UNDECODABLE else None
