"""Carrying out verdicts, in batches: first the record, and only then the broker."""

import asyncio
import functools
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from aqworker.batching import Backlog
from aqworker.brokers.base import ACK, Ack, Action, Broker, Bury, Delivery, Outgoing, Replace
from aqworker.client.recorder import Recorder
from aqworker.client.workflows import Workflows
from aqworker.message import Message
from aqworker.timing import together
from aqworker.worker.intake import Holder, Reservation
from aqworker.worker.ledger import Ledger
from aqworker.worker.observers import Observer
from aqworker.worker.outages import Outages
from aqworker.worker.runs import Run
from aqworker.worker.verdicts import Verdict

logger = logging.getLogger("aqworker")

T = TypeVar("T")
_Item = tuple[Reservation, Verdict]


class Settler:
    """Never gives up on a verdict while a server is away. The intake slows down instead."""

    def __init__(
        self,
        broker: Broker,
        recorder: Recorder,
        workflows: Workflows,
        outages: Outages,
        observers: Sequence[Observer],
        remembered: int,
        on_fatal: Callable[[Exception], None],
    ) -> None:
        self._recorder = recorder
        self._workflows = workflows
        self._acknowledged = _Acknowledged(broker)
        self._outages = outages
        self._observers = observers
        self._on_fatal = on_fatal
        self.ledger = Ledger(remembered, self._begin)
        self._to_record = Backlog(self.guarded(self._record))
        # Two backlogs, because a server that is short of memory blocks publishing but not acks.
        self._to_ack = Backlog(self.guarded(self._apply))
        self._to_move = Backlog(self.guarded(self._apply))
        self._stages = (self._to_record, self._to_ack, self._to_move)

    def submit(
        self,
        reservation: Reservation,
        message: Message | None,
        verdict: Verdict,
        run: Run | None = None,
    ) -> None:
        if self._observers and message:
            for observer in self._observers:
                observer.on_verdict(message, reservation.delivery.lane.queue, verdict, run)
        if (remark := verdict.remark) is not None:
            subject = f"{message.task}[{message.id}]" if message else "a message"
            job = {"task_name": message.task, "task_id": message.id} if message else None
            logger.log(remark.level, "%s %s", subject, remark.text, extra=job)
        if message and message.flows and verdict.note and verdict.note.record.state.final:
            advance = functools.partial(self._workflows.advance, message, verdict.note.record)
            verdict = replace(verdict, follow_up=advance)
        self._begin(reservation, verdict)

    async def acknowledge_early(self, reservation: Reservation) -> bool:
        """Acknowledge a message before it runs, unless it is no longer this worker's."""
        consumer, delivery = reservation.holder, reservation.delivery
        if not (await self._outages.outlast(lambda: consumer.holds([delivery])))[0]:
            return False
        # From here on, giving it back means publishing it again, so the ack has to go through.
        reservation.holder = self._acknowledged
        await asyncio.shield(self._outages.outlast(lambda: consumer.settle([(delivery, ACK)])))
        return True

    async def until_recorded(self) -> None:
        """Wait until the records of the verdicts given so far have been written."""
        await self._to_record.catch_up()

    async def flush(self) -> None:
        while busy := [stage for stage in self._stages if stage.busy]:
            await busy[0].flush()

    async def close(self) -> None:
        for stage in self._stages:
            await stage.close()

    def _begin(self, reservation: Reservation, verdict: Verdict) -> None:
        reservation.intake.on_verdict(reservation)
        if verdict.note is not None:
            self._to_record.add((reservation, verdict), len(verdict.note.record.result))
        elif verdict.follow_up is not None:
            self._to_record.add((reservation, verdict), len(reservation.delivery.body))
        else:
            self._forward((reservation, verdict))

    def _forward(self, item: _Item) -> None:
        if type(item[1].action) is Ack:
            self._to_ack.add(item)
        else:
            self._to_move.add(item, len(item[0].delivery.body))

    async def _record(self, batch: list[_Item]) -> None:
        # A success counts whoever holds the message now. Any other verdict is its holder's to give.
        ours = [item for item in batch if type(item[1].action) is Ack]
        doubtful = [item for item in batch if type(item[1].action) is not Ack]
        for holder, items in _by_holder(doubtful).items():
            ask = functools.partial(holder.holds, [item[0].delivery for item in items])
            held = await self._outages.outlast(ask)
            ours += [item for item, is_held in zip(items, held, strict=True) if is_held]
            lost = [item for item, is_held in zip(items, held, strict=True) if not is_held]
            self._finish(lost, [False] * len(lost))
        notes = [verdict.note for _, verdict in ours if verdict.note is not None]
        await self._outages.outlast(functools.partial(self._recorder.write, notes))
        for item in ours:
            if item[1].follow_up is None:
                self._forward(item)
        await together([self._follow_up(*item) for item in ours if item[1].follow_up])

    async def _follow_up(self, reservation: Reservation, verdict: Verdict) -> None:
        assert verdict.follow_up is not None
        action = await self._outages.outlast(verdict.follow_up)
        self._forward((reservation, Verdict(verdict.action if action is None else action)))

    async def _apply(self, batch: list[_Item]) -> None:
        for holder, items in _by_holder(batch).items():
            actions = [(reservation.delivery, verdict.action) for reservation, verdict in items]
            settle = functools.partial(holder.settle, actions)
            self._finish(items, await self._outages.outlast(settle))

    def _finish(self, items: list[_Item], applied: list[bool]) -> None:
        for (reservation, verdict), took_effect in zip(items, applied, strict=True):
            reservation.intake.on_settled()
            self.ledger.close(reservation, verdict, took_effect)

    def guarded(
        self, stage: Callable[[list[T]], Awaitable[None]]
    ) -> Callable[[list[T]], Awaitable[None]]:
        """Wrap the handler of a backlog, so that an error in it stops the worker."""

        async def run(batch: list[T]) -> None:
            try:
                await stage(batch)
            except Exception as error:  # unsettled, the batch goes back when the worker has gone
                self._on_fatal(error)

        return run


class _Acknowledged:
    """Stands in for the consumer of a message that was acknowledged before it ran."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    async def holds(self, deliveries: Sequence[Delivery]) -> list[bool]:
        return [True] * len(deliveries)

    async def settle(self, batch: Sequence[tuple[Delivery, Action]]) -> list[bool]:
        successors = []
        for delivery, action in batch:
            if isinstance(action, Bury):
                await self._broker.bury(delivery.lane.queue, action.letter)
            elif isinstance(action, Replace):
                successors.append(action.successor)
            elif not isinstance(action, Ack):
                successors.append(Outgoing(delivery.lane, delivery.body))
        await self._broker.publish_all(successors)
        return [True] * len(batch)


def _by_holder(items: list[_Item]) -> dict[Holder, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[item[0].holder].append(item)
    return groups
