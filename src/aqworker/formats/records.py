"""What is stored about a job: its state, and its dead letter if it cannot go on."""

import time
import traceback
import zlib
from enum import StrEnum
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Raw
from msgspec.structs import replace

from aqworker.formats.message import Cohort, Message, Undecodable, Versioned, decoder, encode

VERSION = 1

NO_RESULT = Raw()

# A record replaces another only if its step is no lower, so a late write cannot turn a job back.
CLAIMED_STEP = 0
ENQUEUED_STEP = 1
_FIRST_WORKER_STEP = 2

_MAX_BRIEF = 500
_MAX_MESSAGE = 4_000
_MAX_TRACEBACK = 32_000


class JobState(StrEnum):
    """Where a job stands."""

    UNKNOWN = "UNKNOWN"
    """There is no record: the id was never issued, has expired, or its task keeps no result."""
    PENDING = "PENDING"
    """The job is waiting for a worker, for its time, or for its limit."""
    STARTED = "STARTED"
    """A worker is running the job."""
    RETRY = "RETRY"
    """An attempt has failed, and the job is waiting for its next one."""
    SUCCESS = "SUCCESS"
    """The task has returned."""
    FAILURE = "FAILURE"
    """The job has failed, and will not be tried again."""
    REVOKED = "REVOKED"
    """The job was revoked, it expired, or its queue was purged."""

    @property
    def final(self) -> bool:
        """Whether the job has ended. A final state never changes."""
        return self in FINAL_STATES


FINAL_STATES = frozenset({JobState.SUCCESS, JobState.FAILURE, JobState.REVOKED})
WAITING = frozenset({JobState.PENDING, JobState.RETRY})


class Failure(msgspec.Struct, frozen=True, omit_defaults=True):
    """Why an attempt failed, as text, so that any process can read it."""

    type: str
    """The name of the exception's class, or of a cause such as `WorkerLost`."""
    message: str
    """The exception's message."""
    traceback: str = ""
    """The formatted traceback. It is empty if the task's own code raised nothing."""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Describe an exception. A very long message or traceback loses its middle."""
        trace = "".join(traceback.format_exception(error)) if error.__traceback__ else ""
        text, first = text_of(error), error
        while isinstance(first, BaseExceptionGroup):  # whose own text says nothing of the cause
            first = first.exceptions[0]
        if first is not error:
            text += f", the first being {type(first).__name__}: {text_of(first)}"
        return cls(type(error).__name__, clip(text), clip(trace, _MAX_TRACEBACK))

    def brief(self) -> Self:
        """Return a form that is small enough for any server."""
        return type(self)(self.type, self.message[:_MAX_BRIEF])

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


REVOKED = Failure("Revoked", "it was called off")


class Progress(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a task last reported through `current_job().progress()`."""

    done: int | float
    """How much of the work is done, in the task's own unit."""
    total: int | float | None = None
    """How much work there is in all, if the task has said so."""
    message: str = ""
    """The task's own words about what it is doing."""


class Record(Versioned, kw_only=True, omit_defaults=True, gc=False):
    """A job's state, as the store keeps it or a reply carries it."""

    id: str
    token: str = ""
    task: str
    state: JobState
    step: int
    at: float
    attempt: int = 1
    progress: Progress | None = None
    result: Raw = NO_RESULT
    failure: Failure | None = None
    hidden: bool = False
    """Whether the failure may quote arguments that are kept from operators."""
    unique: str | None = None
    unique_for: float = 0
    same_as: tuple[str, str] | None = None
    """The id and token of the job that turned out to have this one's unique key."""
    cohort: Cohort | None = None
    queue: str | None = None


def record_of(
    message: Message,
    state: JobState,
    *,
    step: int | None = None,
    progress: Progress | None = None,
    result: Raw = NO_RESULT,
    failure: Failure | None = None,
) -> Record:
    """Return the record of a message's job in this state, as of now."""
    return Record(
        v=VERSION,
        id=message.id,
        token=message.token,
        task=message.sent_as or message.task,  # the name by which its sender can decode the result
        state=state,
        step=_FIRST_WORKER_STEP + message.turn if step is None else step,
        at=time.time(),
        attempt=message.attempt,
        progress=progress,
        result=result,
        failure=failure,
        hidden=message.hidden and failure is not None,
        unique=message.unique,
        unique_for=message.unique_for,
        cohort=message.cohort,
        queue=message.queue,
    )


decode_record = decoder(Record, VERSION, "a job's record")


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


def text_of(error: object) -> str:
    """Return an exception's message, even if its `__str__` is broken."""
    try:
        return str(error)
    except Exception:
        return "(the exception's __str__ failed)"


def clip(text: str, limit: int = _MAX_MESSAGE) -> str:
    """Bound text, keeping both ends, and make it valid UTF-8."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [{len(text) - limit} characters cut] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
