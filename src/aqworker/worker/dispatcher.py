"""The way from a delivery to a slot, and from an outcome to the settler."""

import asyncio
import functools
import logging
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from aqworker import lanes
from aqworker.batching import Backlog
from aqworker.brokers.base import ACK, Ack, Action, Bury, Replace
from aqworker.client import following
from aqworker.errors import AqworkerError
from aqworker.message import Message, Undecodable, decode
from aqworker.records import Record
from aqworker.settings import Settings
from aqworker.stores.base import Store
from aqworker.worker import verdicts
from aqworker.worker.catalogue import Catalogue
from aqworker.worker.executors import Executor
from aqworker.worker.holdings import Holdings
from aqworker.worker.intake import Reservation
from aqworker.worker.limiter import Limiter
from aqworker.worker.observers import Observer
from aqworker.worker.outages import Outages
from aqworker.worker.outcomes import Blocked, Interrupted, Outcome, Returned
from aqworker.worker.reporter import Reporter
from aqworker.worker.revoker import Revoker
from aqworker.worker.runs import Run
from aqworker.worker.settler import Settler
from aqworker.worker.slots import Slots

logger = logging.getLogger("aqworker")

_Arrival = tuple[Reservation, Message]


class Dispatcher:
    def __init__(
        self,
        catalogue: Catalogue,
        settings: Settings,
        executors: Mapping[str, Executor],
        *,
        store: Store | None,
        revoker: Revoker,
        settler: Settler,
        reporter: Reporter,
        limiter: Limiter,
        outages: Outages,
        observers: Sequence[Observer],
        is_torn_down: Callable[[], bool],
    ) -> None:
        self._catalogue = catalogue
        self._settings = settings
        self._store = store
        self._revoker = revoker
        self._settler = settler
        self._reporter = reporter
        self._limiter = limiter
        self._outages = outages
        self.is_torn_down = is_torn_down
        self._observers = observers
        slots = {
            track: Slots(executors, self, settings.worker_cancel_timeout)
            for track in (lanes.INLINE, lanes.POOL)
        }
        self.holdings = Holdings(slots, catalogue, settler)
        self._doubtful: Backlog[_Arrival] = Backlog(settler.guarded(self._look_up))

    def admit(self, reservation: Reservation) -> None:
        delivery = reservation.delivery
        try:
            message = decode(delivery.body)
        except Undecodable as error:
            return self._settler.submit(reservation, None, verdicts.undecodable(delivery, error))
        if message.task in self._catalogue.hidden:  # which a sender by name cannot know
            message.hidden = True
        stored = message.tracked and self._store is not None
        if not self._settler.ledger.enter(reservation, message, stored):
            return None
        if self._revoker.must_ask_store or (stored and (delivery.crashes or message.flows)):
            return self._doubtful.add((reservation, message))
        return self._route(reservation, message)

    async def clear_to_begin(self, run: Run) -> Outcome | None:
        if run.spec.limit and (held_up := await self._limiter.admit(run, run.spec.limit)):
            return held_up
        acks_early = not run.spec.acks_late and not verdicts.must_end(run.message)
        if acks_early and not await self._settler.acknowledge_early(run.reservation):
            return Interrupted()
        return None

    def on_begin(self, run: Run) -> None:
        self._reporter.on_begin(run)
        for observer in self._observers:
            observer.on_begin(run)

    def on_end(self, run: Run, outcome: Outcome) -> None:
        self._reporter.on_end(run)
        if run.spec.limit is not None:
            self._limiter.on_end(run)
        reservation, message = run.reservation, run.message
        if type(outcome) is Returned and logger.isEnabledFor(logging.INFO):
            logger.info("%s succeeded in %.3f s", run, run.elapsed())
        if run.began is None and type(outcome) is Interrupted:
            verdict = verdicts.GIVE_BACK
        else:
            verdict = verdicts.after_run(
                reservation.delivery, message, run.spec, outcome, run.progress, self._settings
            )
        if type(verdict.action) not in (Ack, Bury) and self._revoker.covers(message):
            verdict = verdicts.revoked(message)  # in place of another try
        elif type(outcome) is Blocked:
            verdict = replace(verdict, follow_up=functools.partial(self._park, run, verdict.action))
        self._settler.submit(reservation, message, verdict, run)

    async def _park(self, run: Run, action: Action) -> Action:
        assert isinstance(action, Replace)
        await self._limiter.park(run, action.successor)
        return ACK

    async def close(self) -> None:
        await self._doubtful.close()

    async def _look_up(self, batch: list[_Arrival]) -> None:
        """Do not run what the store shows to be revoked, or to have ended already."""
        revoked = [False] * len(batch)
        if self._revoker.must_ask_store:
            ask = functools.partial(self._revoker.stored_among, [message for _, message in batch])
            revoked = await self._outages.outlast(ask)
        again = [arrival for arrival in batch if arrival[0].delivery.crashes or arrival[1].flows]
        endings = await asyncio.gather(*(self._ending(message) for _, message in again))
        ended = {
            reservation: record for (reservation, _), record in zip(again, endings, strict=True)
        }
        for (reservation, message), is_revoked in zip(batch, revoked, strict=True):
            if record := ended.get(reservation):
                verdict = verdicts.already_ended(reservation.delivery, message, record)
                self._settler.submit(reservation, message, verdict)
            else:
                self._route(reservation, message, is_revoked)

    async def _ending(self, message: Message) -> Record | None:
        assert self._store is not None
        try:
            record = await following.read(self._store, message.id) if message.tracked else None
        except AqworkerError:  # running it again is allowed
            return None
        return record if record and record.state.final and record.token == message.token else None

    def _route(self, reservation: Reservation, message: Message, is_revoked: bool = False) -> None:
        delivery, entry = reservation.delivery, self._catalogue.get(message.task)
        if is_revoked or self._revoker.covers(message):
            self._limiter.forfeit(delivery.lane.queue, message)
            return self._settler.submit(reservation, message, verdicts.revoked(message))
        verdict = verdicts.on_arrival(
            delivery,
            reservation.intake.track,
            message,
            entry.spec if entry else None,
            self._settings,
        )
        if verdict is not None or entry is None or delivery.lane.queue not in self.holdings.queues:
            self._limiter.forfeit(delivery.lane.queue, message)
            return self._settler.submit(reservation, message, verdict or verdicts.GIVE_BACK)
        if message.waited and not (entry.spec.limit and entry.spec.limit.concurrency):
            self._limiter.forfeit(delivery.lane.queue, message)  # its task may once have had one
        run = Run(reservation, message, entry, self._reporter.on_progress)
        for observer in self._observers:
            observer.on_received(run)
        return self.holdings.lines[reservation.intake.track].offer(run)
