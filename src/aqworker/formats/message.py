"""The envelope in which a task travels. docs/formats.md describes it for other programs."""

import contextlib
import os
from collections.abc import Callable
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Raw

VERSION = 1

NO_ARGS = Raw(b"[]")
NO_KWARGS = Raw(b"{}")

Stamp = str | int | float | bool
"""The value of a stamp, which is a label that the sender attaches to a job."""

_Name = Annotated[str, Meta(min_length=1, max_length=200)]
_Track = Annotated[str, Meta(pattern="^(inline|pool)(-[1-9]|-low-[1-4])?\\Z")]
_Count = Annotated[int, Meta(ge=0, le=2**53)]


class Versioned(msgspec.Struct, gc=False):
    v: int


T = TypeVar("T", bound=Versioned)


class Cohort(msgspec.Struct, omit_defaults=True, gc=False):
    """The jobs behind one group's handle. Their records are kept until the last has ended."""

    id: _Name
    size: _Count
    delay: Annotated[float, Meta(ge=0, le=2**32)] = 0
    """The longest delay of any member, in seconds."""


class Keys(msgspec.Struct, omit_defaults=True, frozen=True, gc=False):
    """A message that has these waits in the store. They are empty if its task only has a Limit."""

    ordered_by: _Name | None = None
    fair_by: _Name | None = None
    debounce: _Name | None = None
    max_wait: Annotated[float, Meta(ge=0, le=2**32)] | None = None
    """For a debounced job, the most seconds by which later calls can put it off."""


class PastAttempt(msgspec.Struct, omit_defaults=True, frozen=True, gc=False):
    """An attempt that ended in an error, and after which the job was run again."""

    attempt: _Count
    type: str
    message: str
    at: float
    worker: str | None = None
    left_out: _Count = 0
    """How many attempts between this one and the next in the list were dropped to save room."""
    started: float | None = None
    class_path: str = ""
    traceback: str = ""


class Ending(msgspec.Struct, frozen=True, gc=False):
    """How a foreign job has ended, somewhere that could not tell its sender."""

    is_revoked: bool
    type: str
    message: str


class Foreign(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Marks a job that was taken over from another task queue, whose sender waits there."""

    system: _Name
    request: Raw
    """What the bridge to that system needs in order to answer the sender."""
    wants_result: bool = True
    """Whether the sender needs the result, even if the task has `ignore_result`."""
    ending: Ending | None = None
    """If set, the message runs nothing, and only has this passed on to the sender."""


class Message(Versioned, kw_only=True, omit_defaults=True, gc=False):
    """One enqueued call. Arguments stay raw JSON until the task is about to run."""

    id: _Name
    task: _Name
    sent_as: _Name | None = None
    """The alias that the sender used, once a worker has put the task's own name in `task`."""
    args: Raw = NO_ARGS
    kwargs: Raw = NO_KWARGS
    token: Annotated[str, Meta(pattern="^[0-9a-f]{0,32}\\Z")] = ""
    """Distinguishes jobs that reuse one id. Only an id that the sender chose needs a token."""
    sent: float | None = None
    eta: float | None = None
    due: float | None = None
    """When a later step, or another try, became ready to run."""
    held_since: float | None = None
    """When it was due, if a worker has put it back unstarted, as under a `rate_limit`."""
    horizon: float | None = None
    """For a step of a workflow with long delays, the earliest that its last step can be due."""
    expires: float | None = None
    time_limit: Annotated[float, Meta(gt=0, le=2**32)] | None = None
    """The sender's, in place of the task's own. So is `soft_time_limit`."""
    soft_time_limit: Annotated[float, Meta(gt=0, le=2**32)] | None = None
    stamps: dict[str, Stamp | list[Stamp]] | None = None
    tracked: bool = True
    """Whether the job's state and result are recorded."""
    reply_to: _Name | None = None
    """The broadcast topic that carries the job's states to a sender that has no store."""
    attempt: _Count = 1
    turn: _Count = 0
    """How many times a worker has put the job back, for any reason."""
    crashes: _Count = 0
    """How many child processes have died while running only this job."""
    deaths: _Count = 0
    """How many workers had died holding it when it was last put back. The broker adds more."""
    cell: Annotated[str, Meta(max_length=32)] = ""
    """Jobs suspected of crashing a worker run in one isolated process if their cells match."""
    deferred: Annotated[float, Meta(ge=0)] = 0
    """How many seconds it has waited for a worker that knows its task."""
    priority: Annotated[int, Meta(ge=-4, le=9)] = 0
    root: _Name | None = None
    parent: _Name | None = None
    depth: _Count = 0
    """One more than that of the job whose task sent it. Nested waits are told apart by it."""
    unique: Annotated[str, Meta(pattern="^[0-9a-f]{32}\\Z")] | None = None
    """A digest of the task's name and the key that only one unfinished job may have."""
    unique_for: Annotated[float, Meta(ge=0, le=2**32)] = 0
    """How many seconds the key stays taken once the job has ended."""
    copy: _Count = 0
    """Tells apart the copies of a message that may be published twice."""
    queue: _Name | None = None
    """Set for a job with a chosen id or a unique key, which a purge of this queue must free."""
    limit_key: _Name | None = None
    keys: Keys | None = None
    next: "list[Hop] | None" = None
    """Where its result goes."""
    flows: "list[Flow] | None" = None
    """The workflows that it is part of, from the innermost outwards."""
    cohort: Cohort | None = None
    journal: Annotated[str, Meta(max_length=240)] = ""
    """The key of the job's journal, once it is known to have one."""
    ran: Annotated[float, Meta(ge=0)] = 0
    """How many seconds this attempt had run before it was last suspended."""
    journaled: _Count = 0
    """How many entries its journal had when its deaths were last written off for progress."""
    bound_for: tuple[_Name, _Track] | None = None
    """The real queue and track of a step that waits elsewhere, because its queue is unusable."""
    hidden: bool = False
    """Whether its arguments are kept from operators."""
    by_name: bool = False
    """Whether nobody who knows its task has met it yet, so that `hidden` may be wrongly unset."""
    headers: dict[str, str] | None = None
    """What middleware passes from the sender to the task, such as a trace's context."""
    earlier: tuple[PastAttempt, ...] = ()
    workflow: _Name | None = None
    """The id of the outermost chain or group, or of the work of a `run`. Its outline has it too."""
    foreign: Foreign | None = None
    memo: Annotated[str, Meta(max_length=2000)] = ""
    """What an integration needs to rebuild the call from the job's record. A job that has a memo
    keeps its arguments even without history, and the tracebacks of its earlier attempts."""


def is_held_back(message: Message) -> bool:
    """Whether its latest delay came from a worker that could not start it yet."""
    return message.held_since is not None and message.held_since >= (message.due or 0)


def due_since(message: Message) -> float | None:
    """Return when a message's present attempt is or was first due, if the message says."""
    if is_held_back(message):
        return message.held_since
    return max(message.sent or 0, message.eta or 0, message.due or 0) or None


class Step(msgspec.Struct, tag="step", omit_defaults=True):
    """A task that gets the result as its first argument."""

    message: Message
    queue: _Name
    track: _Track
    countdown: Annotated[float, Meta(ge=0, le=2**32)] = 0


class Start(Step, tag="start"):
    """A task that has all its arguments, and ignores the result."""


class Fork(msgspec.Struct, tag="fork"):
    """A group that ignores the result. Its members are kept in the store, in pages."""

    id: _Name
    pages: _Count


class Join(msgspec.Struct, tag="join", omit_defaults=True):
    """A slot in a group's list of results."""

    group: _Name
    index: _Count
    expected: _Count
    shown: bool = False
    """Whether the group is directly in a chain, whose job then shows the group's progress."""
    ignored: bool = False
    """Whether nothing needs the list, so that the member is only counted."""


class JoinV2(Join, tag="join2"):
    """A Join below a `catch` or a `caller`. A worker that would overlook those cannot read it."""


class Finish(msgspec.Struct, tag="finish", omit_defaults=True):
    """The end of a chain whose last part is a group, and so is no job that could record it."""

    chain: _Name
    result: Raw = Raw()
    """The chain's result, if the group is empty."""


class Report(msgspec.Struct, tag="report"):
    """The end of a workflow that has a caller."""


Hop = Step | Start | Fork | Join | JoinV2 | Finish | Report


class Caller(msgspec.Struct, omit_defaults=True):
    """The durable job that has sent a workflow with `run`, and is told how it ends."""

    journal: str
    step: _Name
    revoked_by: list[str]
    """The keys of the revocations that apply to the caller, and so to its work."""
    depth: _Count = 0
    """How many callers the caller has above it."""


class Catch(msgspec.Struct, omit_defaults=True):
    """Where the failure of a member stops, in a group with `return_exceptions`."""

    slot: JoinV2 | None = None
    """What takes the failure in place of a result. None if the group does not fan in."""
    room: _Count = 0
    """How many bytes the failure may take there."""


class Flow(msgspec.Struct, omit_defaults=True):
    """A workflow. A chain has the id of its last job."""

    id: _Name
    task: _Name | None = None
    """None for anything but a chain, since only a chain has a record."""
    on_error: Step | Start | None = None
    cohort: Cohort | None = None
    """The cohort of the workflow's own job."""
    caller: Caller | None = None
    """Only the outermost can have one. Steps get it as they start, and until then lack it."""
    catch: Catch | None = None


class Undecodable(ValueError):
    """Bytes that are not in a format which this release reads."""


def decoder(kind: type[T], version: int, what: str) -> Callable[[bytes], T]:
    """Return a function that reads one version of a format, and raises Undecodable otherwise."""
    decode_json = msgspec.json.Decoder(kind).decode

    def decode(body: bytes) -> T:
        try:
            if (value := decode_json(body)).v == version:
                return value
            problem = None
        except (ValueError, RecursionError) as error:
            problem = f"it is not {what}: {error}"
        with contextlib.suppress(ValueError, RecursionError):
            if (found := msgspec.json.decode(body, type=Versioned).v) != version:
                problem = f"it has format version {found}, and this release reads version {version}"
        raise Undecodable(problem)

    return decode


encode = msgspec.json.Encoder().encode
decode = decoder(Message, VERSION, "an aqworker message")


def decode_or_none(body: bytes) -> Message | None:
    try:
        return decode(body)
    except Undecodable:
        return None


def new_id() -> str:
    return os.urandom(16).hex()
