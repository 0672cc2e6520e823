"""What the store knows of a job's dead letter: where it is, and which job has replayed it.

A note outlasts its letter, and so the job's record too.
"""

import time

from msgspec.structs import replace

from aqworker.client.journal_endings import UNFINISHED_JOURNAL_TTL
from aqworker.config import units
from aqworker.drivers.store import Entry, Space, Store
from aqworker.formats.message import Message, Versioned, decoder, encode
from aqworker.formats.records import Record

VERSION = 1


class LetterNote(Versioned, kw_only=True, omit_defaults=True):
    id: str
    token: str = ""
    queue: str
    at: float
    journal: str = ""
    """The key of the job's journal, which a letter of the job's first turn lacks."""
    workflow: str | None = None
    successor: str = ""
    """The id of the job that continues this one, once the broker has that."""


_decode = decoder(LetterNote, VERSION, "a note of a dead letter")


def of_record(record: Record, queue: str) -> LetterNote:
    return LetterNote(
        v=VERSION,
        id=record.id,
        token=record.token,
        queue=queue,
        at=time.time(),
        journal=record.journal,
        workflow=record.workflow,
    )


def of_replay(old: Message, new: Message, queue: str, letter_expires: float) -> list[Entry]:
    """A signal, or a later failure of the job's workflow, may look for the successor much later."""
    note = LetterNote(
        v=VERSION,
        id=old.id,
        token=old.token,
        queue=queue,
        at=time.time(),
        journal=new.journal,
        workflow=old.workflow,
        successor=new.id,
    )
    is_lasting = old.token or old.flows or new.journal
    return entries(note, letter_expires + (UNFINISHED_JOURNAL_TTL if is_lasting else 0))


def entries(note: LetterNote, kept_for: float) -> list[Entry]:
    """A note is also kept for whoever has a chosen id, but not the token."""
    step, ttl = int(bool(note.successor)), kept_for + units.DAY
    entry = Entry(
        _name(note.id, note.token), "", step, False, ttl, encode(note), space=Space.LETTER
    )
    if not note.token:
        return [entry]
    return [entry, replace(entry, id=_name(note.id, None), step=0)]


async def read(store: Store, id: str, token: str | None) -> LetterNote | None:
    """With no token, find the last job with this id that failed or was resumed."""
    body = await store.read(_name(id, token), Space.LETTER)
    if token is None:
        return await read(store, id, _decode(body).token if body else "")
    return _decode(body) if body else None


def _name(id: str, token: str | None) -> str:
    return f"{'*' if token is None else token}:{id}"
