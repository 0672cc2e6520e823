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
_Track = Annotated[str, Meta(pattern="^(inline|pool)(-[1-9])?\\Z")]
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
    expires: float | None = None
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
    priority: Annotated[int, Meta(ge=0, le=9)] = 0
    root: _Name | None = None
    parent: _Name | None = None
    depth: _Count = 0
    """One more than that of the job whose task sent it. Nested waits are told apart by it."""
    unique: Annotated[str, Meta(pattern="^[0-9a-f]{32}\\Z")] | None = None
    """A digest of the task's name and the key that only one unfinished job may have."""
    unique_for: Annotated[float, Meta(ge=0, le=2**32)] = 0
    """How many seconds the key stays taken once the job has ended."""
    copy: _Count = 0
    """Tells apart the copies of a message from the outbox, which may be published twice."""
    queue: _Name | None = None
    """Set for a job with a chosen id or a unique key, which a purge of this queue must free."""
    limit_key: _Name | None = None
    waited: bool = False
    """Whether it has just waited its turn under a Limit."""
    next: "list[Hop] | None" = None
    """Where its result goes."""
    flows: "list[Flow] | None" = None
    """The workflows that it is part of, from the innermost outwards."""
    cohort: Cohort | None = None
    bound_for: tuple[_Name, _Track] | None = None
    """The real queue and track of a step that waits elsewhere, because its queue is unusable."""
    hidden: bool = False
    """Whether its arguments are kept from operators."""
    headers: dict[str, str] | None = None
    """What middleware passes from the sender to the task, such as a trace's context."""


class Step(msgspec.Struct, tag="step", omit_defaults=True):
    """A task that gets the result as its first argument."""

    message: Message
    queue: _Name
    track: _Track
    countdown: Annotated[float, Meta(ge=0, le=2**32)] = 0


class Join(msgspec.Struct, tag="join", omit_defaults=True):
    """A slot in a group's list of results."""

    group: _Name
    index: _Count
    expected: _Count
    shown: bool = False
    """Whether a step follows the group, so that their chain's job shows the group's progress."""


Hop = Step | Join


class Flow(msgspec.Struct, omit_defaults=True):
    """A workflow. A chain has the id of its last job."""

    id: _Name
    task: _Name | None = None
    """None for a group, which has no record of its own."""
    on_error: Step | None = None
    cohort: Cohort | None = None
    """The cohort of the workflow's own job."""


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
