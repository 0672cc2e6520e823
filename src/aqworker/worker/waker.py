"""One worker's part in suspending durable jobs, and in publishing them again when they are due.

Any worker wakes any job. The store says when the next one is due, so waiting jobs cost a worker
neither memory nor requests. It also looks once in each `worker_lease`, for the jobs that another
worker has suspended and may not live to wake. Reminders fall due in the same way.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from aqworker.client.journal_endings import UNFINISHED_JOURNAL_TTL
from aqworker.client.refusals import is_outage
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Outgoing
from aqworker.drivers.journals import NO_QUEUE, JournalWriter, Ownership, Suspension, Woken
from aqworker.durable import waking
from aqworker.errors import AqworkerError, TooLargeForServer
from aqworker.formats import revocations
from aqworker.formats.journal import job_name, key_of
from aqworker.formats.message import Message, Undecodable, decode
from aqworker.runtime.outages import Outages
from aqworker.runtime.timing import together, wait_for_event
from aqworker.worker.reminded import Reminded

logger = logging.getLogger("aqworker")

_LONGEST_LEASE = 60.0
_REPORT_INTERVAL = 30.0


@dataclass
class Waker:
    backend: Backend
    interval: float
    outages: Outages
    bury: Callable[[Outgoing, TooLargeForServer], Awaitable[bool]]
    """Ends a job that is too large to publish, and says whether it could."""
    reminded: Reminded

    def __post_init__(self) -> None:
        self._store = self.backend.store
        self._next_look = math.inf
        self._sooner = asyncio.Event()
        self._lease = waking.LEASE
        self._reported_at = -math.inf

    async def suspend(
        self, message: Message, successor: Outgoing, holder: JournalWriter, seen: int, until: float
    ) -> Ownership:
        """Keep `successor`, which is the message's next turn, until the job is woken."""
        delay, tags = max(0, until - time.time()), revocations.covering(message)
        suspension = Suspension(successor.lane.queue, waking.pack(successor), delay, tags)
        journals, ttl = self._store.journals, UNFINISHED_JOURNAL_TTL
        standing = await journals.suspend(key_of(message), holder, seen, suspension, ttl)
        # A revocation that was stored a moment ago found nothing to wake.
        if revoked := await self._store.revoked_among(tags):
            await journals.wake(list(revoked))
        self.look_within(0 if revoked else delay)
        return standing

    def look_within(self, seconds: float) -> None:
        if (when := time.monotonic() + seconds) < self._next_look:
            self._next_look = when
            self._sooner.set()

    async def run(self) -> NoReturn:
        while True:
            self._next_look = math.inf
            next_due = await self.outages.retry_until_available(self._wake_page)
            self.look_within(min(next_due - time.monotonic(), self.interval))
            while (left := self._next_look - time.monotonic()) > 0:
                self._sooner.clear()
                await wait_for_event(self._sooner, left)

    async def _wake_page(self) -> float:
        """Return when the next job is due, by the monotonic clock."""
        woken, seconds = await self._store.journals.take_due(self._lease)
        next_due = time.monotonic() + seconds
        if woken:
            # A job that stays in the store is due again when its lease ends. So a longer lease
            # keeps the jobs of an unusable queue from filling every page.
            longer = min(2 * self._lease, _LONGEST_LEASE)
            jobs = [each for each in woken if each.queue != NO_QUEUE]
            done = [await self._publish(jobs)] if jobs else []
            done += await together([self._carry_out(r) for r in woken if r.queue == NO_QUEUE])
            self._lease = waking.LEASE if all(done) else longer
        return next_due

    async def _publish(self, woken: Sequence[Woken]) -> bool:
        """Say whether all have left the store."""
        errors, refusal = await waking.publish(self.backend, woken), None
        for job, error in zip(woken, errors, strict=True):
            if error is None:
                continue
            if is_outage(error):
                raise error
            unsent = waking.unpack(job.queue, job.payload)
            if isinstance(error, TooLargeForServer) and await self.bury(unsent, error):
                # It still has its place in its order, which would otherwise never go on.
                await self._store.waitlists.hurry([job_name(decode(unsent.body))])
                await self._store.journals.dismiss([job])
            else:
                refusal = error
        if refusal:
            self._report("jobs that are due stay suspended until this is put right: %s", refusal)
        return refusal is None

    async def _carry_out(self, reminder: Woken) -> bool:
        """Say whether it could be done. Otherwise it is due again when its lease ends."""
        try:
            await self.reminded.carry_out(reminder)
        except (AqworkerError, Undecodable) as error:
            if isinstance(error, AqworkerError) and is_outage(error):
                raise
            self._report("signals cannot be delivered or deleted for now: %s", error)
            return False
        return True

    def _report(self, template: str, error: Exception) -> None:
        if time.monotonic() - self._reported_at > _REPORT_INTERVAL:
            logger.error(template, error)
            self._reported_at = time.monotonic()
