"""One worker, as the monitors show it."""

import time
from dataclasses import dataclass
from typing import Literal, get_args

from aqworker.control.shapes import Overview, Shutdown
from aqworker.events import WorkerState

Status = Literal["running", "shutting down", "blocked", "stopped", "lost"]
STATUSES: tuple[Status, ...] = get_args(Status)


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    """Where workers share a name, all but the first have a suffix, as in `name#3f9a1c`."""
    id: str | None
    """Unlike the name, it never passes to a later worker. None if the broker has only a count."""
    status: Status
    since: float
    """When it was last heard, or else first missed, in Unix seconds."""
    answers: bool = False
    """Whether `overview` is from the latest poll."""
    overview: Overview | None = None
    """Its last answer, which shows what a blocked or lost worker was doing."""
    heartbeat: WorkerState | None = None

    @property
    def is_alive(self) -> bool:
        return self.status not in ("stopped", "lost")

    @property
    def block(self) -> WorkerState | None:
        """A blocked worker's own report, if it has been able to send one."""
        beat = self.heartbeat
        return beat if self.status == "blocked" and beat and beat.type == "worker-blocked" else None

    @property
    def queues(self) -> list[str]:
        """The queues that it consumes now, as far as is known."""
        if self.block:
            return self.block.queues
        return self.overview["queues"] if self.overview and self.is_alive else []

    @property
    def detail(self) -> str | None:
        """What a person should know besides the status, in a sentence or two."""
        age = _span(time.time() - self.since)
        if self.status == "stopped":
            return f"It shut down {age} ago."
        if self.status == "lost":
            return f"It was killed or cut off, and was last heard {age} ago."
        if self.block:
            return _describe_block(self.block)
        if self.status == "blocked":
            return (
                f"It is connected, but has not answered for at least {age}. Its process may be "
                "suspended, or in code that keeps the GIL."
                + ("" if self.id else " The broker can count workers, but cannot name them.")
            )
        if self.overview and (shutdown := self.overview.get("shutdown")):
            return _describe_shutdown(shutdown, self.overview["running"])
        return None if self.answers else "It did not answer the latest poll."


def _describe_block(report: WorkerState) -> str:
    unreported = time.time() - (report.local_received or report.timestamp)
    task = f" by {report.blocking_task}" if report.blocking_task else ""
    place = f", at {report.blocked_at}" if report.blocked_at else ""
    span = _span((report.blocked_for or 0) + unreported)
    return f"Its event loop has been blocked for {span}{task}{place}."


def _describe_shutdown(shutdown: Shutdown, running: int) -> str:
    began = f"It stopped taking tasks {_span(shutdown['elapsed'])} ago"
    if not running:
        return f"{began}, and is closing."
    tasks = "1 running task" if running == 1 else f"{running:,} running tasks"
    if (left := shutdown["left"]) is None:
        return f"{began}, and waits for {tasks}, with no time limit."
    return f"{began}, and waits up to {_span(left)} more for {tasks}."


def _span(seconds: float) -> str:
    if seconds < 120:
        return f"{max(0, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
