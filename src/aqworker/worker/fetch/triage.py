"""Decoding a delivery and gathering the facts about it. It then waits for a slot, or is settled."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from aqworker.client import copies
from aqworker.client.status_writer import read_record
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Delivery
from aqworker.errors import AqworkerError
from aqworker.formats.journal import job_name, key_of
from aqworker.formats.message import Message, Undecodable, decode
from aqworker.formats.records import Record, has_record
from aqworker.runtime.outages import Outages
from aqworker.runtime.supervisor import Supervisor
from aqworker.worker.reservations import Permit, Reservation
from aqworker.worker.run.held_runs import HeldRuns
from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.revocation_cache import RevocationCache
from aqworker.worker.settle import decide, past_attempts
from aqworker.worker.settle.facts import Arrival
from aqworker.worker.settle.settler import Settler


class _Past(NamedTuple):
    """What the store shows of a job's earlier runs."""

    record: Record | None = None
    journaled: int = 0


_NO_PAST = _Past()


@dataclass
class Triage:
    settings: Settings
    tasks: LoadedTasks
    backend: Backend
    revocations: RevocationCache
    held_runs: HeldRuns
    settler: Settler
    outages: Outages
    supervisor: Supervisor

    def __post_init__(self) -> None:
        self._to_look_up = self.supervisor.batch_queue(self._look_up)
        self.close = self._to_look_up.close
        self.catch_up = self._to_look_up.catch_up
        """Waits until the deliveries that have been admitted so far are runs, or have verdicts."""

    def admit(self, reservation: Reservation) -> None:
        delivery = reservation.delivery
        try:
            message = decode(delivery.body)
        except Undecodable as error:
            return self.settler.submit(reservation, None, decide.undecodable(delivery, error))
        if message.task in self.tasks.aliases:
            # In this worker a job has its task's own name.
            message.sent_as, message.task = message.task, self.tasks.aliases[message.task]
        if message.task in self.tasks.hidden:  # which a sender by name cannot know
            message.hidden = True
        if message.foreign:
            reservation.foreign = message
        if message.by_name:
            message.by_name = message.task not in self.tasks
        reservation.stored = stored = has_record(message) and self.backend.store.keeps_records
        if (duplicate := self.settler.redeliveries.arrive(reservation, message)) is not None:
            if message.task in self.held_runs.waits.tasks:  # its first delivery may wait for long
                reservation.window.consumer.set_aside(delivery)
            return self.settler.settle_duplicate(duplicate)
        if (
            self.revocations.must_look_up
            or (delivery.crashes and self.backend.store.keeps_records)
            or message.journal
            or (message.copy and copies.may_be_surplus(message))
            or (stored and _may_have_ended(message))
            or (message.eta is not None and (self._may_be_purged(delivery) or _is_early(message)))
        ):
            return self._to_look_up.add((reservation, message))
        if (
            (task := self.tasks.get(message.task)) is not None
            and decide.is_routine(delivery, message, task.spec, reservation.window.track)
            and delivery.lane.queue in self.held_runs.accepted_queues
            and not self.revocations.covers(message)
        ):
            return self.held_runs.add(reservation, message, task)
        return self._route(reservation, message)

    def _may_be_purged(self, delivery: Delivery) -> bool:
        return self.backend.broker.delivers_purged and type(delivery.receipt) is not Permit

    async def _look_up(self, batch: Sequence[tuple[Reservation, Message]]) -> None:
        """Ask the servers which of these jobs are revoked, purged or surplus, or have ended."""
        deliveries, messages = [each.delivery for each, _ in batch], [each for _, each in batch]
        revoked, retry = [False] * len(batch), self.outages.retry_until_available
        store, kept_for = self.backend.store, self.settings.result_expires
        # A job that its revocation has woken or hurried may get here before the broadcast does.
        if self.revocations.must_look_up or any(
            each.journal or _is_early(each) for each in messages
        ):
            revoked = await retry(lambda: self.revocations.look_up(messages))
        doubtful = list(filter(self._may_be_purged, deliveries))
        marks = iter(await retry(lambda: self.backend.broker.purged_among(doubtful)))
        purged = [self._may_be_purged(each) and next(marks) for each in deliveries]
        reads = {
            reservation: self._read_past(reservation, message)
            for reservation, message in batch
            if reservation.delivery.crashes or message.journal or _may_have_ended(message)
        }
        pasts = dict(zip(reads, await asyncio.gather(*reads.values()), strict=True))
        surplus = await retry(lambda: copies.surplus_among(store, messages, kept_for))
        for (reservation, message), is_revoked, is_purged in zip(
            batch, revoked, purged, strict=True
        ):
            past, is_surplus = pasts.get(reservation, _NO_PAST), message.copy in surplus
            self._route(reservation, message, is_revoked, is_purged, past, is_surplus)

    async def _read_past(self, reservation: Reservation, message: Message) -> _Past:
        store, record, journaled = self.backend.store, None, 0
        with contextlib.suppress(AqworkerError):  # running the job again is allowed
            if reservation.delivery.crashes:
                # The worker that was lost may have begun a journal, which the message cannot say.
                head = await store.journals.head(key := key_of(message))
                if head and head.job == job_name(message):
                    message.journal, journaled, reservation.stored = key, head.entries, True
            if reservation.stored:
                record = await read_record(store, message)
        if record and reservation.delivery.crashes:
            message.earlier = past_attempts.after_redelivery(message, record)
        return _Past(record, journaled)

    def _route(
        self,
        reservation: Reservation,
        message: Message,
        revoked: bool = False,
        purged: bool = False,
        past: _Past = _NO_PAST,
        surplus: bool = False,
    ) -> None:
        delivery, task = reservation.delivery, self.tasks.get(message.task)
        arrival = Arrival(
            delivery,
            message,
            task.spec if task else None,
            reservation.window.track,
            delivery.lane.queue in self.held_runs.accepted_queues,
            revoked or self.revocations.covers(message),
            purged,
            past.record,
            None if task else self.tasks.namesake_of(message.task),
            surplus,
            past.journaled,
            message.foreign is not None and message.foreign.system not in self.settler.answers,
        )
        if (verdict := decide.on_arrival(arrival, self.settings)) is not None:
            self.held_runs.on_turned_away(message)
            return self.settler.submit(reservation, message, verdict)
        assert task is not None
        return self.held_runs.add(reservation, message, task)


def _may_have_ended(message: Message) -> bool:
    """A step may be sent twice, and a foreign job may be sent on with only its answer left."""
    return bool(message.flows or (message.deaths and message.foreign))


def _is_early(message: Message) -> bool:
    return message.keys is not None and (message.eta or 0) > time.time()
