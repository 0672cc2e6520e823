"""What it means that a step has no record. No I/O.

A step has no record until a worker starts it, and none again once that has expired. Two facts of a
chain fill these gaps: a part is sent when the one before it has succeeded, and never otherwise. So
what comes before a part says what a missing record means, and a part that has begun proves that
all before it have succeeded. What neither fact settles is shown as unknown.
"""

import time
from typing import NamedTuple

from aqworker.formats.outline import CallShape
from aqworker.monitor.workflows.boxes import STOPPED, Box, BoxState


class Gate(NamedTuple):
    """What the surroundings of a part say about it."""

    state: BoxState
    """The state of a job that has no record."""
    since: float | None = None
    """When the part was sent."""
    is_revoked: bool = False

    @property
    def is_shut(self) -> bool:
        return self.state in (BoxState.NEVER_RAN, BoxState.NOT_REACHED)


PASSED = Gate(BoxState.SUCCEEDED)


def inferred(call: CallShape, gate: Gate) -> Box:
    """Return the box of a call that has no record."""
    box = Box("call", call.task, gate.state, queue=call.queue)
    if gate.state not in (BoxState.QUEUED, BoxState.UNKNOWN):
        return box
    if not call.is_tracked:
        box.state, box.note = BoxState.UNKNOWN, "Its task keeps no result, so it has no record."
    elif call.is_unique or call.id:
        box.state, box.note = (
            BoxState.UNKNOWN,
            "It has no record. Another job may have its id or key.",
        )
    elif gate.state is BoxState.UNKNOWN:
        box.note = "Its record has expired, or it has not started."
    elif call.is_delayed:
        due = gate.since + call.countdown if call.countdown and gate.since else call.eta
        if due is None:
            box.note = "It was sent with a delay, which may not be over."
        elif due > time.time():
            box.state, box.until = BoxState.DELAYED, due
    return box


def gate_after(before: Box, chain: Gate, is_old: bool, is_stopped: bool) -> Gate:
    """Return the gate of the part that follows another."""
    if before.state is BoxState.SUCCEEDED:
        # Records expire in the order of their jobs' ends.
        state = BoxState.UNKNOWN if is_old and before.ended_at is None else BoxState.QUEUED
    elif before.state is BoxState.UNKNOWN:
        state = BoxState.UNKNOWN
    elif before.state is BoxState.UNCOUNTED:
        state = BoxState.UNKNOWN if is_old or is_stopped else BoxState.NOT_REACHED
    elif before.state in STOPPED or is_stopped or chain.is_revoked:
        state = BoxState.NEVER_RAN
    else:
        state = BoxState.NOT_REACHED
    return Gate(state, before.ended_at, chain.is_revoked)
