"""Ending the workflows of purged steps."""

import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from aqworker.client.entries import UNFINISHED_TTL
from aqworker.client.status_writer import StatusUpdate, StatusWriter
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.formats import revocations
from aqworker.formats.message import NO_ARGS, NO_KWARGS, Flow, Message
from aqworker.formats.records import Failure
from aqworker.runtime.batching import in_batches
from aqworker.runtime.timing import together
from aqworker.workflows.failing import Failures

PURGED = Failure("Purged", "its queue was purged")


class PurgedSteps:
    def __init__(self, backend: Backend, status_writer: StatusWriter, settings: Settings) -> None:
        self._broker, self._store = backend.broker, backend.store
        self._status_writer = status_writer
        self._failures = Failures(backend, status_writer, settings, is_revoked=lambda id: False)
        self._to_tell: dict[str, tuple[Flow, Message]] = {}

    async def end(self, messages: Sequence[Message], comes_again: bool) -> None:
        """Write the workflows' final records. With `comes_again`, a worker will meet the steps."""
        # Steps with the same innermost workflow have all the others in common too.
        found = list({each.flows[0].id: each for each in messages if each.flows}.values())
        reached = await together([self._failures.reach(step, PURGED) for step in found])
        statuses: list[StatusUpdate] = []
        to_tell = {}
        for step, flows in zip(found, reached, strict=True):
            brief = replace(step, args=NO_ARGS, kwargs=NO_KWARGS)
            for flow in flows:
                statuses += self._failures.ending(flow, step, PURGED)
                if flow.on_error or flow.caller or flow.catch:
                    # Nested chains can share an id, and each have an error task.
                    told = flow.on_error.message if flow.on_error else flow
                    to_tell[told.id] = flow, brief
        await self._status_writer.write(statuses)
        told_before = await self._told_before(to_tell, comes_again)
        for id, (flow, step) in to_tell.items():
            if _key(flow) not in told_before:
                self._to_tell.setdefault(id, (flow, step))

    async def finish(self) -> None:
        """Send what follows from the failures. If it was sent earlier, it could be purged too."""
        for page in in_batches(list(self._to_tell.values())):
            await together([self._failures.tell(flow, step, PURGED) for flow, step in page])

    async def _told_before(
        self, failed: Mapping[str, tuple[Flow, Message]], comes_again: bool
    ) -> set[str]:
        """Return the keys of the failures that a purge has told already, for a delayed step."""
        etas = {_key(flow): step.eta for flow, step in failed.values() if step.eta}
        if not (etas and self._broker.delivers_purged):
            return set()
        told = await self._store.revoked_among(list(etas))
        if comes_again:
            now = time.time()
            await self._store.revoke(
                {key: max(0, eta - now) + UNFINISHED_TTL for key, eta in etas.items()}
            )
        return told


def _key(flow: Flow) -> str:
    return revocations.of_error_task(flow.id)
