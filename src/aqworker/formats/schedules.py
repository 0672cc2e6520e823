"""A saved schedule, as the store keeps it. docs/formats.md describes it for other programs."""

from typing import Any

from msgspec import Raw, Struct

from aqworker.formats.message import NO_ARGS, NO_KWARGS, Versioned, decoder

VERSION = 1


class SavedCall(Struct, tag="call", omit_defaults=True):
    task: dict[str, Any]
    """The task's name, and what else the saver knew of it."""
    args: Raw = NO_ARGS
    kwargs: Raw = NO_KWARGS
    options: dict[str, Any] = {}
    open: bool = False
    """Whether its workflow fills in its first argument."""


class SavedChain(Struct, tag="chain", omit_defaults=True):
    parts: "list[SavedWork]"
    on_error: SavedCall | None = None


class SavedGroup(Struct, tag="group", omit_defaults=True):
    parts: "list[SavedWork]"
    on_error: SavedCall | None = None
    return_exceptions: bool = False


SavedWork = SavedCall | SavedChain | SavedGroup


class ScheduleDefinition(Versioned, omit_defaults=True):
    """What to send, and when."""

    work: SavedWork
    grace: float
    every: float | None = None
    cron: str | None = None
    zone: str | int | None = None
    """The zone of `cron`: its name, or its offset from UTC in seconds."""


decode_terms = decoder(ScheduleDefinition, VERSION, "a saved schedule")
