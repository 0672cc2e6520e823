"""What a worker does for the workflows of a step that has ended or is suspended."""

from collections.abc import Callable

from msgspec import Raw

from aqworker.client.status_writer import StatusWriter
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Outgoing
from aqworker.formats.message import Message
from aqworker.formats.records import Failure
from aqworker.workflows.failing import Failures
from aqworker.workflows.hops import Hops
from aqworker.workflows.lifetimes import Lifetimes


class Workflows:
    """Every method is safe to repeat."""

    def __init__(
        self,
        backend: Backend,
        status_writer: StatusWriter,
        settings: Settings,
        is_revoked: Callable[[str], bool],
    ) -> None:
        self._hops = Hops(backend, status_writer, settings, is_revoked)
        self._failures = Failures(backend, status_writer, settings, is_revoked)
        self._lifetimes = Lifetimes(backend.store, settings)

    async def advance(self, step: Message, result: Raw) -> list[Outgoing] | Failure:
        """Return what the broker is to get after a step's success, or why it cannot go on."""
        await self._lifetimes.outlast_others(step)
        return await self._hops.follow(step, result, step.next or [])

    async def fail(self, step: Message, failure: Failure) -> None:
        """End the workflows that a step is part of, as far as a group that catches its failure."""
        await self._failures.fail(step, failure)

    async def keep_alive(self, step: Message, delay: float) -> None:
        """Keep what a step's workflows have in the store, while the step is suspended."""
        await self._lifetimes.keep_alive(step, delay)

    async def outlast(self, step: Message, delay: float) -> None:
        """Like `keep_alive`, for a step that goes back to its queue with a delay."""
        await self._lifetimes.outlast(step, delay)
