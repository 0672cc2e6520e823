"""The relay, which every worker runs: take rows, publish them, and only then delete them."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from msgspec.structs import replace

from aqworker.client.copies import new_copy_number, note_sole_copies
from aqworker.client.prepare import PreparedJob, prepare_job
from aqworker.client.refusals import is_outage, publish_each
from aqworker.client.staged_jobs import move_entries
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Outgoing
from aqworker.drivers.outbox import Outbox, OutboxRow, RowSource
from aqworker.errors import AqworkerError, TooLargeForServer
from aqworker.formats.message import decode_or_none, encode
from aqworker.runtime.outages import Outages
from aqworker.runtime.timing import spawn, stop, wait_for_event
from aqworker.worker.relay import keyed
from aqworker.worker.relay.claims import Next, decide, is_debounced

logger = logging.getLogger("aqworker")

_POLL = 0.1
"""A commit sends no notice, since notices would make the application's commits queue up."""
_TURN = 2.5
"""How long rows are kept from other relays, unless the turn is renewed."""
_TURN_WITHOUT_STORE = 60.0
"""Nothing would recognise a second copy, so a blocked event loop is given far longer."""
_CLAIM_WAIT = 0.5
_OUTAGE_WAIT = 1.0
_REFUSAL_WAIT = 5.0
_REMINDER_INTERVAL = 30.0


class _Copy(NamedTuple):
    row: OutboxRow
    job: PreparedJob | None
    """None if the message cannot be read. It is published as it is, and becomes a dead letter."""

    @property
    def is_keyed(self) -> bool:
        return self.job is not None and self.job.message.keys is not None


@dataclass
class Relay:
    outbox: RowSource
    backend: Backend
    settings: Settings
    bury: Callable[[Outgoing, TooLargeForServer], Awaitable[bool]]

    def __post_init__(self) -> None:
        self.problem: str | None = None
        """What is wrong with the outbox that an operator must put right."""
        self._turn = _TURN if self.backend.store.keeps_records else _TURN_WITHOUT_STORE
        # Its own, because a worker can run tasks while the outbox's database is down.
        self._outages = Outages(lambda _: True, self.backend.connect_all)
        self._reported_at = -math.inf
        self._stopping = asyncio.Event()
        self._idle = asyncio.Event()

    async def run(self) -> NoReturn:
        """Nothing that is wrong with the outbox stops the worker, which has other tasks to run."""
        while True:
            try:
                has_relayed = await self._outages.retry_until_available(self.relay_page)
            except AqworkerError as error:
                self.problem = f"the outbox cannot be relayed: {error}"
                self._report(error)
                await asyncio.sleep(_REFUSAL_WAIT)
            else:
                self.problem = None
                await asyncio.sleep(0 if has_relayed else _POLL)

    async def finish(self) -> None:
        """Take no more rows, and wait for those that were taken, which would be published twice."""
        self._stopping.set()
        await wait_for_event(self._idle, self.settings.broker_connection_timeout)

    async def relay_page(self) -> bool:
        """Say whether there was anything to relay."""
        if self._stopping.is_set():
            return False
        self._idle.clear()
        renewing = None
        try:
            if rows := await self.outbox.take(self._turn):
                renewing = spawn(self._renew_turn(rows))
                await self._relay(rows)
        finally:
            await stop(renewing)
            self._idle.set()
        return bool(rows)

    async def _renew_turn(self, rows: Sequence[OutboxRow]) -> NoReturn:
        """Or other relays would publish the rows again just when the broker is slow."""
        while True:
            await asyncio.sleep(self._turn / 2)
            with contextlib.suppress(AqworkerError):
                await self.outbox.postpone(rows, self._turn)

    async def _relay(self, rows: Sequence[OutboxRow]) -> None:
        store, began = self.backend.store, time.monotonic()
        if isinstance(self.outbox, Outbox):  # no other source holds workflows
            await move_entries(self.outbox, rows, store)
        nexts = await self._decide(list(map(self._copy, rows)))
        ready = nexts[Next.PUBLISH]
        await store.write_in_batches([job.pending for _, job in ready if job and job.pending])
        await self.outbox.postpone([row for row, _ in nexts[Next.WAIT]], _CLAIM_WAIT)
        await self.outbox.remove([row for row, _ in nexts[Next.DROP]])
        if plain := [copy for copy in ready if not copy.is_keyed]:
            batch = [row.outgoing for row, _ in plain]
            await self._conclude(plain, await publish_each(self.backend.broker, batch))
        if waiting := [copy for copy in ready if copy.is_keyed]:
            await self._put(waiting, is_late=time.monotonic() - began > self._turn)

    def _copy(self, row: OutboxRow) -> _Copy:
        """The job's message has a copy number if this relay is the one to give it one."""
        if (message := decode_or_none(row.outgoing.body)) is None:
            return _Copy(row, None)
        message.copy = 0 if message.copy else new_copy_number()
        if message.copy and not is_debounced(message):
            row = replace(row, outgoing=replace(row.outgoing, body=encode(message)))
        keeps_records = self.backend.store.keeps_records
        job = prepare_job(message, row.outgoing, self.settings, keeps_records)
        return _Copy(row, job)

    async def _decide(self, copies: Sequence[_Copy]) -> dict[Next, list[_Copy]]:
        jobs = {row.receipt: job for row, job in copies if job}
        decided = await decide(jobs, self.backend.store, self.settings.result_expires)
        nexts: dict[Next, list[_Copy]] = {each: [] for each in Next}
        for copy in copies:
            nexts[decided.get(copy.row.receipt, Next.PUBLISH)].append(copy)
        return nexts

    async def _put(self, copies: Sequence[_Copy], is_late: bool) -> None:
        """If this relay `is_late`, another may have relayed these rows, and later ones too."""
        store, jobs = self.backend.store, {row.receipt: job for row, job in copies if job}
        if is_late:
            jobs = await keyed.without_arrived(jobs, store)
            copies = [copy for copy in copies if copy.row.receipt in jobs]
        repeats = {job.message.id for row, job in copies if job and (row.is_repeat or is_late)}
        errors = await keyed.put(list(jobs.values()), repeats, store, self.settings.result_expires)
        await self._conclude(copies, errors)

    async def _conclude(
        self, copies: Sequence[_Copy], errors: Sequence[AqworkerError | None]
    ) -> None:
        outcomes = list(zip(copies, errors, strict=True))
        sent = [copy for copy, error in outcomes if error is None]
        sole = await self.outbox.remove([row for row, _ in sent])
        messages = [
            job.message for row, job in sent if job and job.message.copy and row.receipt in sole
        ]
        await note_sole_copies(self.backend.store, messages)
        await self._handle_failures([(copy, error) for copy, error in outcomes if error])

    async def _handle_failures(self, failed: Sequence[tuple[_Copy, AqworkerError]]) -> None:
        """A queue that refuses its tasks holds up no other. An outage is raised."""
        kept, causes = [], []
        for (row, job), error in failed:
            is_buried = False
            if job is not None and isinstance(error, TooLargeForServer):
                is_buried = await self.bury(row.outgoing, error)
            if is_buried:
                await self.outbox.remove([row])
            else:
                kept.append(row)
                causes.append(error)
        outage = next(filter(is_outage, causes), None)
        await self.outbox.postpone(kept, _OUTAGE_WAIT if outage else _REFUSAL_WAIT)
        if outage:
            raise outage
        if causes:
            self._report(causes[0])

    def _report(self, error: AqworkerError) -> None:
        if time.monotonic() - self._reported_at > _REMINDER_INTERVAL:
            self._reported_at = time.monotonic()
            logger.error("tasks stay in the outbox until this is put right: %s", error)
