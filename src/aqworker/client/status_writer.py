"""Writing down what happens to jobs, in the store and to senders who have none."""

import contextlib
from collections.abc import Sequence

from msgspec import Struct

from aqworker.client import due_times, entries, following, letter_notes, outlines
from aqworker.client.entries import Holder
from aqworker.client.journal_endings import end_journals
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.optional_writes import unless_refused
from aqworker.drivers.store import Entry, Store
from aqworker.errors import ResultUnavailable
from aqworker.formats import revocations
from aqworker.formats.message import Message
from aqworker.formats.records import JobState, Record, record_of

_REVOKED = JobState.REVOKED


class StatusUpdate(Struct, frozen=True, gc=False):
    record: Record
    reply_to: str | None = None
    delay: float = 0
    others_wait: bool = False
    """Whether further messages of this job, which is a workflow, may still be queued."""
    buried_in: str | None = None
    """The queue that is about to get the job's dead letter."""
    letter_only: bool = False
    """Whether the job has no record, so that only its history tells of its dead letter."""


async def read_record(store: Store, message: Message) -> Record | None:
    """Return the record of a message's own job, for a worker that may have met the job before."""
    body = await store.read(message.id)
    # If a forgotten result has yet to be passed on, only another run can supply it.
    is_passed_on = message.next or message.foreign
    if body == following.tombstone(JobState.SUCCESS, message.token) and not is_passed_on:
        return record_of(message, JobState.SUCCESS)
    with contextlib.suppress(ResultUnavailable):
        if (record := following.record_in(message.id, body)) and record.token == message.token:
            return record
    return None


class StatusWriter:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._backend = backend
        self._settings = settings
        self._broker = backend.broker
        self._store = backend.store
        self._result_expires = settings.result_expires
        self._history = settings.history
        self._revoke_expires = settings.worker_revoke_expires

    async def write(self, updates: Sequence[StatusUpdate]) -> None:
        keys = []
        if buried := [update for update in updates if update.buried_in]:
            # Whoever sees a job fail can resume it, and finds it among the failures.
            keys = [entry for u in buried if not u.letter_only for entry in self._of_letter(u)]
            updates = [update for update in updates if not update.letter_only]
            await self._keep_for_operators(buried)
        expires, history = self._result_expires, self._history
        rows = [entries.of_record(u.record, expires, u.delay, history) for u in updates]
        if buried and history:
            pairs = zip(updates, rows, strict=True)
            rows = [entries.without_listing(row) if u.buried_in else row for u, row in pairs]
        # A unique key comes free first, so whoever sees its job end can use the key again.
        keys += [
            entries.of_unique_key(update.record, update.delay)
            for update in updates
            if update.record.unique and not await self._has_begun_unique_for(update.record)
        ]
        if keys and not self._store.writes_in_order:
            await self._store.write(keys)
            keys = []
        if keys or rows:
            await self._store.write([*keys, *rows])
        if durable := [update.record for update in updates if update.record.journal]:
            await end_journals(self._backend, self._settings, durable)
        if revoked := [update for update in updates if update.record.state is _REVOKED]:
            await self._let_lapse(revoked)
        if replies := [(u.reply_to, rows[at].body) for at, u in enumerate(updates) if u.reply_to]:
            await self._broker.broadcast(replies)

    async def _keep_for_operators(self, buried: Sequence[StatusUpdate]) -> None:
        """Keep the outlines of these jobs' workflows, and list the jobs that have no record."""
        if workflows := {update.record.workflow for update in buried if update.record.workflow}:
            lifetime = self._settings.dead_letter_expires
            await outlines.keep_for_letters(self._store, workflows, lifetime)
        if listed := [entry for u in buried if u.letter_only for entry in self._of_letter(u)]:
            await unless_refused(self._store.write(listed))

    def _of_letter(self, buried: StatusUpdate) -> list[Entry]:
        """Return what the store keeps for as long as a job's dead letter."""
        assert buried.buried_in is not None
        record, lifetime, kept = buried.record, self._settings.dead_letter_expires, []
        if not buried.letter_only or (self._history and record.token):
            kept += letter_notes.entries(letter_notes.of_record(record, buried.buried_in), lifetime)
        if self._history and self._store.keeps_records:
            of_record = 0 if buried.letter_only else entries.final_ttl(record, self._result_expires)
            kept.append(entries.of_failed(record, max(lifetime, of_record)))
        return kept

    async def _has_begun_unique_for(self, record: Record) -> bool:
        """A revoked job ends again when a worker meets its message, which may be days later."""
        if not (record.unique_for and record.state is JobState.REVOKED):
            return False
        return await following.has_ended(self._store, Holder(record.id, record.token))

    async def _let_lapse(self, revoked: Sequence[StatusUpdate]) -> None:
        """Shorten the life of a revocation and its record once no message of the job is queued."""
        met = [update.record for update in revoked if not update.others_wait]
        if keys := [revocations.of_job(record.id, record.token) for record in met]:
            await self._store.let_lapse(keys, self._revoke_expires)
        for record in (update.record for update in revoked if update.others_wait):
            key = revocations.of_job(record.id, record.token)
            await self._store.let_lapse([key], await due_times.lifetime(self._store, key))
        alone = [
            (record.token, record.id) for record in met if not (record.cohort or record.unique_for)
        ]
        if alone:
            await self._store.expire(alone, self._result_expires)
