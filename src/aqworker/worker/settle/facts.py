"""What is known of a delivery when its fate is decided."""

import math

from msgspec import Struct

from aqworker.drivers.broker import Delivery
from aqworker.formats.message import Message
from aqworker.formats.records import Progress, Record
from aqworker.task_options import TaskSpec
from aqworker.worker.reservations import Permit
from aqworker.worker.run import outcomes


class Facts(Struct, frozen=True, gc=False):
    delivery: Delivery
    message: Message

    @property
    def has_permit(self) -> bool:
        """Whether it was taken from the store, and not from the broker."""
        return type(self.delivery.receipt) is Permit

    @property
    def is_at_shut_gate(self) -> bool:
        """Whether the store has handed it out only so that the loss of its worker is recorded."""
        return type(permit := self.delivery.receipt) is Permit and permit.start_at == math.inf


class Arrival(Facts, frozen=True, gc=False):
    """A delivery that has just been fetched."""

    spec: TaskSpec | None
    """None if this worker does not know the task."""
    track: str
    accepted: bool = True
    """Whether this worker still takes from the delivery's queue."""
    revoked: bool = False
    purged: bool = False
    record: Record | None = None
    """The job's record, if it was looked up because the job may have run before."""
    namesake: str | None = None
    """For an unknown task, a known one whose name differs only in its module."""
    surplus: bool = False
    """Whether a relay published the message twice, and the other copy came first."""
    journaled: int = 0
    """For a redelivery, how many entries the job's journal has."""
    lacks_bridge: bool = False
    """Whether the job came from another task queue, whose sender this worker cannot answer."""


class RunEnd(Facts, frozen=True, gc=False):
    """A run that is over, whether or not the task's own code `began`."""

    spec: TaskSpec
    outcome: outcomes.Outcome
    began: bool = True
    marked: bool = False
    """Whether the broker may have the delivery marked as started."""
    revoked: bool = False
    progress: Progress | None = None
    elapsed: float = 0
    worker: str | None = None
    started: float | None = None
    """In Unix seconds. It is noted only for a job that had a record then."""
