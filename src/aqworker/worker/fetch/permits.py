"""The keyed jobs that a worker holds in the store, and what its verdicts come to there."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from aqworker.client.called_off import forget_ended, hurry_revoked
from aqworker.client.dispatch import dispatch_each
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import (
    Ack,
    Action,
    Budget,
    Bury,
    Custodian,
    Delivery,
    Lane,
    Outgoing,
    Release,
    Replace,
)
from aqworker.drivers.waitlists import Change, Hold, LimitTerms, Settlement, TakeRequest, Waiter
from aqworker.errors import raise_first
from aqworker.flow_control.waiters import body_of, sequence_of, waiter_of
from aqworker.formats.journal import job_name
from aqworker.formats.message import decode, decode_or_none
from aqworker.runtime.outages import Outages
from aqworker.runtime.timing import together, wait_for_event
from aqworker.worker.reservations import Permit

_STRAY_PAUSE = 0.1


class Fetched(NamedTuple):
    deliveries: list[Delivery]
    next_due: float


class Permits(Custodian):
    """A job's own next turn stays in the store. Whatever else follows it is sent before it ends."""

    def __init__(self, backend: Backend, budget: Budget, outages: Outages) -> None:
        self.budget = budget
        self.in_use = False
        """Whether this worker has a task with a Limit, or has been given a keyed job."""
        self.on_settled: Callable[[], None] = lambda: None
        self._backend, self._waitlists = backend, backend.store.waitlists
        self._outages = outages
        self._permits: dict[Hold, Permit] = {}
        self._numbers = itertools.count(1)
        self._open_requests: set[int] = set()
        self._losses = 0
        self._may_have_strays = asyncio.Event()

    @property
    def problem(self) -> str | None:
        """Why permits cannot be kept, if they are needed."""
        return self._waitlists.lease_health.problem if self.in_use else None

    async def start(self, on_lost: Callable[[], None], on_problem: Callable[[], None]) -> None:
        """After `on_lost`, other workers may be given the jobs that this one holds."""

        def lose() -> None:
            self._losses += 1
            for permit in self._permits.values():
                permit.is_void = True
            on_lost()

        self._waitlists.lease_health.on_change = on_problem
        await self._waitlists.take_lease(lose)

    async def take(
        self,
        queues: Sequence[str],
        track: str,
        terms: Mapping[str, LimitTerms],
        most: int,
        size: int,
    ) -> Fetched:
        number, losses = next(self._numbers), self._losses
        self._open_requests.add(number)
        try:
            reply = await self._waitlists.take(
                TakeRequest(queues, track, terms, most, size, number)
            )
        except BaseException:
            self._may_have_strays.set()
            raise
        finally:
            self._open_requests.remove(number)
        now, deliveries = time.monotonic(), []
        for each in reply.taken:
            hold = Hold(each.job, each.turn, number)
            permit = self._permits[hold] = Permit(hold, now + each.start_in, losses != self._losses)
            lane = Lane(each.queue, track)
            deliveries.append(Delivery(lane, body_of(each), permit, each.crashes, each.started))
            self.in_use = True
        return Fetched(deliveries, reply.next_due)

    async def release_strays(self, interval: float) -> NoReturn:
        """A request that has failed may have taken jobs, even long after its caller gave up."""
        await self._may_have_strays.wait()
        while True:
            await self._outages.retry_until_available(self._release_strays)
            self._may_have_strays.clear()
            await wait_for_event(self._may_have_strays, interval)
            await asyncio.sleep(_STRAY_PAUSE)

    async def holds(self, deliveries: Sequence[Delivery]) -> list[bool]:
        held = set(await self._waitlists.held())
        holds = [_permit_of(each).hold for each in deliveries]
        self._forget(each for each in holds if each not in held)
        return [each in held for each in holds]

    async def mark_started(self, delivery: Delivery) -> bool:
        return await self._waitlists.mark_started(_permit_of(delivery).hold)

    async def settle(self, batch: Sequence[tuple[Delivery, Action]]) -> list[bool]:
        planned = [_settlement(_permit_of(delivery), action) for delivery, action in batch]
        leaving = [
            (delivery, action)
            for (delivery, action), each in zip(batch, planned, strict=True)
            if each.change is Change.END and type(action) is not Ack
        ]
        lost = await self._send_on(leaving) if leaving else set()
        kept = [each for each in planned if each.hold not in lost] if lost else planned
        applied = iter(await self._waitlists.settle(kept))
        await self._free_keys([delivery for delivery, _ in batch], planned)
        self._forget(each.hold for each in kept)
        self.on_settled()
        return [each.hold not in lost and next(applied) for each in planned]

    def unsent(self, delivery: Delivery, action: Replace) -> Sequence[Outgoing]:
        return [each for each in action.successors if each not in _permit_of(delivery).sent]

    def _forget(self, holds: Iterable[Hold]) -> None:
        for hold in holds:
            self._permits.pop(hold, None)

    async def _free_keys(self, deliveries: list[Delivery], settled: list[Settlement]) -> None:
        """A job that stays first in its sequence may have been called off while it was held."""
        delayed, aside = [], []
        for delivery, each in zip(deliveries, settled, strict=True):
            if (turn := each.successor) and turn.delay and turn.sequence:
                delayed.append(decode(turn.body))
            elif each.change is Change.STEP_ASIDE and sequence_of(job := decode(delivery.body)):
                aside.append(job)
        if delayed:
            await hurry_revoked(delayed, self._backend.store)
        if aside:
            await forget_ended(aside, self._backend.store)

    async def _send_on(self, leaving: Sequence[tuple[Delivery, Action]]) -> set[Hold]:
        """Send dead letters and other jobs' messages, once each. Return the holds that are lost."""
        lost: set[Hold] = set()
        successors: list[tuple[Permit, Outgoing]] = []
        burials = []
        holding = await self.holds([delivery for delivery, _ in leaving])
        for (delivery, action), is_held in zip(leaving, holding, strict=True):
            permit = _permit_of(delivery)
            if not is_held:
                lost.add(permit.hold)
            elif type(action) is Replace:
                successors += [(permit, each) for each in self.unsent(delivery, action)]
            elif type(action) is Bury and action not in permit.sent:
                burials.append((delivery, action))
        errors = await dispatch_each(self._backend, [each.carrying_on() for _, each in successors])
        for (permit, successor), error in zip(successors, errors, strict=True):
            if error is None:
                permit.sent += (successor,)
        raise_first(errors)
        await together([self._bury(*each) for each in burials])
        return lost

    async def _bury(self, delivery: Delivery, action: Bury) -> None:
        await self._backend.broker.bury(delivery.lane.queue, action.letter)
        _permit_of(delivery).sent += (action,)

    async def _release_strays(self) -> None:
        strays = [
            Settlement(hold, Change.RELEASE, began=False)
            for hold in await self._waitlists.held()
            if hold not in self._permits and hold.number not in self._open_requests
        ]
        if strays:
            await self._waitlists.settle(strays)


def _permit_of(delivery: Delivery) -> Permit:
    assert isinstance(delivery.receipt, Permit)
    return delivery.receipt


def _settlement(permit: Permit, action: Action) -> Settlement:
    change, successor, ahead = Change.END, None, False
    match action:
        case Ack(goes_on=True):
            change = Change.STEP_ASIDE
        case Release():
            change = Change.RELEASE
        case Replace([only], ahead) if successor := _next_turn(permit.hold, only):
            change = Change.REPLACE
    return Settlement(permit.hold, change, successor, ahead, permit.is_used)


def _next_turn(hold: Hold, successor: Outgoing) -> Waiter | None:
    """Return None if the successor is another job."""
    message = decode_or_none(successor.body)
    return waiter_of(message, successor) if message and job_name(message) == hold.job else None
