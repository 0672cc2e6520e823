"""Carrying out verdicts, in batches: first the record, and only then the broker."""

import functools
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable

from aqworker.batching import Backlog
from aqworker.brokers.base import Ack
from aqworker.client.recorder import Recorder
from aqworker.message import Message
from aqworker.worker.intake import Intake, Reservation
from aqworker.worker.ledger import Ledger
from aqworker.worker.outages import Outages
from aqworker.worker.verdicts import Verdict

logger = logging.getLogger("aqworker")

_Item = tuple[Reservation, Verdict]


class Settler:
    """Never gives up on a verdict while a server is away. The intake slows down instead."""

    def __init__(
        self,
        recorder: Recorder,
        outages: Outages,
        remembered: int,
        on_fatal: Callable[[Exception], None],
    ) -> None:
        self._recorder = recorder
        self._outages = outages
        self._on_fatal = on_fatal
        self.ledger = Ledger(remembered, self._begin)
        self._to_record = Backlog(self._guarded(self._record))
        # Two backlogs, because a server that is short of memory blocks publishing but not acks.
        self._to_ack = Backlog(self._guarded(self._apply))
        self._to_move = Backlog(self._guarded(self._apply))
        self._stages = (self._to_record, self._to_ack, self._to_move)

    def submit(self, reservation: Reservation, message: Message | None, verdict: Verdict) -> None:
        if (remark := verdict.remark) is not None:
            subject = f"{message.task}[{message.id}]" if message else "a message"
            logger.log(remark.level, "%s %s", subject, remark.text)
        self._begin(reservation, verdict)

    async def flush(self) -> None:
        while busy := [stage for stage in self._stages if stage.busy]:
            await busy[0].flush()

    async def close(self) -> None:
        for stage in self._stages:
            await stage.close()

    def _begin(self, reservation: Reservation, verdict: Verdict) -> None:
        reservation.intake.on_verdict(reservation)
        if verdict.note is None:
            self._forward((reservation, verdict))
        else:
            self._to_record.add((reservation, verdict), len(verdict.note.record.result))

    def _forward(self, item: _Item) -> None:
        if type(item[1].action) is Ack:
            self._to_ack.add(item)
        else:
            self._to_move.add(item, len(item[0].delivery.body))

    async def _record(self, batch: list[_Item]) -> None:
        # A success counts whoever holds the message now. Any other verdict is its holder's to give.
        ours = [item for item in batch if type(item[1].action) is Ack]
        doubtful = [item for item in batch if type(item[1].action) is not Ack]
        for intake, items in _by_intake(doubtful).items():
            ask = functools.partial(intake.consumer.holds, [item[0].delivery for item in items])
            held = await self._outages.outlast(ask)
            ours += [item for item, is_held in zip(items, held, strict=True) if is_held]
            lost = [item for item, is_held in zip(items, held, strict=True) if not is_held]
            self._finish(intake, lost, [False] * len(lost))
        notes = [verdict.note for _, verdict in ours if verdict.note is not None]
        await self._outages.outlast(functools.partial(self._recorder.write, notes))
        for item in ours:
            self._forward(item)

    async def _apply(self, batch: list[_Item]) -> None:
        for intake, items in _by_intake(batch).items():
            actions = [(reservation.delivery, verdict.action) for reservation, verdict in items]
            settle = functools.partial(intake.consumer.settle, actions)
            self._finish(intake, items, await self._outages.outlast(settle))

    def _finish(self, intake: Intake, items: list[_Item], applied: list[bool]) -> None:
        intake.on_settled(len(items))
        for (reservation, verdict), took_effect in zip(items, applied, strict=True):
            self.ledger.close(reservation, verdict, took_effect)

    def _guarded(
        self, stage: Callable[[list[_Item]], Awaitable[None]]
    ) -> Callable[[list[_Item]], Awaitable[None]]:
        async def run(batch: list[_Item]) -> None:
            try:
                await stage(batch)
            except Exception as error:  # unsettled, the batch goes back when the worker has gone
                self._on_fatal(error)

        return run


def _by_intake(items: list[_Item]) -> dict[Intake, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[item[0].intake].append(item)
    return groups
