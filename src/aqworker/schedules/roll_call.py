"""Finding out which schedulers run, and which declared schedules they send.

A scheduler is on the broker's roster, as a worker is, so the sign needs no store and ends with the
process. It tells the rest when it is asked.
"""

import contextlib
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from aqworker.client import Client
from aqworker.control.caller import Audience, Caller

TOPIC = "schedulers"
COMMAND = "declared"

_PATIENCE = 2.0


class ScheduleSummary(msgspec.Struct):
    """A schedule as text. Times are ISO 8601, in its own zone."""

    name: str
    kind: Literal["declared", "saved"]
    runs: str = ""
    when: str = ""
    zone: str = ""
    last: str | None = None
    next: str | None = None


@dataclass(frozen=True, slots=True)
class RollCall:
    schedulers: list[str] = field(default_factory=list)
    """The names of those that have answered."""
    declared: dict[str, ScheduleSummary] = field(default_factory=dict)
    """The declared schedules that any of them sends, by name."""
    is_complete: bool = True
    """Whether every scheduler on the roster has answered."""

    @property
    def warning(self) -> str | None:
        """Why no schedule at all is being sent, if that is so."""
        if self.schedulers:
            return None
        if not self.is_complete:
            return "A scheduler is connected but does not answer, so schedules may not be sent."
        return (
            "No scheduler is running, so no schedule is sent. "
            "Start one with `aqworker beat`, or with `aqworker run -B`."
        )

    def lacks(self, declared: str) -> bool:
        """Whether schedulers run, and none of them has the declared schedule of this name."""
        return bool(self.schedulers) and self.is_complete and declared not in self.declared


def lack_warning(name: str) -> str:
    return f"No running scheduler declares {name!r}, so it is not sent. Restart one with this code."


async def call_roll(client: Client) -> RollCall:
    broker = client.session().backend.broker
    if not (await broker.roster(TOPIC)).live:
        return RollCall()
    with contextlib.closing(Caller(broker, client.settings, TOPIC)) as caller:
        answers = await caller.ask(COMMAND, {}, Audience(timeout=_PATIENCE))
    declared: dict[str, ScheduleSummary] = {}
    is_complete = answers.from_everyone
    for reply in answers.replies.values():
        try:
            declared |= {row.name: row for row in msgspec.convert(reply, list[ScheduleSummary])}
        except msgspec.ValidationError:
            is_complete = False
    return RollCall(list(answers.replies), declared, is_complete)
