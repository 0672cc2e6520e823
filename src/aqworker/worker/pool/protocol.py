"""What a worker and its pool children say to each other. Both run the same release."""

from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from aqworker.formats.records import Progress
from aqworker.formats.waits import Wait
from aqworker.worker.run.outcomes import OwnOutcome


class Setup(Struct):
    app: str
    factory: str | None
    middleware: list[str]
    tasks: list[str]
    resources: list[str]
    modules: list[str]
    main: str | None
    """Which of the modules is the worker's `__main__`."""
    script: str | None
    """Its file, if it was run by path."""
    settings: dict[str, Any]
    own_providers: list[str]
    """Settings whose credential provider has no importable name, so the child's app must set it."""
    log_levels: dict[str, int]


class Start(Struct, tag=True, array_like=True, gc=False):
    message: Raw
    queue: str
    soft_time_limit: float | None
    serial: int = 0
    """Tells apart the suspects that one child runs at once."""


class Cancel(Struct, tag=True, array_like=True):
    serial: int
    time_limit: float | None
    """The limit that has passed, if that is the reason."""


class WaitNote(Struct, tag=True):
    serial: int
    job: str
    wait: Wait | int
    """A wait that has begun or changed, or the serial of one that is over."""


class ProgressNote(Struct, tag=True):
    serial: int
    progress: Progress


class LogNote(Struct, tag=True):
    record: dict[str, Any]


class EndNote(Struct, tag=True):
    serial: int
    outcome: OwnOutcome | None


Note = WaitNote | ProgressNote | LogNote | EndNote

decode_setup = Decoder(Setup).decode
decode_start = Decoder(Start).decode
decode_order: Callable[[bytes], Start | Cancel] = Decoder(Start | Cancel).decode
decode_outcome: Callable[[bytes], OwnOutcome] = Decoder(OwnOutcome).decode
decode_note: Callable[[bytes], Note] = Decoder(Note).decode
