"""Listing the ended jobs and the dead letters that the first release stored, with no history.

Whoever lists jobs does a little of the work, and notes in the store how far it has come. Each step
is safe to repeat, so there is no lock. Unfinished jobs are left out, as the broker can list them.
"""

import contextlib
import time
from collections.abc import Collection, Hashable, Sequence

import msgspec
from msgspec import field

from aqworker.client import entries, following, listings
from aqworker.config import units
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.history import INDEX_OF, Mark, position_of
from aqworker.drivers.store import Entry, Space
from aqworker.errors import AqworkerError, BrokerUnavailable, ResultUnavailable
from aqworker.formats.journal import job_name
from aqworker.formats.letters import record_of_letter
from aqworker.formats.message import Versioned, decoder, encode
from aqworker.formats.records import ENQUEUED_STEP, Record
from aqworker.runtime.timing import together

VERSION = 1

_ID = "first release"
_KEPT_FOR = 365 * units.DAY
_GLANCE = 0.05
"""The most seconds spent at a time on a store in which nothing old has turned up."""
_IMPORTED_STEP = ENQUEUED_STEP
"""The step of a record that was made from a dead letter. A worker's records have later steps."""


class _Progress(Versioned, kw_only=True, omit_defaults=True):
    began: float
    cursor: str | None = ""
    """How far the store's records have been read. None once they all have."""
    queues: set[str] = field(default_factory=set)
    """The queues whose dead letters have all been read."""
    receipts: dict[str, bytes] = field(default_factory=dict)
    """For other queues, the last dead letter that was read, in MessagePack."""
    found: int = 0


_decode = decoder(_Progress, VERSION, "the progress of listing old jobs")


async def backfill(
    backend: Backend, settings: Settings, queues: Collection[str], seconds: float
) -> list[str]:
    """Go on with the work for about that long. Return sentences on what is not listed yet."""
    store = backend.store
    if not (store.keeps_records and settings.history):
        return []
    saved = await store.read(_ID, Space.BACKFILL)
    progress = _decode(saved) if saved else _Progress(v=VERSION, began=time.time())
    notes = await _Backfill(backend, settings, progress, time.monotonic() + seconds).run(queues)
    if (body := encode(progress)) != saved:
        with contextlib.suppress(AqworkerError):  # a monitor may have no right to write
            await store.write([Entry(_ID, "", 0, False, _KEPT_FOR, body, space=Space.BACKFILL)])
    return notes


class _Backfill:
    def __init__(
        self, backend: Backend, settings: Settings, progress: _Progress, deadline: float
    ) -> None:
        self._broker, self._store = backend.broker, backend.store
        self._settings = settings
        self._progress = progress
        self._deadline = deadline

    async def run(self, queues: Collection[str]) -> list[str]:
        progress, notes = self._progress, []
        try:
            for queue in sorted(set(queues) - progress.queues):
                if not await self._read_letters(queue):
                    break
        except AqworkerError as error:
            notes.append(f"Dead letters from before the upgrade may be missing: {error}.")
        try:
            await self._read_records()
        except BrokerUnavailable:
            raise
        except AqworkerError as error:  # Redis may withhold SCAN
            if time.time() < progress.began + self._settings.result_expires:
                notes.append(
                    "If this store was used by release 0.1, the jobs that ended then without a "
                    f"dead letter are not listed: {str(error).rstrip('.')}."
                )
            else:
                progress.cursor = None  # they have expired
        is_done = progress.cursor is None and progress.queues.issuperset(queues)
        if progress.found and not (is_done or notes):
            notes.append("Jobs from before the upgrade are still being added. Look again for more.")
        return notes

    async def _read_letters(self, queue: str) -> bool:
        """Return whether there is time left."""
        progress, start = self._progress, self._progress.receipts.get(queue)
        reading = self._broker.dead(queue, start and msgspec.msgpack.decode(start))
        async with contextlib.aclosing(reading) as pages:
            async for letters, *_ in pages:
                read = (record_of_letter(each.letter, queue, _IMPORTED_STEP) for each in letters)
                jobs = list(filter(None, read))
                copies = await self._copies_of(jobs)
                if jobs and all(copy and copy.step != _IMPORTED_STEP for copy in copies):
                    break  # these are from this release, and so are all that follow
                missing = [job for job, copy in zip(jobs, copies, strict=True) if copy is None]
                # A broker that always reads from the start must get further each time.
                if await self._import(missing) and time.monotonic() > self._deadline:
                    self._note_receipt(queue, letters[-1].receipt)
                    return False
        progress.queues.add(queue)
        progress.receipts.pop(queue, None)
        return time.monotonic() < self._deadline

    def _note_receipt(self, queue: str, receipt: Hashable) -> None:
        if type(receipt) in (int, str, bytes):
            self._progress.receipts[queue] = msgspec.msgpack.encode(receipt)

    async def _import(self, jobs: Sequence[Record]) -> bool:
        """Return whether any of the jobs was added. One that has been forgotten is not."""
        bodies = await together([self._store.read(job.id) for job in jobs])
        rows, outdone, now = [], [], time.time()
        for job, body in zip(jobs, bodies, strict=True):
            ttl = job.at + self._settings.dead_letter_expires - now
            if ttl > 0 and body != following.tombstone(job.state, job.token):
                rows.append(entries.of_failed(job, ttl))
                if (own := _old_record(job.id, body)) and own.token == job.token:
                    outdone.append(Mark(position_of(own), INDEX_OF[own.state], own.id))
        await self._store.write_in_batches(rows)
        await self._store.history.drop(outdone)
        self._progress.found += len(rows)
        return bool(rows)

    async def _read_records(self) -> None:
        progress, store, began = self._progress, self._store, time.monotonic()
        while progress.cursor is not None:
            ids, cursor = await store.history.unlisted(progress.cursor)
            bodies = await together([store.read(id) for id in ids])
            old = list(filter(None, map(_old_record, ids, bodies)))
            failed = [record for record in old if record.failure]
            copied = set(map(job_name, filter(None, await self._copies_of(failed))))
            if old := [record for record in old if job_name(record) not in copied]:
                ttl = max(entries.final_ttl(each, self._settings.result_expires) for each in old)
                await store.history.add(list(map(listings.of_record, old)), ttl)
            progress.cursor = cursor or None
            progress.found += sum(record.step > 0 for record in old)  # a chain's end may be new
            if time.monotonic() > (self._deadline if progress.found else began + _GLANCE):
                break

    async def _copies_of(self, jobs: Sequence[Record]) -> list[Record | None]:
        bodies = await together([self._store.read(job_name(job), Space.FAILED) for job in jobs])
        return [following.record_in(job.id, body) for job, body in zip(jobs, bodies, strict=True)]


def _old_record(id: str, body: bytes | None) -> Record | None:
    """Return the record, if it is final and says nothing of when its job was enqueued."""
    with contextlib.suppress(ResultUnavailable):
        if (record := following.record_in(id, body)) and record.state.final and not record.sent:
            return record
    return None
