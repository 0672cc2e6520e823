"""What a picture is made of. Nothing here is hidden from operators. Times are in Unix seconds."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Literal

from msgspec import Struct

from aqworker.formats.records import Awaited, Progress


class BoxState(StrEnum):
    """How a part of a picture stands. A large group lists its members in this order."""

    FAILED = "failed"
    REVOKED = "revoked"
    RUNNING = "running"
    RETRYING = "retrying"
    WAITING = "waiting"
    QUEUED = "queued"
    DELAYED = "delayed"
    UNKNOWN = "unknown"
    NEVER_RAN = "never ran"
    NOT_REACHED = "not reached"
    SUCCEEDED = "succeeded"
    NOT_NEEDED = "not needed"
    """An error task, unless something has failed."""
    UNCOUNTED = "uncounted"
    """A member of a large group that there has been no time to read yet."""


STOPPED = frozenset({BoxState.FAILED, BoxState.REVOKED, BoxState.NEVER_RAN})
UNDER_WAY = frozenset(
    {BoxState.RUNNING, BoxState.RETRYING, BoxState.WAITING, BoxState.QUEUED, BoxState.DELAYED}
)


class Window(Struct):
    """Which of a box's parts are shown."""

    key: str
    """Names the box in a request for another page."""
    total: int
    page: int
    size: int


class Box(Struct, omit_defaults=True):
    kind: Literal["call", "chain", "group", "step", "sleep", "signal", "run"]
    name: str
    state: BoxState
    id: str | None = None
    """The id of its job, if that has a record or is in a queue."""
    earlier: list[str] = []
    """The jobs that failed in its place and were resumed, oldest first."""
    position: int | None = None
    """Its place in its chain, group or journal, from 0."""
    queue: str | None = None
    attempt: int = 1
    started_at: float | None = None
    ended_at: float | None = None
    until: float | None = None
    """When its delay, its sleep or its wait ends."""
    progress: Progress | None = None
    waiting_for: tuple[Awaited, ...] = ()
    error: str | None = None
    value: str | None = None
    """The start of a journalled step's result, or of a signal's value."""
    note: str | None = None
    has_begun: bool = False
    """Whether a record shows that it was sent, and so that all before it had finished."""
    is_durable: bool = False
    is_kept: bool = False
    """Whether it had succeeded before the latest resumption, which did not run it again."""
    catches: bool = False
    """Whether it is a group with `return_exceptions`."""
    counts: dict[BoxState, int] = {}
    parts: "list[Box]" = []
    window: Window | None = None
    on_error: "Box | None" = None
    workflow: str | None = None
    """The id of a picture of its own."""

    def walk(self) -> "Iterator[Box]":
        """Yield it, and each box that is shown inside it."""
        yield self
        for part in self.parts:
            yield from part.walk()


class Signal(Struct, omit_defaults=True):
    """A signal that no wait has taken yet."""

    name: str
    at: float
    value: str | None


class JournalView(Struct, omit_defaults=True):
    steps: list[Box] = []
    window: Window | None = None
    counts: dict[BoxState, int] = {}
    signals: list[Signal] = []
    signal_count: int = 0


class Picture(Struct):
    job: Box | None = None
    """The job that was asked for, or the one that has resumed it."""
    workflow: Box | None = None
    """The outermost workflow around that job."""
    workflow_id: str | None = None
    sent_at: float | None = None
    sent_by: str | None = None
    """The id of the job whose task sent the workflow, or else the job."""
    is_run: bool = False
    """Whether `sent_by` waits for it."""
    journal: JournalView | None = None
    enqueued: list[Box] = []
    """The jobs and workflows that the job's task has sent, less those that its journal shows."""
    actions: list[Literal["resume", "revoke", "terminate"]] = []
    action_reports: list[str] = []
    """How the actions stand that have outlasted their requests."""
    not_resumable: str | None = None
    """Why it cannot be resumed, although something in it has failed."""
    is_partial: bool = False
    """Whether another look, at once, would read more."""
    notes: list[str] = []

    @property
    def whole(self) -> Box | None:
        """What the actions apply to."""
        return self.workflow or self.job
