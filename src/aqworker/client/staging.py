"""The second half of a send that has a transaction: add the prepared rows to that transaction.

Nothing is claimed in the store, since a rollback could not undo that. A job whose id or key is
found to be taken is left out. The others are claimed by the relay, after the commit.
"""

import asyncio
import functools
import time
from collections.abc import Sequence

from aqworker.client.claims import POLL, Claims, id_taken
from aqworker.client.commit import enqueue_error, give_way, nothing_enqueued
from aqworker.client.entries import Holder
from aqworker.client.prepare import Prepared, PreparedJob
from aqworker.client.sequences import staged
from aqworker.drivers.backend import Backend
from aqworker.drivers.outbox import Insert, Name, Outbox
from aqworker.drivers.store import Space
from aqworker.drivers.transaction import Transaction
from aqworker.errors import JobExists
from aqworker.formats.message import Message
from aqworker.formats.records import Record, decode_record
from aqworker.runtime.batching import in_batches
from aqworker.runtime.best_effort import BestEffort
from aqworker.runtime.timing import together

_RIVAL_PATIENCE = 2.0
"""How long a send waits to learn whether an open transaction with the same id or key commits."""


class Stager:
    def __init__(self, backend: Backend, outbox: Outbox, claims: Claims) -> None:
        self._outbox = outbox
        self._store = backend.store
        self._needs_relay = backend.needs_relay
        self._claims = claims
        self._best_effort = BestEffort()  # a transaction takes jobs while the store is down

    async def stage(self, prepared: Prepared, transaction: Transaction) -> None:
        """Raises JobExists, once the other jobs are in, for a job whose id is taken."""
        with nothing_enqueued():
            await self._outbox.check(transaction)
        taken = await self._taken([job for job in prepared.jobs if job.claims], transaction)
        accepted: list[PreparedJob] = []
        outcomes: list[JobExists | None] = [None] * len(prepared.jobs)
        for at, job in enumerate(prepared.jobs):
            names = _names(job.message) if job.claims else []
            if (lost := next((name for name in names if name in taken), None)) is None:
                accepted.append(job)
                taken |= dict.fromkeys(names, Holder(job.message.id, job.message.token))
            elif lost.space is Space.UNIQUE:
                await give_way(job, taken[lost], self._store)
            else:
                outcomes[at] = id_taken(lost.id)
        if accepted:
            with nothing_enqueued():
                await self._outbox.insert(transaction, self._rows(accepted, prepared))
        if any(outcomes):
            raise enqueue_error(prepared.jobs, outcomes)

    def _rows(self, jobs: Sequence[PreparedJob], prepared: Prepared) -> Insert:
        if self._needs_relay:
            return Insert(list(map(staged, jobs)), prepared.entries)
        direct = [job for job in jobs if not _needs_worker(job)]
        # A chain that begins with an empty group has its record among both.
        entries = [*prepared.entries, *(job.pending for job in direct if job.pending)]
        return Insert(
            jobs=[staged(job) for job in jobs if _needs_worker(job)],
            entries=(),
            direct=[job.outgoing for job in direct],
            direct_entries=list({(each.space, each.id): each for each in entries}.values()),
        )

    async def _taken(
        self, jobs: Sequence[PreparedJob], transaction: Transaction
    ) -> dict[Name, Holder]:
        """Find which of the jobs' ids and keys other jobs have.

        It polls where a unique index would block, because the database ends a deadlock by aborting
        a transaction.
        """
        taken: dict[Name, Holder] = {}
        deadline = time.monotonic() + _RIVAL_PATIENCE
        while jobs:
            names = [name for job in jobs for name in _names(job.message)]
            uncontested, own = await self._outbox.reserve(transaction, names)
            for record in map(decode_record, own):
                taken |= dict.fromkeys(_names(record), Holder(record.id, record.token))
            for batch in in_batches(jobs):
                look = functools.partial(self._look_up, batch)
                taken |= await self._best_effort.ask(look) or {}
            jobs = [job for job in jobs if taken.keys().isdisjoint(_names(job.message))]
            if uncontested or time.monotonic() > deadline:
                break
            await asyncio.sleep(POLL if jobs else 0)
        return taken

    async def _look_up(self, jobs: Sequence[PreparedJob]) -> dict[Name, Holder]:
        return dict(filter(None, await together(list(map(self._holder, jobs)))))

    async def _holder(self, job: PreparedJob) -> tuple[Name, Holder] | None:
        assert job.pending is not None
        if (key := job.unique_key) and (holder := await self._claims.holder_of_key(key.entry)):
            return Name(Space.UNIQUE, key.entry.id), holder
        if job.message.token and await self._claims.is_id_taken(job.pending):
            return Name(Space.JOB, job.message.id), Holder(job.message.id, "")
        return None


def _needs_worker(job: PreparedJob) -> bool:
    """A claim, or a place in the waitlists, takes a lock that the transaction must not hold."""
    return job.claims or job.message.keys is not None


def _names(job: Message | Record) -> list[Name]:
    """The key comes first: a job whose key is taken gives way, even if its id is taken too."""
    key = [Name(Space.UNIQUE, job.unique)] if job.unique else []
    return [*key, Name(Space.JOB, job.id)] if job.token else key
