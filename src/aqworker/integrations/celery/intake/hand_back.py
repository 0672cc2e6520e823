"""Returning jobs to Celery's queues when a worker stops, since the next worker may be Celery's.

Only prefetched jobs that have never started go back. A job that is delayed, retrying or suspended
stays in aqworker's queue.
"""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import kombu
from kombu.utils import json

from aqworker.client import copies, entries, lanes
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import ACK, RELEASE, Consumer, Delivery, Depth, Lane
from aqworker.errors import AqworkerError
from aqworker.formats import revocations
from aqworker.formats.codec import read_plain
from aqworker.formats.message import Message, decode_or_none
from aqworker.formats.records import JobState, record_of
from aqworker.integrations.celery import jobs
from aqworker.integrations.celery.intake.feed import Feed
from aqworker.integrations.celery.intake.sources import ReturnedMessage
from aqworker.runtime.timing import Deadline

logger = logging.getLogger("aqworker")

_PAGE, _MAX_JOBS = 200, 2000
_FETCH_TIMEOUT = 2.0
"""If no job comes for this long, other workers have taken the rest."""
_CANVAS = ("callbacks", "errbacks", "chain", "chord")
_NO_HEADERS = (*_CANVAS, "reply_to", "correlation_id", "delivery_info", "compression")


@dataclass
class HandBack:
    backend: Backend
    settings: Settings
    feed: Feed
    cutoff: float
    """No page is begun after this loop time, since a page cut short is left in both queues."""

    async def move(self, source: kombu.Queue, queue: str, released: int) -> None:
        """The worker has just requeued `released` jobs, which RabbitMQ may not count yet."""
        if ready := max(released, (await self._depth(queue)).ready):
            async with asyncio.timeout_at(self.cutoff):
                await self.feed.declare(source)
            consumer = self.backend.broker.consume(lambda: None)
            try:
                await consumer.assign(self._lanes(queue), _PAGE)
                await self._drain(consumer, source, min(ready, _MAX_JOBS))
            finally:
                await consumer.close()

    async def warn_of_rest(self, queue: str) -> None:
        """Count suspended, delayed and then ready jobs, so that a job that moves on is seen."""
        store = self.backend.store
        left = await store.journals.count(queue)
        if (await self._depth(queue)).delayed is None:  # RabbitMQ can only list them
            scan = self.backend.broker.scan_delayed(self._lanes(queue))
            async with contextlib.aclosing(scan) as pages:
                left += sum([len(page) async for page in pages])
        depth, keyed = await self._depth(queue), await store.waitlists.count(queue)
        if left := left + depth.ready + (depth.delayed or 0) + keyed.ready + keyed.delayed:
            template = "the queue %r still has tasks (%d), which only a worker with --celery runs"
            logger.warning(template, queue, left)

    def _has_time(self) -> bool:
        return asyncio.get_running_loop().time() < self.cutoff

    def _lanes(self, queue: str) -> list[Lane]:
        return lanes.of_queue(queue, self.settings._priority_range(queue))

    async def _depth(self, queue: str) -> Depth:
        return await self.backend.broker.depth(queue, [lane.track for lane in self._lanes(queue)])

    async def _drain(self, consumer: Consumer, source: kombu.Queue, most: int) -> None:
        held: dict[int, Delivery] = {}
        try:
            while most > 0 and self._has_time() and (page := await _fetch(consumer, most)):
                most -= len(page)
                held |= {id(each): each for each in page}
                returned = await self._return(page, source)
                await consumer.settle([(held.pop(id(each)), ACK) for each in returned])
        finally:
            await consumer.assign([], 0)
            if held:
                await consumer.settle([(each, RELEASE) for each in held.values()])

    async def _return(self, page: Sequence[Delivery], source: kombu.Queue) -> list[Delivery]:
        """Republish the jobs that never started, and return the deliveries that can be acked."""
        store, expires = self.backend.store, self.settings.result_expires
        fresh = [(each, job) for each in page if (job := _never_started(each))]
        revoked = await store.revoked_among([k for _, j in fresh for k in revocations.covering(j)])
        fresh = [
            (each, job) for each, job in fresh if revoked.isdisjoint(revocations.covering(job))
        ]
        surplus = await copies.surplus_among(store, [job for _, job in fresh], expires)
        firsts = [job for _, job in fresh if job.copy not in surplus]
        await self.feed.call(lambda: self.feed.source.republish(source.name, map(_as_sent, firsts)))
        if store.keeps_records:  # the jobs become UNKNOWN, as they were before they were taken
            last = [record_of(job, JobState.PENDING) for job in firsts]
            rows = [entries.of_record(each, expires, history=False) for each in last]
            with contextlib.suppress(AqworkerError):
                await store.write_in_batches(list(map(entries.expiring, rows)))
        return [each for each, _ in fresh]


async def _fetch(consumer: Consumer, most: int) -> list[Delivery]:
    with contextlib.suppress(TimeoutError):
        async with Deadline(_FETCH_TIMEOUT):
            return await consumer.fetch(min(most, _PAGE))
    return []


def _never_started(delivery: Delivery) -> Message | None:
    """Return the job, if it is still as the intake made it and no worker has died with it."""
    job = decode_or_none(delivery.body)
    if job is None or delivery.crashes or not copies.may_be_surplus(job):
        return None
    request = jobs.request_of(job)
    # A replayed dead letter has an id of its own, under which its result is awaited.
    return job if request is not None and request.id == job.id else None


def _as_sent(job: Message) -> ReturnedMessage:
    """Rebuild a message, in version 2 of Celery's protocol."""
    request = jobs.fields_of(job)
    canvas = {name: request.get(name) for name in _CANVAS}
    headers = {name: value for name, value in request.items() if name not in _NO_HEADERS}
    properties = {
        "reply_to": request["reply_to"],
        "correlation_id": request["correlation_id"],
        "priority": request["delivery_info"]["priority"],
        "delivery_mode": 2,
    }
    body = json.dumps([read_plain(job.args), read_plain(job.kwargs), canvas])
    return ReturnedMessage(body, headers, {k: v for k, v in properties.items() if v is not None})
