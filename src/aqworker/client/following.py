"""Reading, following and forgetting a job's record."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import NamedTuple

from aqworker.client.entries import Holder
from aqworker.client.result_channel import Mailbox
from aqworker.drivers.backend import Backend
from aqworker.drivers.history import Index, Mark, position_of
from aqworker.drivers.outbox import Name
from aqworker.drivers.store import Space, Store
from aqworker.errors import AqworkerError, BrokerUnavailable, ResultUnavailable
from aqworker.formats.journal import job_name
from aqworker.formats.message import Undecodable
from aqworker.formats.records import JobState, Record, decode_record
from aqworker.runtime.batching import in_batches
from aqworker.runtime.timing import Backoff, together, wait_for_event

RECHECK_INTERVAL = 10.0
"""A record that expires or is flushed away sends no notice."""

_READ = b""
_TOMBSTONE = b"forgotten "


class KnownJob(NamedTuple):
    id: str
    token: str | None = None
    eta: float | None = None
    mailbox: Mailbox | None = None


class _Notices:
    def __init__(self) -> None:
        self._waiting: deque[bytes] = deque(maxlen=64)  # a slow reader skips old progress
        self._arrived = asyncio.Event()

    def on_listening(self) -> None:
        self.on_message(_READ)

    def on_message(self, body: bytes) -> None:
        self._waiting.append(body)
        self._arrived.set()

    def on_lost(self, error: AqworkerError) -> None:
        if _READ not in self._waiting:
            self.on_message(_READ)

    async def next(self) -> bytes:
        if not self._waiting:
            self._arrived.clear()
            await wait_for_event(self._arrived, RECHECK_INTERVAL)
        return self._waiting.popleft() if self._waiting else _READ


async def read(store: Store, id: str) -> Record | None:
    return record_in(id, await store.read(id))


async def look_up(backend: Backend, id: str, token: str | None = None) -> Record | None:
    """Like `read`, and it also finds a job that is still in the outbox.

    Without a token, it prefers an unfinished job to an earlier one that had the same id.
    """
    store, outbox = backend.store, backend.outbox
    stored = await read(store, id)
    if outbox is None or not store.keeps_records or (stored and _is_latest(stored, token)):
        return stored
    try:
        staged = [_decode(id, body) for body in await outbox.find(Name(Space.JOB, id))]
    except BrokerUnavailable:
        if stored is None or token is not None:
            raise
        return stored
    for record in staged:
        if token in (None, record.token) and not await has_ended(store, Holder(id, record.token)):
            return record
    return await read(store, id)  # a relay may have moved it there meanwhile


def _is_latest(stored: Record, token: str | None) -> bool:
    if token is not None:
        return stored.token == token
    return not (stored.token and stored.state.final)  # only a chosen id is used again


async def has_ended(store: Store, job: Holder) -> bool:
    """Whether the store has a job's final record, or has forgotten it."""
    if (body := await store.read(job.id)) and body.startswith(_TOMBSTONE):
        return body.endswith(f" {job.token}".encode())
    record = record_in(job.id, body)
    return record is not None and record.token == job.token and record.state.final


def record_in(id: str, body: bytes | None) -> Record | None:
    return None if body is None or body.startswith(_TOMBSTONE) else _decode(id, body)


def tombstone(state: JobState, token: str) -> bytes:
    """Return what takes the place of a forgotten record, until that would have expired.

    With no entry at all, a late write would bring the record back, and a redelivery the job.
    """
    return _TOMBSTONE + f"{state} {token}".encode()


async def forget(store: Store, ended: Sequence[Record]) -> None:
    for batch in in_batches(ended):
        await store.overwrite(
            [(job.token, job.id, tombstone(job.state, job.token)) for job in batch]
        )
        await _forget_history(store, batch)
    # Only now, so that a reader who finds no more items also finds that the job is forgotten.
    durable = [each for each in ended if each.journal]
    await together([store.journals.forget_items(job.journal, job_name(job)) for job in durable])


async def _forget_history(store: Store, ended: Sequence[Record]) -> None:
    """Delete the arguments, errors and search texts that are kept beside these records."""
    failed = [each for each in ended if each.failure]
    large = [job_name(each) for each in ended if each.args_size or each.failure]
    await store.expire_beside(Space.ARGUMENTS, large, 0)
    await store.expire_beside(Space.FAILED, list(map(job_name, failed)), 0)
    await store.history.drop(
        [
            Mark(position_of(each), Index.FAILED, key)
            for each in failed
            for key in (each.id, Space.FAILED + job_name(each))
        ]
    )


async def records_of(backend: Backend, jobs: Sequence[KnownJob]) -> list[Record | None]:
    async def record_of(job: KnownJob) -> Record | None:
        try:
            return job.mailbox.read() if job.mailbox else await look_up(backend, job.id, job.token)
        except ResultUnavailable:
            return None

    return await asyncio.gather(*map(record_of, jobs))


async def follow(
    get_backend: Callable[[], Backend], id: str, token: str | None
) -> AsyncGenerator[Record | None]:
    """Yield a job's record now and after each change, through any outage of the store.

    `get_backend` gives another one after the app has been closed, and the wait moves to that.
    """
    record = await _read_patiently(get_backend, id, token)
    yield record
    while True:
        backend, notices = get_backend(), _Notices()
        unfollow = backend.store.follow(id, notices)
        try:
            while get_backend() is backend:
                pushed = None if (body := await notices.next()) == _READ else _decode(id, body)
                if pushed is None or token not in (None, pushed.token):
                    record = await _read_patiently(get_backend, id, token)
                elif _follows(pushed, record):
                    record = pushed
                yield record
        finally:
            unfollow()


def _follows(pushed: Record, known: Record | None) -> bool:
    """A read travels on another connection than the notices, and can overtake them."""
    return known is None or pushed.state.final or (pushed.step, pushed.at) > (known.step, known.at)


async def _read_patiently(
    get_backend: Callable[[], Backend], id: str, token: str | None
) -> Record | None:
    async for _ in Backoff():
        with contextlib.suppress(BrokerUnavailable):
            record = await look_up(get_backend(), id, token)
            break
    return record


def _decode(id: str, body: bytes) -> Record:
    try:
        return decode_record(body)
    except Undecodable as error:
        raise ResultUnavailable(f"the record of job {id!r} cannot be read: {error}") from None
