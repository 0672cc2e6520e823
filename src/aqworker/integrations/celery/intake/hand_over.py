"""Giving aqworker's broker the jobs and dead letters that Celery's messages have become."""

import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from celery.app.task import Context
from celery.exceptions import TaskRevokedError

from aqworker.client import entries
from aqworker.client.burial import bury
from aqworker.client.copies import new_copy_number
from aqworker.client.prepare import pending_record
from aqworker.client.refusals import publish_each
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import LETTER_HEAD, Outgoing
from aqworker.drivers.store import Entry
from aqworker.errors import PermanentRefusal, TooLargeForServer, raise_first
from aqworker.formats import letters, records
from aqworker.formats.letters import DeadLetterHeader, DeathReason
from aqworker.formats.message import Message, encode, new_id
from aqworker.formats.records import Failure, JobState
from aqworker.integrations.celery.intake import tokens
from aqworker.integrations.celery.intake.conversion import NewJob, RefusedMessage
from aqworker.runtime.outages import Outages
from aqworker.runtime.timing import together

logger = logging.getLogger("aqworker")


class IntakeEvents(Protocol):
    """Is told of messages that will not run soon, or at all, so that it can send their events."""

    def on_delayed(self, message: Message, queue: str) -> None: ...
    def on_refused(self, request: Context, error: Exception) -> None: ...


@dataclass
class HandOver:
    backend: Backend
    settings: Settings
    outages: Outages
    refuse: Callable[[Context, Exception], Awaitable[None]]
    is_revoked: Callable[[Context], bool]
    listener: IntakeEvents

    async def __call__(self, batch: Sequence[NewJob | RefusedMessage]) -> None:
        """Return once Celery's broker can forget these messages. Outages are waited out."""
        retry, taken = self.outages.retry_until_available, [each.taken for each in batch]
        chosen = await retry(lambda: tokens.choose(self.backend.store, taken))
        jobs, refusals, revoked = [], [], []
        for each, token in zip(batch, chosen, strict=True):
            if each.message is not None:
                each.message.token = token
            if isinstance(each, RefusedMessage):
                refusals.append(each)
            elif self.is_revoked(each.request):
                revoked.append(each.request)
            else:
                jobs.append(each)
        await retry(lambda: self._record(list(map(self._pending, jobs))))
        await retry(lambda: self._publish(jobs, refusals))
        await together([self._answer(each, TaskRevokedError("revoked")) for each in revoked])
        for refusal in refusals:
            await self._dead_letter(refusal)

    def _pending(self, job: NewJob) -> Entry:
        record, settings = pending_record(job.message, job.lane.queue), self.settings
        return entries.of_record(record, settings.result_expires, _delay(job), settings.history)

    async def _record(self, records: list[Entry]) -> None:
        """If an unfinished job has the same id, it keeps its record and the new job has none."""
        if (store := self.backend.store).keeps_records:
            with contextlib.suppress(PermanentRefusal):
                await together([store.claim(each) for each in records])
                await store.write_in_batches(records)  # which history and large arguments need

    async def _publish(self, jobs: list[NewJob], refusals: list[RefusedMessage]) -> None:
        """Afterwards `jobs` has those that are still to be published."""
        batch = []
        for job in jobs:
            job.message.copy = new_copy_number()  # on each try, since the last may have arrived
            batch.append(Outgoing(job.lane, encode(job.message), _delay(job)))
        errors = await publish_each(self.backend.broker, batch) if batch else []
        failed = []
        for job, error in zip(jobs, errors, strict=True):
            if isinstance(error, TooLargeForServer):
                refusals.append(
                    RefusedMessage(job.taken, job.lane.queue, error, job.request, job.message)
                )
            elif error is not None:
                failed.append((job, error))
            elif job.message.eta:
                self.listener.on_delayed(job.message, job.lane.queue)
        jobs[:] = [job for job, _ in failed]
        raise_first(error for _, error in failed)

    async def _dead_letter(self, refusal: RefusedMessage) -> None:
        message, retry = refusal.message, self.outages.retry_until_available
        failure = Failure(type(refusal.error).__name__, records.clip(str(refusal.error)))
        header = DeadLetterHeader(
            v=letters.VERSION,
            id=message.id if message else new_id(),
            task=message.task if message else None,
            reason=DeathReason.UNDECODABLE,
            failure=failure,
            died=time.time(),
            hidden=bool(message and message.hidden),
        )
        await retry(functools.partial(self._bury, refusal.queue, header, refusal.taken.envelope))
        template = "a message in Celery's queue %r became the dead letter %r: %s"
        logger.error(template, refusal.taken.queue, header.id, failure.message)
        if message is not None:
            record = records.record_of(
                message, JobState.FAILURE, failure=failure, queue=refusal.queue
            )
            entry = entries.of_record(
                record, self.settings.result_expires, 0, self.settings.history
            )
            await retry(lambda: self._record([entry]))
        if refusal.request is not None:
            await self._answer(refusal.request, refusal.error)

    async def _bury(self, queue: str, header: DeadLetterHeader, envelope: bytes) -> None:
        try:
            await bury(self.backend.broker, queue, letters.encode_letter(header, envelope))
        except TooLargeForServer:  # or it would hold up its queue for ever
            why = (
                f"{header.failure.message}. Of its {len(envelope):,} bytes, only the first fit here"
            )
            header.failure = Failure(header.failure.type, why)
            start = envelope[: min(LETTER_HEAD, len(envelope) // 2)]
            await self._bury(queue, header, start)

    async def _answer(self, request: Context, error: Exception) -> None:
        await self.refuse(request, error)
        self.listener.on_refused(request, error)


def _delay(job: NewJob) -> float:
    return max(0, job.message.eta - time.time()) if job.message.eta else 0
