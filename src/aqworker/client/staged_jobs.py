"""What must reach the store before a job in the outbox is relayed, revoked or purged."""

import logging
from collections.abc import Sequence

from aqworker.client.refusals import sift
from aqworker.drivers.outbox import Outbox, OutboxRow
from aqworker.drivers.store import Entry, Store
from aqworker.runtime.timing import together

logger = logging.getLogger("aqworker")


async def move_entries(outbox: Outbox, rows: Sequence[OutboxRow], store: Store) -> None:
    """Return once the store has what these rows' workflows need, or has refused it for good."""
    while entries := await outbox.entries_of(rows):
        for entry, refusal in await sift(entries, store.write):
            logger.error("the fan-in %s will fail, as the store refused it: %s", entry.id, refusal)
        await outbox.remove_entries(entries)


async def take_over_ids(store: Store, pending: Sequence[Entry]) -> None:
    """Claim these jobs' chosen ids from any earlier jobs, whose records a write cannot replace."""
    await together([store.claim(entry) for entry in pending if entry.token])
