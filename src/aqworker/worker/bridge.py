"""The seam through which a worker also serves the senders of another task queue."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from aqworker.formats.message import Message
from aqworker.formats.records import Record
from aqworker.worker.wiring import Owner, Parts


class Bridge(Protocol):
    """Takes another system's messages over as ordinary jobs, and tells that system how they end.

    Such a job's message has `foreign` set. It waits in a queue of the bridge's own, so it only
    reaches workers that can answer its sender.
    """

    @property
    def system(self) -> str:
        """The name in its jobs' `foreign`."""

    @property
    def queues(self) -> Sequence[str]:
        """Where its jobs wait. The worker consumes these beside its other queues."""

    def banner(self) -> list[str]:
        """Return what the worker says of it when it starts."""

    def connected(self, worker: Owner, parts: Parts) -> AbstractAsyncContextManager[None]:
        """The worker fetches and settles only within this block."""

    def taking(self) -> AbstractAsyncContextManager[None]:
        """Take messages over for the length of this block, which ends as a shutdown begins."""

    async def answer(self, message: Message, record: Record) -> None:
        """Report a job's new state. The job is acked only afterwards, so this may be repeated.

        `message.deaths` counts the workers that were lost while they held it, and that may have
        answered already. The bridge waits out its own outages: an error stops the worker.
        """
