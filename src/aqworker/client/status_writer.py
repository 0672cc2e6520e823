"""Writing down what happens to jobs, in the store and to senders who have none."""

from collections.abc import Sequence

from msgspec import Struct

from aqworker.client import entries, following
from aqworker.client.entries import UNFINISHED_TTL, Holder
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.formats import revocations
from aqworker.formats.records import JobState, Record


class StatusUpdate(Struct, frozen=True, gc=False):
    record: Record
    reply_to: str | None = None
    delay: float = 0
    others_wait: bool = False
    """Whether further messages of this job, which is a workflow, may still be queued."""


class StatusWriter:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._broker = backend.broker
        self._store = backend.store
        self._result_expires = settings.result_expires
        self._revoke_expires = settings.worker_revoke_expires

    async def write(self, updates: Sequence[StatusUpdate]) -> None:
        rows = [entries.of_record(u.record, self._result_expires, u.delay) for u in updates]
        # A unique key comes free first, so whoever sees its job end can use the key again.
        keys = [
            entries.of_unique_key(update.record, update.delay)
            for update in updates
            if update.record.unique and not await self._has_begun_unique_for(update.record)
        ]
        if keys and not self._store.writes_in_order:
            await self._store.write(keys)
        if rows:
            await self._store.write([*keys, *rows])
        if revoked := [update for update in updates if update.record.state is JobState.REVOKED]:
            await self._let_lapse(revoked)
        replies = [
            (update.reply_to, entry.body)
            for update, entry in zip(updates, rows, strict=True)
            if update.reply_to
        ]
        if replies:
            await self._broker.broadcast(replies)

    async def _has_begun_unique_for(self, record: Record) -> bool:
        """A revoked job ends again when a worker meets its message, which may be days later."""
        if not (record.unique_for and record.state is JobState.REVOKED):
            return False
        return await following.has_ended(self._store, Holder(record.id, record.token))

    async def _let_lapse(self, revoked: Sequence[StatusUpdate]) -> None:
        """Shorten the life of a revocation and its record once no message of the job is queued."""
        met = [update.record for update in revoked if not update.others_wait]
        waiting = [update.record for update in revoked if update.others_wait]
        for records, within in ((met, self._revoke_expires), (waiting, UNFINISHED_TTL)):
            if keys := [revocations.of_job(record.id, record.token) for record in records]:
                await self._store.let_lapse(keys, within)
        alone = [
            (record.token, record.id) for record in met if not (record.cohort or record.unique_for)
        ]
        if alone:
            await self._store.expire(alone, self._result_expires)
