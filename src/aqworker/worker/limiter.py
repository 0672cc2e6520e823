"""A worker's part in the limits that hold across the cluster.

A task that finds no permit waits in the store, and is published again when one is kept for it. A
task that is ahead of its rate waits in the broker until its turn. Neither polls.
"""

import asyncio
import contextlib
import functools
import secrets
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

from aqworker.backend import Backend
from aqworker.batching import Backlog
from aqworker.brokers.base import Lane, Outgoing
from aqworker.errors import AqworkerError
from aqworker.limit import Limit
from aqworker.message import Message
from aqworker.names import slug
from aqworker.settings import Settings
from aqworker.stores.gates import Gate, Gates, Ticket
from aqworker.worker.outages import Outages
from aqworker.worker.outcomes import Blocked, Early
from aqworker.worker.runs import Run

_SOON = 0.15
"""A turn this near is awaited in place, since RabbitMQ cannot delay by less than 0.1 s."""

_Permit = tuple[str, str | Ticket]
_SWEEP = ("", "")
Guard = Callable[
    [Callable[[list[_Permit]], Awaitable[None]]], Callable[[list[_Permit]], Awaitable[None]]
]


class Limiter:
    def __init__(
        self, backend: Backend, settings: Settings, outages: Outages, guard: Guard
    ) -> None:
        self._backend = backend
        self._settings = settings
        self._outages = outages
        self._lease = settings.worker_lease
        self._held: dict[Run, tuple[str, str]] = {}
        self._releases: Backlog[_Permit] = Backlog(guard(self._release))
        self.in_use = asyncio.Event()

    async def admit(self, run: Run, limit: Limit) -> Blocked | Early | None:
        """Return None if the run may begin."""
        message, gates = run.message, self._gates
        key = _key(message)
        if limit.concurrency is not None:
            self._held[run] = _, holder = key, secrets.token_hex(8)
            ticket = _ticket(run.queue, message) if message.waited else None
            gate = Gate(key, limit.concurrency)
            if not await self._outages.outlast(
                lambda: gates.acquire(gate, holder, ticket, self._lease)
            ):
                del self._held[run]
                return Blocked()
        if limit.per_second is not None:
            take = functools.partial(
                gates.take_turn, key, 1 / limit.per_second, message.waited, _SOON
            )
            turn = await self._outages.outlast(take)
            if not turn.taken:
                return Early(turn.delay)
            await asyncio.sleep(turn.delay)
        return None

    def on_end(self, run: Run) -> None:
        if permit := self._held.pop(run, None):
            self._releases.add(permit)
        if run.began is None:
            self.on_turned_away(run.queue, run.message)

    def on_turned_away(self, queue: str, message: Message) -> None:
        """Free the permit that may be kept for a message which will not run after all."""
        if message.waited and self._backend.store is not None:
            self._releases.add((_key(message), _ticket(queue, message)))

    async def park(self, run: Run, successor: Outgoing) -> None:
        message, limit = run.message, run.spec.limit
        assert limit is not None
        ticket = _ticket(run.queue, message, turns_on=1)
        payload = b"%b\n%b" % (successor.lane.track.encode(), successor.body)
        gate = Gate(_key(message), limit.concurrency or 1)
        await self._gates.park(gate, ticket, message.sent or 0, payload)
        self._releases.add((gate.key, ""))  # a permit may have come free meanwhile

    async def run(self) -> NoReturn:
        """Keep this worker's permits, and pass on those of workers that have died."""
        await self.in_use.wait()
        stopping = threading.Event()
        threading.Thread(
            target=self._renew, args=[stopping], name="aqworker-permits", daemon=True
        ).start()
        try:
            while True:
                self._releases.add(_SWEEP)
                await self._releases.catch_up()
                await asyncio.sleep(self._lease / 8)
        finally:
            stopping.set()

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):  # then the permits lapse instead
            await asyncio.wait_for(self._releases.flush(), self._settings.broker_connection_timeout)
        await self._releases.close()

    @property
    def _gates(self) -> Gates:
        assert self._backend.store is not None
        return self._backend.store.gates

    async def _release(self, permits: list[_Permit]) -> None:
        async def release() -> None:
            await asyncio.gather(*(self._gates.release(*each) for each in permits if each[1]))
            if keys := {key for key, _ in permits if key}:
                await self._call(list(keys))
            if _SWEEP in permits:
                await self._call(None)

        await self._outages.outlast(release)

    async def _call(self, keys: Sequence[str] | None) -> None:
        if not (waiters := await self._gates.call(keys, self._lease)):
            return
        batch = []
        for waiter in waiters:
            track, _, body = waiter.payload.partition(b"\n")
            batch.append(Outgoing(Lane(waiter.ticket.queue, track.decode()), body))
        errors = await self._backend.broker.publish(batch)
        await self._gates.dismiss(
            [each for each, error in zip(waiters, errors, strict=True) if not error]
        )

    def _renew(self, stopping: threading.Event) -> None:
        """On a loop and a connection of its own, so a blocked worker keeps its permits."""

        async def open_backend() -> Backend:
            return Backend(self._settings)

        with asyncio.Runner() as runner:
            backend = runner.run(open_backend())
            assert backend.store is not None
            while not stopping.wait(self._lease / 8):
                if permits := list(self._held.values()):
                    with contextlib.suppress(AqworkerError):  # which the worker's own loop reports
                        runner.run(backend.store.gates.renew(permits, self._lease))
            runner.run(backend.close())


def _key(message: Message) -> str:
    return f"{slug(message.task)}:{slug(message.limit_key) if message.limit_key else ''}"


def _ticket(queue: str, message: Message, turns_on: int = 0) -> Ticket:
    return Ticket(queue, f"{message.token}:{message.turn + turns_on}:{message.id}")
