"""What must reach the store before a job in the outbox is relayed, revoked or purged."""

import logging
from collections.abc import Sequence

from aqworker.client import copies, entries
from aqworker.client.refusals import sift
from aqworker.drivers.outbox import Name, Outbox, OutboxRow
from aqworker.drivers.store import Entry, Space, Store
from aqworker.formats.records import Record, decode_record
from aqworker.runtime.timing import together

logger = logging.getLogger("aqworker")


async def move_entries(outbox: Outbox, rows: Sequence[OutboxRow], store: Store) -> None:
    """Return once the store has what these rows' workflows need, or has refused it for good."""
    while page := await outbox.entries_of(rows):
        for entry, refusal in await sift(page, store.write):
            logger.error("the fan-in %s will fail, as the store refused it: %s", entry.id, refusal)
        await outbox.remove_entries(page)


async def take_over_ids(store: Store, pending: Sequence[Entry]) -> None:
    """Claim these jobs' chosen ids from any earlier jobs, whose records a write cannot replace."""
    await together([store.claim(entry) for entry in pending if entry.token])


async def call_off(outbox: Outbox, store: Store, job: Record) -> None:
    """Before a job with a chosen id is revoked, see to it that no relay claims the id again."""
    staged = map(decode_record, await outbox.find(Name(Space.JOB, job.id)))
    if any(each.token == job.token for each in staged):
        await copies.forestall(store, job)
        await take_over_ids(store, [entries.of_record(job, 0)])
