"""Sending a signal to a job."""

import contextlib
import time
from collections.abc import Awaitable, Callable

from msgspec import Raw

from aqworker.client import following
from aqworker.client.entries import Holder
from aqworker.client.journal_endings import UNFINISHED_JOURNAL_TTL
from aqworker.client.tracking import Tracker
from aqworker.config import names
from aqworker.config.settings import Settings
from aqworker.drivers.journals import EncodedEntry, PostResult, PostTerms
from aqworker.drivers.store import Store
from aqworker.durable import chain_signals, reminders, waking
from aqworker.errors import AqworkerError, ResultUnavailable, SignalRefused, read
from aqworker.formats import lineage
from aqworker.formats.codec import encode_value
from aqworker.formats.journal import VERSION, JournalEntry, Kind, key_of
from aqworker.formats.message import encode, new_id
from aqworker.formats.records import JobState, Record
from aqworker.formats.reminders import ChainSignal, Recipient
from aqworker.runtime.timing import Backoff

Continuation = Callable[[Store, Settings, str, str | None], Awaitable[Holder | None]]
"""Finds the newest job that has resumed the job with an id and a token."""

_ENTRIES_PER_STEP = 3


async def send(job: Tracker, name: str, value: object, continuation: Continuation) -> None:
    """Post a signal to a job's journal, which need not have been opened yet."""
    name, settings = read("a signal's name", names.name, name), job.client.settings
    raw = encode_value(f"the signal {name!r}", value, settings.max_message_size)
    job.client.require_store("signal()")
    try:
        record = await _recipient(job, continuation)
    except ResultUnavailable as error:
        raise _refusal(name, str(error)) from None
    if record.state.final:
        raise _refusal(name, f"job {record.id!r} has ended in {record.state}")
    entry = JournalEntry(v=VERSION, kind=Kind.SIGNAL, name=name, at=time.time(), value=raw)
    backend, line = job.backend(), EncodedEntry(new_id(), encode(entry))
    time_left = await backend.store.time_left(record.id)
    ttl = max(UNFINISHED_JOURNAL_TTL, time_left)
    limits = (_ENTRIES_PER_STEP + 1) * settings.journal_max_steps, settings.journal_max_bytes
    terms = PostTerms(ttl, *limits)
    # A job with a chosen id may be in the outbox, and the stored record that of an earlier job.
    until = reminders.recorded_until(0 if record.token and backend.outbox else time_left)
    if record.is_chain:
        chain = Recipient(lineage.origin(record.id), is_chain=True, recorded_until=until)
        signal = ChainSignal(name, line.id, Raw(line.body), ttl, *limits)
        posted = await chain_signals.send(backend, chain, signal)
    else:
        posted = await waking.post(backend, key_of(record), line, terms)
        if posted is PostResult.STORED and not record.journal:  # the job may never open one
            recipient = Recipient(record.id, record.token, recorded_until=until)
            with contextlib.suppress(AqworkerError):  # the journal then expires instead
                await reminders.clean_up_later(backend.store.journals, recipient, entry.at)
    if posted is PostResult.ENDED:
        raise _refusal(name, f"job {record.id!r} has ended")
    if posted is PostResult.FULL:
        raise _refusal(
            name,
            f"the journal of job {record.id!r} is full. It may have {terms.max_entries:,} entries "
            f"(from the journal_max_steps setting) and {terms.max_bytes:,} bytes "
            "(the journal_max_bytes setting)",
        )


async def _recipient(job: Tracker, continuation: Continuation) -> Record:
    job.require_tracked()
    record = await _settled_record(job)
    if record is None or record.state in (JobState.FAILURE, JobState.REVOKED):
        store, token = job.backend().store, record.token if record else job.token
        if later := await continuation(store, job.client.settings, job.id, token):
            return await following.read(store, later.id) or job.require(record)
    return job.require(record)


async def _settled_record(job: Tracker) -> Record | None:
    """Wait until it is known which job the handle stands for."""
    give_up = time.monotonic() + job.client.settings.broker_connection_timeout
    async for _ in Backoff():
        record = await job.read()
        if record is None or not await _may_give_way(job, record):
            break
        if time.monotonic() > give_up:
            raise ResultUnavailable(
                f"job {job.id!r} has a unique key and is still in the outbox, so another job may "
                "yet take its place. Check that a worker with outbox_url is running"
            )
    return record


async def _may_give_way(job: Tracker, record: Record) -> bool:
    """A job from a transaction claims its unique key only when it leaves the outbox."""
    if record.unique is None or record.state.final or job.backend().outbox is None:
        return False
    stored = await following.read(job.backend().store, record.id)
    return stored is None or stored.token != record.token or stored.same_as is not None


def _refusal(name: str, reason: str) -> SignalRefused:
    return SignalRefused(f"the signal {name!r} was not sent, because {reason}")
