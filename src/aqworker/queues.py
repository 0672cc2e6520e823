"""Looking at queues, pausing them and emptying them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from aqworker.client import Client, lanes
from aqworker.config import names, units
from aqworker.config.routes import EVERY_PRIORITY
from aqworker.control import pausing
from aqworker.control.caller import Audience
from aqworker.control.pausing import PauseResult
from aqworker.control.purging import Purge, ending_vanished
from aqworker.drivers.broker import Lane
from aqworker.drivers.outbox import Backlog
from aqworker.drivers.waitlists import Holdups
from aqworker.errors import BrokerUnavailable, read
from aqworker.flow_control.parked import move_parked_jobs
from aqworker.formats.message import decode_or_none, due_since

logger = logging.getLogger("aqworker")

_PATIENCE = 5.0


@dataclass(frozen=True, slots=True)
class QueueStats:
    """How many tasks a queue has in each condition. None where a server cannot tell."""

    ready: int
    """Tasks that are due, and wait for a worker to take them."""
    unacked: int | None
    """Tasks that workers hold, whether they are running or prefetched."""
    delayed: int | None
    """Tasks that wait for a later time, such as a retry's, or behind another with their key."""
    dead: int
    """Dead letters."""
    outbox: int | None = 0
    """Tasks whose transactions have committed, and which no worker has relayed to the queue yet."""
    outbox_age: float | None = 0
    """The seconds since the oldest of those was enqueued."""
    waiting: int | None = 0
    """Durable jobs that are suspended: they sleep, or wait for a signal or for other jobs."""
    paused: bool | None = False
    """Whether the queue is paused, so that no worker starts its tasks."""
    behind: int | None = 0
    """Those of the delayed tasks that are due, and only wait for an earlier job with their key."""
    limited: int | None = 0
    """Those of the ready tasks that a `Limit` held back when a worker last asked for them."""
    oldest_age: float | None = field(default=0, compare=False)
    """The longest that a task has been due without starting, in seconds, or 0 if none waits.

    It leaves out the tasks that workers have prefetched. RabbitMQ cannot tell while it has any.
    """


class Queues:
    """`app.queues`. Without names, a method covers every queue that `names()` finds."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def names(self, *only: str) -> list[str]:
        """Return the app's queues and any other that is paused or in use.

        RabbitMQ cannot list the others that are in use.
        """
        if only:
            return _checked(only)
        return sorted(await self._in_use(await self._outbox()) | (await self._paused() or set()))

    async def stats(self, *queues: str) -> dict[str, QueueStats]:
        """Count the tasks in each queue."""
        stats, outbox, paused = {}, await self._outbox(), await self._paused()
        for queue in _checked(queues) or sorted(await self._in_use(outbox) | (paused or set())):
            staged, age = (None, None) if outbox is None else outbox.get(queue, (0, 0))
            is_paused = None if paused is None else queue in paused
            counts = await self._with_store(queue, await self._in_broker(queue))
            stats[queue] = replace(counts, outbox=staged, outbox_age=age, paused=is_paused)
        return stats

    async def pause(self, queue: str, *, timeout: units.Duration = _PATIENCE) -> PauseResult:
        """Keep every worker, now and later, from starting a queue's tasks until `resume`.

        Prefetched tasks go back to the queue, running tasks finish, and enqueueing still works.
        This returns when every live worker has confirmed, or after `timeout`. The queue need not
        exist yet. The result's warnings are also logged.
        """
        return _logged(await self.set_paused(queue, True, timeout))

    async def resume(self, queue: str, *, timeout: units.Duration = _PATIENCE) -> PauseResult:
        """End a queue's pause, if it has one. The workers that consume the queue go on with it."""
        return _logged(await self.set_paused(queue, False, timeout))

    async def set_paused(
        self, queue: str, paused: bool, timeout: units.Duration = _PATIENCE
    ) -> PauseResult:
        """Pause or resume, for a caller that shows the warnings itself."""
        (queue,), to = _checked([queue]), Audience.checked(timeout=timeout)
        if paused:
            return await pausing.pause(self._client, queue, to, self._doubt_about)
        return await pausing.resume(self._client, queue, to)

    async def purge(self, *queues: str) -> int:
        """Remove the ready, delayed and suspended tasks, mark their jobs REVOKED, and count them.

        Tasks that a worker holds are left. A job whose task has vanished from one of these queues
        gives up its chosen id or unique key.
        """
        session = self._client.session()
        await move_parked_jobs(session.backend)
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
            queue, EVERY_PRIORITY if probe else self._client.settings._priority_range(queue)
        )

    async def _in_use(self, outbox: Iterable[str] | None) -> set[str]:
        backend = self._client.session().backend
        in_use = await backend.broker.known_queues([lane.track for lane in self.lanes("")])
        with contextlib.suppress(BrokerUnavailable):
            in_use |= await backend.store.journals.queues()
            in_use |= await backend.store.waitlists.queues()
        return in_use.union(self._client.router.declared_queues(), outbox or ())

    async def _doubt_about(self, queue: str, consumed: Collection[str]) -> str | None:
        """Say why the name of a queue that has just been paused may be a typo."""
        if queue in consumed:
            return None
        with contextlib.suppress(BrokerUnavailable):  # the pause holds, so this must not raise
            known = (await self._in_use(await self._outbox())).union(consumed)
            if queue not in known and not (await self.stats(queue))[queue].ready:
                return (
                    f"No queue named {queue!r} is known yet.{pausing.suggestion(queue, known)} "
                    f"If the name is a mistake, resume {queue!r} to remove its pause"
                )
        return None

    async def _paused(self) -> set[str] | None:
        """Return None while the store cannot be read."""
        with contextlib.suppress(BrokerUnavailable):
            return await self._client.session().backend.store.paused_queues()
        return None

    async def _in_broker(self, queue: str) -> QueueStats:
        broker = self._client.session().backend.broker
        tracks = [lane.track for lane in self.lanes(queue)]
        depth = await broker.depth(queue, tracks)
        heads = await broker.heads(queue, tracks) if depth.ready or depth.delayed else []
        return QueueStats(*depth, oldest_age=None if heads is None else _oldest_age(heads))

    async def _with_store(self, queue: str, stats: QueueStats) -> QueueStats:
        """Add the keyed jobs and the suspended ones."""
        store = self._client.session().backend.store
        try:
            keyed, parked, suspended = await asyncio.gather(
                store.waitlists.count(queue), store.parked.count(queue), store.journals.count(queue)
            )
            holdups = (
                await store.waitlists.holdups(queue) if keyed.ready + keyed.delayed else Holdups()
            )
        except BrokerUnavailable:  # the other counts matter most in an outage of the store
            return replace(
                stats, delayed=None, waiting=None, behind=None, limited=None, oldest_age=None
            )
        # Jobs may have moved between the two readings.
        fell_due = min(holdups.fell_due, keyed.delayed)
        delayed = keyed.delayed - fell_due
        return replace(
            stats,
            ready=stats.ready + keyed.ready + fell_due,
            unacked=None if stats.unacked is None else stats.unacked + keyed.held,
            delayed=None if stats.delayed is None else stats.delayed + delayed + parked,
            waiting=suspended,
            behind=min(holdups.behind, delayed),
            limited=min(holdups.limited, keyed.ready),
            oldest_age=None
            if stats.oldest_age is None
            else max(stats.oldest_age, holdups.oldest_age),
        )

    async def _outbox(self) -> dict[str, Backlog] | None:
        """Return None while the outbox cannot be read."""
        outbox = self._client.session().backend.outbox
        try:
            return await outbox.backlog() if outbox else {}
        except BrokerUnavailable:
            return None


def _oldest_age(bodies: Iterable[bytes]) -> float:
    """A delayed message counts too if a worker has put it back, as under a `rate_limit`."""
    now, messages = time.time(), filter(None, map(decode_or_none, bodies))
    return now - min([now, *filter(None, map(due_since, messages))])


def _checked(queues: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(read("a queue's name", names.name, each) for each in queues))


def _logged(result: PauseResult) -> PauseResult:
    for warning in result.warnings:
        logger.warning("%s", warning)
    return result
