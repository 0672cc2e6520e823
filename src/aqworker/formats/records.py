"""A job's record: its state, its call and its errors."""

import time
import traceback
from enum import StrEnum
from typing import Literal, Self

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from aqworker.errors import TaskFailed
from aqworker.formats import lineage, masking
from aqworker.formats.codec.classes import class_name
from aqworker.formats.masking import HIDDEN, MAX_INLINE, Secrets
from aqworker.formats.message import (
    NO_KWARGS,
    Cohort,
    Message,
    PastAttempt,
    Versioned,
    decoder,
)

VERSION = 1

GROUP = "<group>"
"""The task in the record of a chain that ends in a group."""

NO_RESULT = Raw()
UNKNOWN_ARGS = Raw()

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
    WAITING = "WAITING"
    """The job is suspended in the store: it sleeps, or waits for a signal or for other jobs."""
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
IDLE_STATES = frozenset({JobState.PENDING, JobState.RETRY, JobState.WAITING})


class Failure(msgspec.Struct, frozen=True, omit_defaults=True):
    """Why an attempt failed, as text, so that any process can read it."""

    type: str
    """The name of the exception's class, or of a cause such as `WorkerLost`."""
    message: str
    """The exception's message."""
    traceback: str = ""
    """The formatted traceback. It is empty if the task's own code raised nothing."""
    class_path: str = ""
    """The exception's class, as `module:QualifiedName`. It is empty if there was no exception."""
    args: str = ""
    """The exception's `args` as JSON. They are kept only for a job from another task queue."""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Describe an exception. A very long message or traceback loses its middle."""
        trace = "".join(traceback.format_exception(error)) if error.__traceback__ else ""
        text, first = text_of(error), error
        while isinstance(first, BaseExceptionGroup):  # whose own text says nothing of the cause
            first = first.exceptions[0]
        if first is not error:
            text += f", the first being {type(first).__name__}: {text_of(first)}"
        kind = type(error)
        path = clip(class_name(kind), _MAX_BRIEF)
        return cls(kind.__name__, clip(text), clip(trace, _MAX_TRACEBACK), path)

    def brief(self) -> Self:
        """Return a form that is small enough for any server."""
        return type(self)(self.type, self.message[:_MAX_BRIEF], class_path=self.class_path)

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


REVOKED = Failure("Revoked", "it was called off")
EXPIRED = Failure("Expired", "it expired before it could start")


class Progress(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a task last reported through `current_job().progress()`."""

    done: int | float
    """How much of the work is done, in the task's own unit."""
    total: int | float | None = None
    """How much work there is in all, if the task has said so."""
    message: str = ""
    """The task's own words about what it is doing."""


class Awaited(msgspec.Struct, frozen=True, omit_defaults=True):
    """One thing that a WAITING job waits for."""

    kind: Literal["sleep", "signal", "run"]
    """Whether the task is in `sleep`, `wait_for` or `run`."""
    name: str
    """The name of the sleep, the signal or the run."""
    until: float | None = None
    """When the sleep ends or the wait times out, in Unix seconds."""


class StoppedBy(msgspec.Struct, frozen=True):
    """The step at which a workflow stopped."""

    id: str
    """The step's job id."""
    task: str
    """The name of the step's task."""


class Record(Versioned, kw_only=True, omit_defaults=True, gc=False):
    """A job's state and history, as the store keeps it or a reply carries it.

    The fields from `sent_to` on are missing from what the first release wrote.
    """

    id: str
    token: str = ""
    task: str
    state: JobState
    step: int
    at: float
    """When it last changed."""
    attempt: int = 1
    progress: Progress | None = None
    result: Raw = NO_RESULT
    failure: Failure | None = None
    hidden: bool = False
    """Whether the failure or a wait's name may quote arguments that are kept from operators."""
    unique: str | None = None
    unique_for: float = 0
    same_as: tuple[str, str] | None = None
    """The id and token of the job that turned out to have this one's unique key."""
    cohort: Cohort | None = None
    queue: str | None = None
    """The queue under which the claim on its chosen id or unique key is listed."""
    journal: str = ""
    waiting_for: tuple[Awaited, ...] = ()
    is_chain: bool = False
    """Whether the job stands for a chain, whose steps all share its signals."""
    sent_to: str | None = None
    """The job's queue."""
    sent: float | None = None
    due: float | None = None
    started: float | None = None
    worker: str | None = None
    parent: str | None = None
    root: str | None = None
    workflow: str | None = None
    stopped_by: StoppedBy | None = None
    """For a chain's job that another step has ended. `failure` is then that step's."""
    earlier: tuple[PastAttempt, ...] = ()
    hides_arguments: bool = False
    by_name: bool = False
    args: Raw = UNKNOWN_ARGS
    """Masked, like `kwargs`. A step of a workflow has none until a worker has met it."""
    kwargs: Raw = NO_KWARGS
    args_size: int = 0
    """The size of the whole arguments, if `args` and `kwargs` are abridged."""
    safe_failure: Failure | None = None
    """What operators see in place of `failure`, if the arguments have secrets."""
    memo: str = ""


def has_record(message: Message) -> bool:
    """A job with a journal has a record even if its result is ignored, to show that it waits."""
    return message.tracked or bool(message.journal)


def queued_state(message: Message) -> JobState:
    """Return the state of a job that has not started, as far as its message tells."""
    return JobState.RETRY if message.attempt > 1 else JobState.PENDING


def step_of(message: Message) -> int:
    """Return the step of the records that a worker writes in this turn of the job."""
    return _FIRST_WORKER_STEP + message.turn


def record_of(
    message: Message,
    state: JobState,
    step: int | None = None,
    progress: Progress | None = None,
    result: Raw = NO_RESULT,
    failure: Failure | None = None,
    waiting_for: tuple[Awaited, ...] = (),
    queue: str | None = None,
    worker: str | None = None,
    started: float | None = None,
) -> Record:
    """Return the record of a message's job in this state, as of now."""
    # Every job passes here. Python builds a dict for more than 15 keywords, which is far slower.
    record = Record(
        v=VERSION,
        id=message.id,
        token=message.token,
        task=message.sent_as or message.task,  # the name by which its sender can decode the result
        state=state,
        step=_FIRST_WORKER_STEP + message.turn if step is None else step,
        at=time.time(),
        attempt=message.attempt,
        result=result,
        sent_to=queue,
        sent=message.sent,
        started=started,
        worker=worker,
        args=message.args,
        kwargs=message.kwargs,
    )
    if progress or failure or waiting_for or message.earlier or message.journal:
        record.progress, record.failure, record.waiting_for = progress, failure, waiting_for
        record.earlier, record.journal = message.earlier, message.journal
    if message.parent or message.root or message.workflow or message.cohort:
        record.parent, record.root = message.parent, message.root
        record.workflow, record.cohort = message.workflow, message.cohort
    if message.unique or message.unique_for or message.queue or message.by_name or message.memo:
        record.unique, record.unique_for = message.unique, message.unique_for
        record.queue, record.by_name, record.memo = message.queue, message.by_name, message.memo
    if message.flows:
        record.is_chain = lineage.ends_chain(message)
    if message.eta or message.due:
        record.due = max(message.eta or 0, message.due or 0)
    if masking.has_secrets(message):
        _mask(record, message)
    return record


def _mask(record: Record, message: Message) -> None:
    record.hides_arguments = message.hidden
    record.hidden = message.hidden and (record.failure is not None or bool(record.waiting_for))
    record.args, record.kwargs = masking.shown(message)
    record.safe_failure, record.earlier = safe_errors(message, record.failure)


def abridged(record: Record) -> Record:
    """Return a record as it is stored and sent: with large arguments cut down."""
    if record.args_size or (size := len(record.args) + len(record.kwargs)) <= MAX_INLINE:
        return record
    args, kwargs = masking.abridge(masking.Shown(record.args, record.kwargs))
    return replace(record, args=args, kwargs=kwargs, args_size=size)


def whole_arguments(record: Record) -> bytes:
    """Return what is stored beside a record that has to be abridged: `[args, kwargs]`."""
    return b"[%b,%b]" % (record.args, record.kwargs)


def with_arguments(record: Record, whole: bytes) -> Record:
    """Return a record with what `whole_arguments` gave, in place of its abridged arguments."""
    args, kwargs = msgspec.json.decode(whole, type=tuple[Raw, Raw])
    return replace(record, args=args, kwargs=kwargs, args_size=0)


def safe_errors(
    message: Message, failure: Failure | None
) -> tuple[Failure | None, tuple[PastAttempt, ...]]:
    """Return a job's failure and earlier attempts, without what they quote of its secrets."""
    if not ((failure or message.earlier) and masking.has_secrets(message)):
        return failure, message.earlier
    try:
        secrets = Secrets(message.args, message.kwargs, message.hidden)
    except ValueError:
        secrets = None
    return failure and scrub_failure(failure, secrets), scrub_attempts(message.earlier, secrets)


def scrub_failure(failure: Failure, secrets: Secrets | None) -> Failure:
    """Without `secrets`, nothing says what the text may quote, so only the type is kept."""
    if failure in (REVOKED, EXPIRED):
        return failure
    texts = failure.message, failure.traceback
    said, trace = map(secrets.scrub, texts) if secrets else (None, None)
    if said is None or trace is None:
        said, trace = HIDDEN, ""
    return Failure(failure.type, said, trace, failure.class_path)


def scrub_attempts(
    earlier: tuple[PastAttempt, ...], secrets: Secrets | None
) -> tuple[PastAttempt, ...]:
    def scrubbed(each: PastAttempt) -> PastAttempt:
        safe = scrub_failure(Failure(each.type, each.message, each.traceback), secrets)
        return replace(each, message=safe.message, traceback=safe.traceback)

    return tuple(map(scrubbed, earlier))


_decode = decoder(Record, VERSION, "a job's record")


def decode_record(body: bytes) -> Record:
    """The arguments are copied, or they would keep a large result in memory after it is dropped."""
    record = _decode(body)
    record.args, record.kwargs = record.args.copy(), record.kwargs.copy()
    return record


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


def has_failed(record: Record) -> bool:
    """A job that expired reads as revoked, but it has a dead letter too."""
    has_expired = record.state is JobState.REVOKED and record.failure == EXPIRED
    return record.state is JobState.FAILURE or has_expired


def task_failed(job_id: str, failure: Failure) -> TaskFailed:
    return TaskFailed(job_id, failure.type, failure.message, failure.traceback)
