"""Carrying out verdicts, in batches: first in the store, and only then in the broker."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import TypeVar, assert_never

from msgspec.structs import replace

from aqworker.client import copies, refusals
from aqworker.client.dispatch import put_each
from aqworker.client.status_writer import StatusWriter
from aqworker.config.settings import Settings
from aqworker.control.purging import Purge
from aqworker.drivers.broker import ACK, Ack, Bury, Custodian, Release, Replace
from aqworker.drivers.store import Store
from aqworker.drivers.waitlists import Waiter
from aqworker.errors import AqworkerError, PermanentRefusal
from aqworker.flow_control.waiters import limit_key_of, waiter_of
from aqworker.formats.message import Message, Undecodable, decode
from aqworker.formats.records import Record, has_record
from aqworker.runtime.batching import Batcher
from aqworker.runtime.outages import Outages
from aqworker.runtime.supervisor import Supervisor
from aqworker.runtime.timing import together
from aqworker.tasks import OnCutShort
from aqworker.worker import suspects
from aqworker.worker.reservations import Reservation
from aqworker.worker.run.outcomes import Failed, Outcome, Returned
from aqworker.worker.run.runs import Run
from aqworker.worker.settle import decide, revise, verdicts
from aqworker.worker.settle.answers import Answer, Answers
from aqworker.worker.settle.effects import Observer, log, log_failure
from aqworker.worker.settle.facts import Facts, RunEnd
from aqworker.worker.settle.fates import SUCCEEDED_EVENT
from aqworker.worker.settle.redeliveries import Duplicate, Redeliveries
from aqworker.worker.settle.verdicts import LogLine, Verdict
from aqworker.worker.waker import Waker
from aqworker.workflows.advance import Workflows
from aqworker.workflows.lifetimes import is_at_risk

T = TypeVar("T")
_Item = tuple[Reservation, Verdict]

_STUCK_PAUSE = 2.0
_SURELY_FITS = 16 * 2**10
"""A server may refuse a larger result, so observers hear of its success once it is written."""


@dataclass
class Settler:
    """Never gives up on a verdict while a server is down. Fetching slows down instead.

    A verdict that a server refuses for good gives way to another, and holds up no other verdict.
    """

    settings: Settings
    worker: str
    store: Store
    status_writer: StatusWriter
    workflows: Workflows
    waker: Waker
    read_record: Callable[[Message], Awaitable[Record | None]]
    new_purge: Callable[[], Purge]
    is_revoked: Callable[[Message], bool]
    hides_arguments: Callable[[str], bool]
    observers: Sequence[Observer]
    answers: Mapping[str, Answer]
    on_cut_short: Callable[[str], OnCutShort | None]
    outages: Outages
    supervisor: Supervisor

    def __post_init__(self) -> None:
        self.redeliveries = Redeliveries(self.settings.worker_successful_max)
        self._to_store = self.supervisor.batch_queue(self._store)
        self.until_stored = self._to_store.catch_up
        """Waits until the statuses of the verdicts given so far have been written."""
        # Two backlogs, because a server that is short of memory blocks publishing but not acks.
        self._to_ack = self.supervisor.batch_queue(self._act)
        self._to_move = self.supervisor.batch_queue(self._act)
        self._to_claim = self.supervisor.batch_queue(self._claim_burials)
        self._to_answer = Answers(
            self.answers, self.on_cut_short, self._go_on, self.supervisor.on_fatal
        )
        self.overdue_answers = self._to_answer.overdue
        self._stages = self._to_store, self._to_answer, self._to_claim, self._to_ack, self._to_move
        self._to_repeat = self.supervisor.batch_queue(self._repeat)
        self._to_divert = Batcher[Waiter, str](functools.partial(put_each, self.store.waitlists))
        self._stuck: dict[Reservation, str] = {}
        self._untold: dict[Reservation, tuple[Message, str, Verdict, Run | None]] = {}

    @property
    def problem(self) -> str | None:
        """Why verdicts are stuck, if so many are that they keep other tasks out."""
        stuck = self._stuck.copy()  # for a caller on another thread
        size = sum(each.size for each in stuck)
        for each, why in stuck.items():
            if len(stuck) >= each.window.size or size >= each.window.consumer.budget.size:
                return why
        return None

    def end_run(self, run: Run, outcome: Outcome) -> None:
        reservation, message = run.reservation, run.message
        has_returned = type(outcome) is Returned
        if has_returned and not (self.observers or has_record(message)):  # nobody is to be told
            reservation.window.on_verdict(reservation, 0)
            return self._to_ack.add((reservation, decide.DONE))
        end = RunEnd(
            reservation.delivery,
            message,
            run.spec,
            outcome,
            run.began is not None,
            reservation.marked,
            not has_returned and self.is_revoked(message),  # a result stands anyway
            run.progress,
            0 if has_returned else run.elapsed() or 0,
            self.worker,
            run.started,
        )
        verdict = decide.after_run(end, self.settings)
        if not has_returned and isinstance(outcome, Failed):
            verdict = log_failure(message, verdict, outcome)
        return self.submit(reservation, message, verdict, run)

    def submit(
        self,
        reservation: Reservation,
        message: Message | None,
        verdict: Verdict,
        run: Run | None = None,
    ) -> None:
        if message and message.journal:
            reservation.journal = message.journal
        if self.observers and message:
            news = message, reservation.delivery.lane.queue, verdict, run
            if len(verdict.result()) > _SURELY_FITS:
                self._untold[reservation] = news
            else:
                self._tell(*news)
        if verdict.log is not None:
            log(message, verdict.log)
        reservation.window.on_verdict(reservation, verdict.size())
        self._route(reservation, verdict)

    def settle_duplicate(self, duplicate: Duplicate) -> None:
        """Carry out a verdict that has been reported already, for the first delivery."""
        reservation, verdict = duplicate
        if verdict is not None:
            reservation.window.on_verdict(reservation, verdict.size())
            self._route(reservation, verdict)

    async def flush(self) -> None:
        while busy := [stage for stage in self._stages if stage.busy]:
            await busy[0].flush()

    async def close(self) -> None:
        await self._to_answer.close()
        if unanswered := self._to_answer.for_another_worker():
            with contextlib.suppress(TimeoutError, AqworkerError):
                await asyncio.wait_for(
                    self._act(unanswered), self.settings.broker_connection_timeout
                )
        for stage in (self._to_repeat, *self._stages):
            await stage.close()
        await self._to_divert.close()

    def _tell(self, message: Message, queue: str, verdict: Verdict, run: Run | None) -> None:
        for observer in self.observers:
            observer.on_verdict(message, queue, verdict, run)

    def _route(self, reservation: Reservation, verdict: Verdict) -> None:
        if verdict.statuses:
            self._to_store.add((reservation, verdict), len(verdict.statuses[0].record.result))
        elif verdict.follow_up is not None:
            self._to_store.add((reservation, verdict), len(reservation.delivery.body))
        elif verdict.ended is not None and reservation.foreign:
            self._to_answer.add(reservation, verdict)
        else:
            self._pass_to_broker((reservation, verdict))

    def _pass_to_broker(self, item: _Item) -> None:
        if type(item[1].action) is Ack:
            self._to_ack.add(item)
        elif type(item[1].action) is Bury and item[0].journal and not item[0].may_bury:
            self._to_claim.add(item)
        else:
            if type(item[1].action) is Release:
                self.redeliveries.on_release(item[0])
            self._to_move.add(item, len(item[0].delivery.body))

    async def _store(self, batch: list[_Item]) -> None:
        def write(items: list[_Item]) -> Awaitable[None]:
            statuses = [status for _, verdict in items for status in verdict.statuses]
            return self._persist(functools.partial(self.status_writer.write, statuses))

        batch = await self._without_lost(batch)
        if refused := await refusals.sift(batch, write):
            for item, refusal in refused:
                self._on_refusal(item, refusal, of_statuses=True)
            gone = {reservation for (reservation, _), _ in refused}
            batch = [item for item in batch if item[0] not in gone]
        ready = []
        for item in batch:
            reservation, verdict = item
            if self._untold and (news := self._untold.pop(reservation, None)):
                self._tell(*news)
            if reservation.foreign or (
                verdict.event is not SUCCEEDED_EVENT
                and (end := verdict.cut_short())
                and self.on_cut_short(end.task)
            ):
                self._to_answer.add(reservation, verdict)
            else:
                ready.append(item)
        await self._go_on(ready)

    async def _go_on(self, batch: list[_Item]) -> None:
        follow_ups = []
        for item in batch:
            if item[1].follow_up is None:
                self._pass_to_broker(item)
            else:
                follow_ups.append(self._follow_up(*item))
        await together(follow_ups)

    async def _without_lost(self, batch: list[_Item]) -> list[_Item]:
        """Only the worker that holds a delivery may retry, divert or dead-letter it."""
        kept: list[_Item] = []
        doubtful: list[_Item] = []
        for item in batch:
            (kept if item[1].is_conclusive() else doubtful).append(item)
        for consumer, items in _by_consumer(doubtful).items():
            ask = functools.partial(consumer.holds, [item[0].delivery for item in items])
            held = await self.outages.retry_until_available(ask)
            kept += [item for item, is_held in zip(items, held, strict=True) if is_held]
            lost = [item for item, is_held in zip(items, held, strict=True) if not is_held]
            self._finish(lost, [False] * len(lost))
        return kept

    async def _claim_burials(self, batch: list[_Item]) -> None:
        """A job that was woken twice has two messages, and only one is to become its dead letter.

        The failure is in the store by now. So if a message is lost after its claim, the next worker
        buries it rather than runs it, and does so whoever has the claim.
        """

        async def claim(reservation: Reservation, verdict: Verdict) -> None:
            job, number = decode(reservation.delivery.body), copies.new_copy_number()
            terms = self.store, job, number, self.settings.result_expires
            is_first = True
            with contextlib.suppress(PermanentRefusal):  # two letters are better than none
                is_first = await self._persist(lambda: copies.claim_burial(*terms))
            reservation.may_bury = is_first or suspects.deaths(reservation.delivery, job) > 0
            self._pass_to_broker((reservation, verdict if reservation.may_bury else Verdict(ACK)))

        await together([claim(*item) for item in await self._without_lost(batch)])

    async def _follow_up(self, reservation: Reservation, verdict: Verdict) -> None:
        assert verdict.follow_up is not None
        try:
            found = await self._persist(functools.partial(self._do, verdict.follow_up))
        except PermanentRefusal as refusal:
            self._on_refusal((reservation, verdict), refusal, of_statuses=False)
        else:
            self._route(reservation, revise.after_follow_up(reservation.delivery, verdict, found))

    async def _do(self, follow_up: verdicts.FollowUp) -> verdicts.Found:
        """Return what was found, for `revise.after_follow_up`."""
        match follow_up:
            case verdicts.AdvanceWorkflow(message, result):
                return await self.workflows.advance(message, result)
            case verdicts.FailWorkflows(message, failure):
                await self.workflows.fail(message, failure)
            case verdicts.Divert(_, successor):
                waiter = waiter_of(decode(successor.body), successor.carrying_on())
                await self._to_divert.submit(waiter, len(waiter.body))
            case verdicts.HoldBack(message, limit, seconds):
                await self.store.waitlists.hold_back(limit, limit_key_of(message), seconds)
                if is_at_risk(message, seconds):
                    await self.workflows.outlast(message, seconds)
            case verdicts.Suspend(message, successor, holder, seen, until):
                await self.workflows.keep_alive(message, max(0, until - time.time()))
                return await self.waker.suspend(message, successor, holder, seen, until)
            case verdicts.OutlastDelay(message, delay):
                await self.workflows.outlast(message, delay)
            case verdicts.ReadRecord(message):
                return await self.read_record(message) or ()
            case verdicts.EndPurged(message, queue):
                await self.new_purge().end_on_arrival(message, queue)
            case _:
                assert_never(follow_up)
        return ()

    async def _act(self, batch: list[_Item]) -> None:
        for consumer, items in _by_consumer(batch).items():
            settle = functools.partial(self._settle, consumer)
            for item, refusal in await refusals.sift(items, settle):
                self._on_refusal(item, refusal, of_statuses=False)

    async def _settle(self, consumer: Custodian, items: list[_Item]) -> None:
        actions = [(reservation.delivery, verdict.action) for reservation, verdict in items]
        self._finish(items, await self._persist(functools.partial(consumer.settle, actions)))

    def _persist(self, operation: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        return self.outages.retry_until_available(operation, but=PermanentRefusal)

    def _on_refusal(self, item: _Item, refusal: PermanentRefusal, of_statuses: bool) -> None:
        (reservation, verdict), message, job = item, None, None
        with contextlib.suppress(Undecodable):
            message = decode(reservation.delivery.body)
            message.hidden |= self.hides_arguments(message.task)
            message.journal = reservation.journal
            job = Facts(reservation.delivery, message)
        if type(verdict.action) is Replace:
            unsent = reservation.window.consumer.unsent(reservation.delivery, verdict.action)
            verdict = replace(verdict, action=Replace(tuple(unsent)))
        if instead := revise.after_refusal(job, verdict, refusal, of_statuses):
            self._untold.pop(reservation, None)
            if message:
                self._tell(message, reservation.delivery.lane.queue, instead, None)
            log(message, instead.log)
            self._route(reservation, instead)
            return
        if reservation not in self._stuck:
            template = "stays unacknowledged with this worker until this is put right: %s"
            log(message, LogLine(logging.ERROR, template, (str(refusal),)))
        self._stuck[reservation] = str(refusal)
        self._to_repeat.add(item)

    async def _repeat(self, batch: list[_Item]) -> None:
        await asyncio.sleep(_STUCK_PAUSE)
        for item in batch:
            self._route(*item)

    def _finish(self, items: list[_Item], applied: list[bool]) -> None:
        for window, reservations in groupby([item[0] for item in items], attrgetter("window")):
            window.on_settled(*reservations)
        for (reservation, verdict), took_effect in zip(items, applied, strict=True):
            if duplicate := self.redeliveries.close(reservation, verdict, took_effect):
                self.settle_duplicate(duplicate)
            if self._stuck:
                self._stuck.pop(reservation, None)


def _by_consumer(items: list[_Item]) -> dict[Custodian, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[item[0].window.consumer].append(item)
    return groups
