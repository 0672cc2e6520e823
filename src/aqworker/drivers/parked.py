"""The jobs that release 0.1 left waiting under a Limit. Nothing adds to them any more."""

from collections.abc import Sequence
from typing import NamedTuple

from aqworker.drivers.broker import Lane, Outgoing

PARKED_PAGE = 100


class ParkedJob(NamedTuple):
    gate: str
    ticket: str
    queue: str
    payload: bytes
    """The track, a line feed and the message."""

    @property
    def outgoing(self) -> Outgoing:
        track, _, body = self.payload.partition(b"\n")
        return Outgoing(Lane(self.queue, track.decode()), body)


class ParkedJobs:
    """As it stands, this serves a store that had no such release."""

    async def exist(self) -> bool:
        return False

    async def count(self, queue: str) -> int:
        return 0

    async def first(self) -> list[ParkedJob]:
        """Return up to PARKED_PAGE jobs from the fronts of some gates, each gate's in order."""
        return []

    async def remove(self, jobs: Sequence[ParkedJob]) -> None:
        pass
