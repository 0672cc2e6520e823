"""What Celery's commands are given: the worker, and the request that they serve."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from celery import Celery
from kombu.clocks import LamportClock

from aqworker.control.wire import own_label
from aqworker.formats.codec import encode_untyped
from aqworker.integrations.celery.control.election import Election
from aqworker.integrations.celery.control.pidbox import clock_in
from aqworker.integrations.celery.control.requests import MAX_SIZE, ControlRequest
from aqworker.integrations.celery.control.revoking import Revocations
from aqworker.integrations.celery.events import CeleryEvents
from aqworker.integrations.celery.intake import Intake
from aqworker.worker.wiring import Parts


@dataclass(frozen=True, slots=True)
class CommandContext:
    celery_app: Celery
    parts: Parts
    intake: Intake
    events: CeleryEvents
    revocations: Revocations
    election: Election
    request: ControlRequest

    @property
    def name(self) -> str:
        return self.parts.identity.label

    @property
    def clock(self) -> LamportClock:
        return clock_in(self.celery_app)

    async def run_own(self, command: str, arguments: Mapping[str, object]) -> Any:
        """Run one of aqworker's commands, which checks its own arguments."""
        encoded = encode_untyped(command, (), arguments, MAX_SIZE)
        return await self.parts.responder.run(command, encoded.kwargs)


def unique_name(parts: Parts) -> str:
    """Return the name in this worker's `hello`, by which it knows that greeting as its own."""
    member = parts.identity.member
    return own_label(member.name, member.id)
