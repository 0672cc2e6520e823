"""The relay, which every worker runs: take rows, publish them, and only then delete them."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from msgspec.structs import replace

from aqworker.client.copies import new_copy_number
from aqworker.client.prepare import PreparedJob, prepare_job
from aqworker.client.refusals import is_outage, publish_each
from aqworker.client.staging import move_entries
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Outgoing
from aqworker.drivers.outbox import Backlog, Outbox, OutboxRow
from aqworker.errors import AqworkerError, BrokerUnavailable, TooLargeForServer
from aqworker.formats.message import decode_or_none, encode
from aqworker.runtime.outages import Outages
from aqworker.runtime.timing import together, wait_for_event
from aqworker.worker.relay.claims import Next, claim

logger = logging.getLogger("aqworker")

_POLL = 0.1
"""A commit sends no notice, since notices would make the application's commits queue up."""
_TURN = 2.5
"""How long rows are kept from other relays, which is how long a relay's death delays them."""
_TURN_WITHOUT_STORE = 60.0
"""Nothing would recognise a second copy, so a relay that is merely slow is given far longer."""
_CLAIM_WAIT = 0.5
_REFUSAL_WAIT = 5.0
_REMINDER_INTERVAL = 30.0
_COUNT_INTERVAL = 2.0


class _Copy(NamedTuple):
    row: OutboxRow
    job: PreparedJob | None
    """None if the message cannot be read. It is published as it is, and becomes a dead letter."""


@dataclass
class Relay:
    outbox: Outbox
    backend: Backend
    settings: Settings
    bury: Callable[[Outgoing, TooLargeForServer], Awaitable[bool]]

    def __post_init__(self) -> None:
        self.backlog: dict[str, Backlog] | None = None
        """What `count` last found. None while the outbox cannot be read."""
        self._turn = _TURN if self.backend.store.keeps_records else _TURN_WITHOUT_STORE
        # Its own, because a worker can run tasks while the outbox's database is down.
        self._outages = Outages(lambda _: True, self._connect)
        self._reported_at = -math.inf
        self._stopping = asyncio.Event()
        self._idle = asyncio.Event()

    async def run(self) -> NoReturn:
        while True:
            if not await self._outages.retry_until_available(self.relay_page):
                await asyncio.sleep(_POLL)

    async def count(self) -> NoReturn:
        while True:
            try:
                self.backlog = await self.outbox.backlog()
            except BrokerUnavailable:
                self.backlog = None
            await asyncio.sleep(_COUNT_INTERVAL)

    async def finish(self) -> None:
        """Take no more rows, and wait for those that were taken, which would be published twice."""
        self._stopping.set()
        await wait_for_event(self._idle, self.settings.broker_connection_timeout)

    async def _connect(self) -> None:
        await self.outbox.connect()
        await self.backend.connect()

    async def relay_page(self) -> bool:
        """Say whether there was anything to relay."""
        if self._stopping.is_set():
            return False
        self._idle.clear()
        try:
            if rows := await self.outbox.take(self._turn):
                await self._relay(rows)
        finally:
            self._idle.set()
        return bool(rows)

    async def _relay(self, rows: Sequence[OutboxRow]) -> None:
        store, began = self.backend.store, time.monotonic()
        await move_entries(self.outbox, rows, store)
        copies = list(map(self._copy, rows))
        nexts = await self._claim_all(copies)
        ready = nexts[Next.PUBLISH]
        await store.write_in_batches([job.pending for _, job in ready if job and job.pending])
        await self.outbox.postpone([row for row, _ in nexts[Next.WAIT]], _CLAIM_WAIT)
        await self.outbox.remove([row for row, _ in nexts[Next.DROP]])
        is_late = time.monotonic() - began > self._turn  # so another relay may have the rows
        if ready and (store.keeps_records or not is_late):
            await self._publish(ready)

    def _copy(self, row: OutboxRow) -> _Copy:
        if (message := decode_or_none(row.outgoing.body)) is None:
            return _Copy(row, None)
        message.copy = new_copy_number()
        outgoing = replace(row.outgoing, body=encode(message))
        keeps_records = self.backend.store.keeps_records
        job = prepare_job(message, outgoing, self.settings.result_expires, keeps_records)
        return _Copy(replace(row, outgoing=outgoing), job)

    async def _claim_all(self, copies: Sequence[_Copy]) -> dict[Next, list[_Copy]]:
        store, result_expires = self.backend.store, self.settings.result_expires
        claiming = {row.receipt: job for row, job in copies if job and job.claims}
        claims = [claim(job, store, result_expires) for job in claiming.values()]
        claimed = dict(zip(claiming, await together(claims), strict=True))
        nexts: dict[Next, list[_Copy]] = {each: [] for each in Next}
        for copy in copies:
            nexts[claimed.get(copy.row.receipt, Next.PUBLISH)].append(copy)
        return nexts

    async def _publish(self, copies: Sequence[_Copy]) -> None:
        """A queue that refuses its tasks holds up no other. An outage is raised."""
        errors = await publish_each(self.backend.broker, [row.outgoing for row, _ in copies])
        done, kept, causes = [], [], []
        for (row, job), error in zip(copies, errors, strict=True):
            if error is None or (job and await self._bury_if_too_large(row, error)):
                done.append(row)
            else:
                kept.append(row)
                causes.append(error)
        await self.outbox.remove(done)
        outage = next(filter(is_outage, causes), None)
        await self.outbox.postpone(kept, _TURN if outage else _REFUSAL_WAIT)
        if outage:
            raise outage
        if causes and time.monotonic() - self._reported_at > _REMINDER_INTERVAL:
            self._reported_at = time.monotonic()
            logger.error("tasks stay in the outbox until this is put right: %s", causes[0])

    async def _bury_if_too_large(self, row: OutboxRow, error: AqworkerError) -> bool:
        return isinstance(error, TooLargeForServer) and await self.bury(row.outgoing, error)
