"""The `worker-blocked` event, which stands in for the heartbeats of a blocked event loop."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from aqworker.client.event_publisher import EventPublisher
from aqworker.config.settings import Settings
from aqworker.control.identity import Identity
from aqworker.drivers.backend import Backend
from aqworker.formats.event_batch import Event
from aqworker.runtime.timing import LogicalClock
from aqworker.worker.observe.watchdog import FindBlock

logger = logging.getLogger("aqworker")

_INTERVAL = 1.0


@dataclass
class BlockReporter:
    """The worker's connections belong to the blocked loop, so a thread opens one of its own.

    Both exist only during a block. Code that keeps the GIL silences this thread too.
    """

    settings: Settings
    identity: Identity
    clock: LogicalClock
    vitals: Callable[[], Event]
    queues: Callable[[], Sequence[str]]
    _thread: threading.Thread | None = None

    def start(self, find_block: FindBlock) -> None:
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(
                target=self._run, args=[find_block], name="aqworker-block-reports", daemon=True
            )
            self._thread.start()

    def _run(self, find_block: FindBlock) -> None:
        try:
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(self._report(find_block))
        except Exception as error:  # monitors then go by the roster
            logger.debug("cannot report the blocked event loop: %r", error)

    async def _report(self, find_block: FindBlock) -> None:
        backend = Backend(self.settings)
        publisher = EventPublisher(backend.broker, self.identity.label, self.clock)
        try:
            while block := find_block():
                message = block.run.message if block.run else None
                details = {
                    "freq": _INTERVAL,
                    "blocked_for": round(block.seconds, 1),
                    "blocked_at": block.where,
                    "blocking_task": message.task if message else None,
                    "blocking_job": message.id if message else None,
                    "queues": list(self.queues()),
                }
                publisher.send("worker-blocked", self.vitals() | details)
                await asyncio.sleep(_INTERVAL)
        finally:
            await publisher.close(patience=0)
            await backend.close()
