"""What a worker and its pool children say to each other. Both run the same release."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from aqworker.formats.records import Failure, Progress
from aqworker.formats.waits import Wait
from aqworker.worker.pool.world import World
from aqworker.worker.run.outcomes import OwnOutcome


class LoggerState(Struct, frozen=True, array_like=True):
    """The settings of one logger, apart from its handlers."""

    level: int = 0
    propagate: bool = True
    disabled: bool = False
    filters: tuple[str, ...] = ()
    """The name of each."""


class OutputSetup(Struct):
    """How the worker logs and prints. A child gets this first, and then its `Setup`."""

    loggers: dict[str, LoggerState]
    disabled_up_to: int
    """The level that was given to `logging.disable`."""
    handlers: set[str]
    """The key of each of the app's handlers."""
    files: set[str]
    """The paths that handlers write to."""
    replaces_console: bool
    captures_warnings: bool
    encoding: str | None
    errors: str | None


class Setup(Struct):
    """What a child needs in order to load the worker's app."""

    app: str
    factory: str | None
    world: World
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


class Start(Struct, tag=True, array_like=True, gc=False):
    """Asks a child to run a message."""

    message: Raw
    queue: str
    soft_time_limit: float | None
    crashes: int
    items: Sequence[Raw] = ()
    """For a batch, the message of each item."""
    serial: int = 0
    """Tells apart the runs that one child is sent."""
    half_time: float | None = None
    """For a suspect, which may be a durable job."""
    worker: str = ""
    start_by: float | None = None
    """Set if it is sent ahead: it may start only before this monotonic time, and with a ticket."""


class Reply(Struct, array_like=True):
    """How a run in the pool has ended. The monotonic clock is the same in every process."""

    outcome: OwnOutcome
    began: float
    ended: float


class Cancel(Struct, tag=True, array_like=True):
    """Asks a child to cancel one of its suspects."""

    serial: int
    time_limit: float | None
    """The limit that has passed, if that is the reason."""
    is_interrupted: bool


class RunNote(Struct, tag=True):
    """Says that a task has called a method of its `RunHost`."""

    serial: int
    news: Wait | int | str | tuple[Failure]
    """A wait, the serial of one that is over, the journal's key, or why the task must be ended."""


class ProgressNote(Struct, tag=True):
    """A task's latest progress."""

    serial: int
    progress: Progress


class LogNote(Struct, tag=True):
    """A record that a child has logged, for `log_relay`."""

    pickled: bytes


class FinalFailureNote(Struct, tag=True):
    """Asks whether the child may log a final failure.

    The worker says yes with an empty request. It sends none to a child that it has told to end.
    """


class EndNote(Struct, tag=True):
    """Says that a suspect has ended. It has no outcome if it was cancelled."""

    serial: int
    outcome: OwnOutcome | None


JobNote = RunNote | ProgressNote | EndNote
Note = JobNote | LogNote | FinalFailureNote

decode_output_setup = Decoder(OutputSetup).decode
decode_setup = Decoder(Setup).decode
decode_start = Decoder(Start).decode
decode_order: Callable[[bytes], Start | Cancel] = Decoder(Start | Cancel).decode
decode_reply = Decoder(Reply).decode
decode_note: Callable[[bytes], Note] = Decoder(Note).decode
