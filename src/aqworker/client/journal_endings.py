"""What a job's final record means for its journal, and for the work that the job has sent."""

from collections.abc import Iterable

from aqworker.client import due_times, entries
from aqworker.config import units
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.journals import Journals
from aqworker.formats import revocations
from aqworker.formats.journal import Kind, decode_entry, job_name
from aqworker.formats.message import Undecodable
from aqworker.formats.records import REVOKED, Record, has_failed
from aqworker.runtime.timing import together

UNFINISHED_JOURNAL_TTL = 366 * units.DAY
"""How long the journal of an unfinished job lasts, from when it was last opened or is due."""

_MARGIN = units.DAY
"""The dead letter is stored after the journal has ended, and must not outlive it."""


async def end_journals(backend: Backend, settings: Settings, records: Iterable[Record]) -> None:
    """Call this once the records are stored. A run that finds its journal ended writes none."""
    ended = [record for record in records if record.journal and record.state.final]
    await together([_end(backend, settings, record) for record in ended])


async def keep_work_revoked(backend: Backend, journal: str) -> None:
    """Make a job's revocation last for as long as work that it has sent may wait in a queue."""
    if await _has_unfinished_work(backend.store.journals, journal):
        await due_times.keep_revoked(backend.store, [revocations.of_work(journal)])


async def _end(backend: Backend, settings: Settings, record: Record) -> None:
    if record.failure == REVOKED:
        await keep_work_revoked(backend, record.journal)
    ttl = entries.final_ttl(record, settings.result_expires)
    if has_dead_letter := has_failed(record):
        ttl = max(ttl, settings.dead_letter_expires + _MARGIN)
    await backend.store.journals.end(record.journal, job_name(record), ttl, has_dead_letter)


async def _has_unfinished_work(journals: Journals, key: str) -> bool:
    """Work that has failed counts too, since the other members of a group go on."""
    sent, succeeded, position = set[str](), set[str](), 0
    while page := await journals.entries(key, position):
        position += len(page)
        try:
            found = list(map(decode_entry, page))
        except Undecodable:
            return True
        sent.update(entry.name for entry in found if entry.kind is Kind.SENT)
        succeeded.update(entry.name for entry in found if entry.kind is Kind.SUCCEEDED)
    return not sent <= succeeded
