"""Looking at queues, and emptying them."""

from dataclasses import dataclass

from aqworker.client import Client, lanes
from aqworker.config import names
from aqworker.config.routes import MAX_PRIORITIES
from aqworker.control.purging import Purge, ending_vanished
from aqworker.drivers.broker import Lane
from aqworker.drivers.outbox import Backlog
from aqworker.errors import BrokerUnavailable, read


@dataclass(frozen=True, slots=True)
class QueueStats:
    """How many tasks a queue has in each condition. None where a server cannot tell."""

    ready: int
    """Tasks that are due, and wait for a worker to take them."""
    unacked: int | None
    """Tasks that workers hold, whether they are running or prefetched."""
    delayed: int | None
    """Tasks that wait for a later time, such as a countdown's end or a retry."""
    dead: int
    """Dead letters."""
    outbox: int | None = 0
    """Tasks whose transactions have committed, and which no worker has relayed to the queue yet."""
    outbox_age: float | None = 0
    """The seconds since the oldest of those was enqueued."""


class Queues:
    """`app.queues`. Without names, a method covers every queue that `names()` finds."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def names(self, *only: str) -> list[str]:
        """Return the app's queues and any other in use. RabbitMQ cannot list the others."""
        if only:
            return list(dict.fromkeys(read("a queue's name", names.name, each) for each in only))
        in_use = await self._client.session().backend.broker.known_queues(
            [lane.track for lane in self.lanes("")]
        )
        return sorted(
            in_use.union(self._client.router.declared_queues(), await self._outbox() or ())
        )

    async def stats(self, *queues: str) -> dict[str, QueueStats]:
        """Count the tasks in each queue."""
        backend = self._client.session().backend
        stats, outbox = {}, await self._outbox()
        for queue in await self.names(*queues):
            tracks = [lane.track for lane in self.lanes(queue)]
            ready, unacked, delayed, dead = await backend.broker.depth(queue, tracks)
            if delayed is not None:
                try:
                    delayed += await backend.store.gates.count(queue)
                except BrokerUnavailable:  # the other counts matter most in an outage of the store
                    delayed = None
            staged = (None, None) if outbox is None else outbox.get(queue, (0, 0))
            stats[queue] = QueueStats(ready, unacked, delayed, dead, *staged)
        return stats

    async def purge(self, *queues: str) -> int:
        """Remove the waiting tasks, mark their jobs REVOKED, and return how many there were.

        Tasks that a worker holds are left. A job whose task has vanished from one of these queues
        gives up its chosen id or unique key.
        """
        session = self._client.session()
        purge = Purge(session.backend, session.status_writer, self._client.settings)
        chosen = {queue: self.lanes(queue) for queue in await self.names(*queues)}
        try:
            async with ending_vanished(self._client, chosen):
                await purge.empty(chosen)
        finally:
            await purge.finish()
        return purge.count

    def lanes(self, queue: str) -> list[Lane]:
        """Return the physical queues. Where it is cheap, those of undeclared priorities too."""
        probe = self._client.session().backend.broker.probes_freely
        return lanes.of_queue(
            queue, MAX_PRIORITIES if probe else self._client.settings.priorities(queue)
        )

    async def _outbox(self) -> dict[str, Backlog] | None:
        """Return None while the outbox cannot be read."""
        outbox = self._client.session().backend.outbox
        try:
            return await outbox.backlog() if outbox else {}
        except BrokerUnavailable:
            return None
