"""Decoding a delivery and gathering the facts about it. It then waits for a slot, or is settled."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from aqworker.client import copies, following
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.errors import AqworkerError
from aqworker.flow_control import parking
from aqworker.flow_control.limiter import Limiter
from aqworker.formats.message import Message, Undecodable, decode
from aqworker.formats.records import JobState, Record, record_of
from aqworker.runtime.outages import Outages
from aqworker.runtime.supervisor import Supervisor
from aqworker.worker.reservations import Reservation
from aqworker.worker.run.held_runs import HeldRuns
from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.revocation_cache import RevocationCache
from aqworker.worker.settle import decide
from aqworker.worker.settle.settler import Settler


@dataclass
class Triage:
    settings: Settings
    tasks: LoadedTasks
    backend: Backend
    revocations: RevocationCache
    held_runs: HeldRuns
    settler: Settler
    limiter: Limiter
    outages: Outages
    supervisor: Supervisor

    def __post_init__(self) -> None:
        self._to_look_up = self.supervisor.batch_queue(self._look_up)
        self.close = self._to_look_up.close

    def admit(self, reservation: Reservation) -> None:
        delivery = reservation.delivery
        try:
            message = decode(delivery.body)
        except Undecodable as error:
            return self.settler.submit(reservation, None, decide.undecodable(delivery, error))
        if message.task in self.tasks.aliases:
            self._rename(message, delivery.lane.queue)
        if message.task in self.tasks.hidden:  # which a sender by name cannot know
            message.hidden = True
        reservation.stored = stored = message.tracked and self.backend.store.keeps_records
        if (duplicate := self.settler.redeliveries.arrive(reservation, message)) is not None:
            if message.task in self.held_runs.waits.tasks:  # its first delivery may wait for long
                reservation.window.consumer.set_aside(delivery)
            return self.settler.settle_duplicate(duplicate)
        if (
            self.revocations.must_look_up
            or (message.copy and copies.may_be_surplus(message))
            or (stored and (delivery.crashes or message.flows))
            or (message.eta is not None and self.backend.broker.delivers_purged)
        ):
            return self._to_look_up.add((reservation, message))
        return self._route(reservation, message)

    def _rename(self, message: Message, queue: str) -> None:
        """In this worker a job has its task's own name, so one Limit covers the aliases too."""
        if message.waited:  # an older worker may have parked it under the alias
            self.limiter.free(parking.permit_kept_for(queue, message))
        message.sent_as, message.task = message.task, self.tasks.aliases[message.task]

    async def _look_up(self, batch: Sequence[tuple[Reservation, Message]]) -> None:
        """Ask the servers which of these jobs are revoked, purged or surplus, or have ended."""
        deliveries, messages = [each.delivery for each, _ in batch], [each for _, each in batch]
        revoked, retry = [False] * len(batch), self.outages.retry_until_available
        store, kept_for = self.backend.store, self.settings.result_expires
        if self.revocations.must_look_up:
            revoked = await retry(lambda: self.revocations.look_up(messages))
        purged = await retry(lambda: self.backend.broker.purged_among(deliveries))
        reads = {
            reservation: self._read_record(message)
            for reservation, message in batch
            if reservation.stored and (reservation.delivery.crashes or message.flows)
        }
        records = dict(zip(reads, await asyncio.gather(*reads.values()), strict=True))
        surplus = await retry(lambda: copies.surplus_among(store, messages, kept_for))
        for (reservation, message), is_revoked, is_purged in zip(
            batch, revoked, purged, strict=True
        ):
            record, is_surplus = records.get(reservation), message.copy in surplus
            self._route(reservation, message, is_revoked, is_purged, record, is_surplus)

    async def _read_record(self, message: Message) -> Record | None:
        with contextlib.suppress(AqworkerError):  # running the job again is allowed
            body = await self.backend.store.read(message.id)
            # If a forgotten result has yet to be passed on, only another run can supply it.
            if body == following.tombstone(JobState.SUCCESS, message.token) and not message.next:
                return record_of(message, JobState.SUCCESS)
            record = following.record_in(message.id, body)
            return record if record and record.token == message.token else None
        return None

    def _route(
        self,
        reservation: Reservation,
        message: Message,
        revoked: bool = False,
        purged: bool = False,
        record: Record | None = None,
        surplus: bool = False,
    ) -> None:
        delivery, task = reservation.delivery, self.tasks.get(message.task)
        arrival = decide.Arrival(
            delivery,
            message,
            task.spec if task else None,
            reservation.window.track,
            delivery.lane.queue in self.held_runs.accepted_queues,
            revoked or self.revocations.covers(message),
            purged,
            record,
            None if task else self.tasks.namesake_of(message.task),
            surplus,
        )
        if (verdict := decide.on_arrival(arrival, self.settings)) is not None:
            return self.settler.submit(reservation, message, verdict)
        assert task is not None
        if message.waited and not (task.spec.limit and task.spec.limit.concurrency):
            # The task may have had a concurrency when this job was parked.
            self.limiter.free(parking.permit_kept_for(delivery.lane.queue, message))
        return self.held_runs.add(reservation, message, task)
