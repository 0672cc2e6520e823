"""The relay, which every worker runs: take rows, publish them, and only then delete them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from msgspec.structs import replace

from aqworker.client import copies
from aqworker.client.prepare import PreparedJob, prepare_job
from aqworker.client.refusals import publish_each
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Outgoing
from aqworker.drivers.outbox import Backlog, Outbox, OutboxRow
from aqworker.errors import AqworkerError, BrokerUnavailable, TooLargeForServer, raise_first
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
_WAIT = 0.5
_REFUSED_WAIT = 30.0
_COUNT_INTERVAL = 2.0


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
        self._stopping = asyncio.Event()
        self._idle = asyncio.Event()

    async def run(self) -> NoReturn:
        while True:
            if not await self._outages.retry_until_available(self._relay_page):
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

    async def _relay_page(self) -> bool:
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
        jobs = {row.receipt: job for row in rows if (job := self._prepare(row))}
        await self.outbox.move_entries(rows, store)
        claiming = {receipt: job for receipt, job in jobs.items() if job.claims}
        claims = [claim(job, store, self.settings.result_expires) for job in claiming.values()]
        nexts = dict(zip(claiming, await together(claims), strict=True))

        groups: dict[Next, list[OutboxRow]] = {each: [] for each in Next}
        for row in rows:
            job = jobs.get(row.receipt)
            copy = replace(row, outgoing=job.outgoing) if job else row
            groups[nexts.get(row.receipt, Next.PUBLISH)].append(copy)
        ready = groups[Next.PUBLISH]
        pending = [job.pending for row in ready if (job := jobs.get(row.receipt)) and job.pending]
        await store.write_in_batches(pending)
        if not store.keeps_records and time.monotonic() - began > self._turn / 2:
            return  # the event loop was blocked, and another relay may have the rows by now
        await self.outbox.postpone(groups[Next.WAIT], _WAIT)
        await self._publish(ready, groups[Next.DROP])

    def _prepare(self, row: OutboxRow) -> PreparedJob | None:
        """What cannot be read is published as it is, for a worker to make a dead letter of."""
        if (message := decode_or_none(row.outgoing.body)) is None:
            return None
        message.copy = copies.new_number()
        outgoing = replace(row.outgoing, body=encode(message))
        keeps_records = self.backend.store.keeps_records
        return prepare_job(message, outgoing, self.settings.result_expires, keeps_records)

    async def _publish(self, rows: list[OutboxRow], dropped: list[OutboxRow]) -> None:
        batch = [row.outgoing for row in rows]
        errors = await publish_each(self.backend.broker, batch) if batch else []
        outcomes = list(zip(rows, errors, strict=True))
        await self.outbox.remove([*dropped, *(row for row, error in outcomes if error is None)])
        failed: dict[AqworkerError, list[OutboxRow]] = {}
        for row, error in outcomes:
            if isinstance(error, TooLargeForServer) and await self._buried(row, error):
                await self.outbox.remove([row])
            elif error is not None:
                failed.setdefault(error, []).append(row)
        await self._try_later(failed)

    async def _buried(self, row: OutboxRow, refusal: TooLargeForServer) -> bool:
        is_readable = decode_or_none(row.outgoing.body) is not None
        return is_readable and await self.bury(row.outgoing, refusal)

    async def _try_later(self, failed: dict[AqworkerError, list[OutboxRow]]) -> None:
        """A queue that refuses its tasks holds up no other. An outage is raised."""
        outages = [error for error in failed if isinstance(error, BrokerUnavailable)]
        await self.outbox.postpone([row for error in outages for row in failed.pop(error)], _TURN)
        await self.outbox.postpone([row for rows in failed.values() for row in rows], _REFUSED_WAIT)
        for why in set(map(str, failed)):
            logger.error("tasks stay in the outbox until this is put right: %s", why)
        raise_first(outages)
