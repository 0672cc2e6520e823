"""Reading and removing what the store keeps beside jobs' records, for their history."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence

from aqworker.client import following, letter_notes
from aqworker.client.entries import Holder
from aqworker.drivers.store import Space, Store
from aqworker.errors import AqworkerError
from aqworker.formats import records
from aqworker.formats.journal import job_name
from aqworker.formats.records import Record
from aqworker.runtime.batching import in_batches
from aqworker.runtime.timing import together

logger = logging.getLogger("aqworker")


async def with_arguments(store: Store, record: Record) -> Record:
    """Return a record with its whole arguments. If they are gone, `args_size` is still set."""
    if not record.args_size:
        return record
    whole = await store.read(job_name(record), Space.ARGUMENTS)
    return records.with_arguments(record, whole) if whole else record


async def read_failed(store: Store, id: str) -> Record | None:
    """Return the record of the last job with this id that has a dead letter.

    It outlasts the job's own record, and a job whose task keeps no result has one too.
    """
    note = await letter_notes.read(store, id, None)
    body = await store.read(f"{note.token if note else ''}:{id}", Space.FAILED)
    return following.record_in(id, body)


async def release(store: Store, jobs: Sequence[Holder]) -> None:
    """Call this for jobs whose dead letters are gone. Each stays listed while it has a record."""
    if not store.keeps_records:
        return
    for part in in_batches(jobs):
        lifetimes = await together([_time_left(store, job) for job in part])
        by_lifetime: dict[float, list[tuple[str, str]]] = {}
        for job, left in zip(part, lifetimes, strict=True):
            # Rounded up, so that jobs which failed together share a request.
            by_lifetime.setdefault(math.ceil(left), []).extend(
                ("", f"{space}{job.token}:{job.id}") for space in (Space.FAILED, Space.ARGUMENTS)
            )
        await together([store.expire(kept, left) for left, kept in by_lifetime.items()])


@contextlib.contextmanager
def may_stay() -> Iterator[None]:
    """Goes around `release`, whose failure must not read as that of the replay or the discard."""
    try:
        yield
    except AqworkerError as error:
        logger.warning("the jobs of some removed dead letters stay in the history: %s", error)


async def _time_left(store: Store, job: Holder) -> float:
    """The record under a chosen id may be that of a later job."""
    if job.token and not await following.has_ended(store, job):
        return 0
    return await store.time_left(job.id)
