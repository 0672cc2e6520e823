"""The envelope in which a task travels. docs/formats.md describes it for other programs."""

import secrets
from typing import Annotated

import msgspec
from msgspec import Meta, Raw

VERSION = 1

NO_ARGS = Raw(b"[]")
NO_KWARGS = Raw(b"{}")

Stamp = str | int | float | bool

_Name = Annotated[str, Meta(min_length=1, max_length=200)]
_Count = Annotated[int, Meta(ge=0, le=2**53)]


class Message(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """One enqueued call. Arguments stay raw JSON until the task is about to run."""

    v: int
    id: _Name
    task: _Name
    args: Raw = NO_ARGS
    kwargs: Raw = NO_KWARGS
    token: Annotated[str, Meta(pattern="^[0-9a-f]{0,32}\\Z")] = ""
    """Tells this job from others that had its id. Only an id that the sender chose needs one."""
    sent: float | None = None
    eta: float | None = None
    expires: float | None = None
    stamps: dict[str, Stamp | list[Stamp]] | None = None
    tracked: bool = True
    """Whether the job's state and result are recorded."""
    reply_to: _Name | None = None
    """The broadcast topic on which a sender that has no store hears of the job."""
    attempt: _Count = 1
    turn: _Count = 0
    """How many times a worker has put the job back, for any reason."""
    crashes: _Count = 0
    """How many pool processes have died under it."""
    deferred: Annotated[float, Meta(ge=0)] = 0
    """How many seconds it has waited for a worker that knows its task."""


class Undecodable(ValueError):
    """Bytes that are not in a format which this release reads."""


class _Versioned(msgspec.Struct):
    v: int


encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Message).decode


def decode(body: bytes) -> Message:
    try:
        message = _decode(body)
    except (ValueError, RecursionError) as error:
        check_version(body, VERSION)
        raise Undecodable(f"it is not an aqworker message: {error}") from None
    if message.v != VERSION:
        check_version(body, VERSION)
    return message


def check_version(body: bytes, known: int) -> None:
    """Raise if `body` declares a format version other than `known`."""
    try:
        found = msgspec.json.decode(body, type=_Versioned).v
    except (ValueError, RecursionError):
        return
    if found != known:
        raise Undecodable(f"it has format version {found}, and this release reads version {known}")


def new_id() -> str:
    return secrets.token_hex(16)
