"""Doing what a reminder in the store says, once it is due. Every part is safe to repeat."""

import contextlib
import time

from aqworker.client import following, letter_notes
from aqworker.client.entries import UNFINISHED_TTL, Holder
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.journals import Woken
from aqworker.durable import chain_signals, reminders
from aqworker.errors import TooLargeForServer
from aqworker.formats import lineage
from aqworker.formats.journal import job_name
from aqworker.formats.records import has_failed
from aqworker.formats.reminders import Recipient, decode_reminder
from aqworker.workflows.generations import Generations


class Reminded:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._backend = backend
        self._store = backend.store
        self._journals = backend.store.journals
        self._generations = Generations(backend.store, settings)

    async def carry_out(self, due: Woken) -> None:
        reminder = decode_reminder(due.payload)
        recipient = reminder.recipient
        if reminder.signal is not None:
            with contextlib.suppress(TooLargeForServer):  # as its sender was told
                await chain_signals.deliver(self._backend, recipient, reminder.signal)
        elif await self._has_signals(recipient):
            if (until := await self._may_go_on(recipient)) is not None:
                recipient.recorded_until = until
                return await reminders.put_off(self._journals, reminder)
            await self._delete_signals(recipient)
        return await self._journals.dismiss([due])

    async def _has_signals(self, recipient: Recipient) -> bool:
        """A journal that a run has opened ends with its job."""
        if recipient.is_chain:
            return await chain_signals.is_in_use(self._journals, recipient.id)
        head = await self._journals.head(job_name(recipient))
        return head is not None and not head.job

    async def _delete_signals(self, recipient: Recipient) -> None:
        if recipient.is_chain:
            await chain_signals.delete(self._journals, recipient.id)
        else:
            await chain_signals.delete_journal(self._journals, job_name(recipient))

    async def _may_go_on(self, recipient: Recipient) -> float | None:
        """Return its new `recorded_until`, or None if it has ended and cannot be resumed."""
        id = await self._current_id(recipient)
        time_left = await self._store.time_left(id)  # first, or it could be a final record's
        record = await following.read(self._store, id)
        if record is not None and record.token == recipient.token:
            if not record.state.final:
                return reminders.recorded_until(time_left)
            # A chain's last step records its failure before it lists itself as failed.
            return reminders.recorded_until(UNFINISHED_TTL) if has_failed(record) else None
        # In this order, since a resumption gives a chain its new id before it takes the letters.
        if await self._has_dead_letter(recipient) or await self._current_id(recipient) != id:
            return reminders.recorded_until(UNFINISHED_TTL)  # as a resumed job's record would last
        is_forgotten = await following.has_ended(self._store, Holder(id, recipient.token))
        if is_forgotten or time.time() < recipient.recorded_until:
            return None
        return recipient.recorded_until  # a task can wait in a queue for longer than its record

    async def _current_id(self, recipient: Recipient) -> str:
        generation = await self._generations.read(recipient.id) if recipient.is_chain else None
        if generation is None:
            return recipient.id
        return lineage.with_generation(recipient.id, generation.number)

    async def _has_dead_letter(self, recipient: Recipient) -> bool:
        if not recipient.is_chain:
            return await letter_notes.read(self._store, recipient.id, recipient.token) is not None
        for step in await self._generations.failed_steps(recipient.id):
            if (note := await letter_notes.read(self._store, step, "")) and not note.successor:
                return True
        return False
