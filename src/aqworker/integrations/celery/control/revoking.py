"""Celery's revocations.

aqworker's own `revoke` does much of its work in the caller (see aqworker/control/revoking.py), but
Celery's only broadcasts a request. So each worker that hears the request applies and stores it. One
elected worker then does the caller's part, and writes REVOKED to Celery's backend.
"""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from signal import Signals
from typing import NamedTuple, TypeVar

from celery.app.task import Context

from aqworker.app import App
from aqworker.client.following import KnownJob, records_of
from aqworker.control.revoking import Headers, stamp_keys
from aqworker.control.terminating import PATIENCE
from aqworker.drivers.backend import Backend
from aqworker.errors import AqworkerError, PermanentRefusal
from aqworker.formats import revocations
from aqworker.formats.message import Stamp
from aqworker.formats.records import IDLE_STATES, JobState
from aqworker.integrations.celery.control.election import Election
from aqworker.integrations.celery.control.requests import ControlRequest
from aqworker.integrations.celery.jobs import is_name
from aqworker.runtime.batching import Batcher, in_batches
from aqworker.runtime.outages import Outages
from aqworker.runtime.supervisor import Supervisor
from aqworker.runtime.timing import mark_retrieved, spawn
from aqworker.worker.run.revoker import Revoker
from aqworker.worker.run.runs import Run

T = TypeVar("T")
R = TypeVar("R")

_REPLY_WAIT = 0.5


class _Revocation(NamedTuple):
    request: ControlRequest
    keys: Sequence[str]
    ids: Sequence[str] = ()
    stamps: Headers | None = None


@dataclass
class Revocations:
    app: App
    backend: Backend
    revoker: Revoker
    outages: Outages
    supervisor: Supervisor
    election: Election
    mark_revoked: Callable[[Sequence[str]], Awaitable[None]]

    def __post_init__(self) -> None:
        self._to_save = Batcher[_Revocation, list[str]](self._save)
        # Separate, so that an outage of Celery's backend does not delay storing a revocation.
        self._to_mark = Batcher[list[str], None](self._mark)
        self._to_learn = self.supervisor.batch_queue(self._learn)
        self.until_learnt = self._to_learn.catch_up

    async def close(self) -> None:
        await self._to_learn.close()
        await self._to_save.close()
        await self._to_mark.close()

    def covers(self, request: Context) -> bool:
        keys = [revocations.of_job(str(request.id), None)]
        for name, value in request.stamps.items() if isinstance(request.stamps, dict) else ():
            values = value if isinstance(value, list) else [value]
            keys += [revocations.of_stamp(name, v) for v in values if isinstance(v, Stamp)]
        return self.revoker.cache.has_any(keys)

    def ids(self) -> list[str]:
        """Return the revoked ids, oldest first, without those revoked for one token only."""
        return _ids_among(self.revoker.lifetimes())

    async def stored_ids(self) -> list[str]:
        return _ids_among(reversed(await self._stored()))

    async def revoke_ids(
        self, request: ControlRequest, ids: Sequence[str], signal: Signals | None
    ) -> list[Run]:
        """Return the runs that had begun here.

        The ids are revoked for all workers, whatever the destination. Celery's scripts name the
        worker that holds a delayed task, but here any worker may come to run that task.
        """
        return await self._revoke(_Revocation(request, _keys_of(ids), ids), signal)

    async def revoke_stamps(
        self, request: ControlRequest, stamps: Headers, signal: Signals | None
    ) -> list[Run]:
        keys = stamp_keys(stamps)
        if request.is_for_all:
            return await self._revoke(_Revocation(request, keys, stamps=stamps), signal)
        return await self.revoker.revoke(self._lifetimes(keys), signal)

    def learn(self, revoked: object) -> None:
        """Take in the ids that another worker knows, without making that worker wait."""
        if isinstance(revoked, list | dict):  # before 5.7, Celery sends each id with a time
            self._to_learn.add(list(revoked))

    async def _learn(self, batch: list[list[object]]) -> None:
        """Known ids keep their time of expiry, or workers' restarts would keep them for ever."""
        ids = (id for each in batch for id in each if is_name(id))
        known = self.revoker.lifetimes()
        if not (keys := [key for key in _keys_of(ids) if key not in known]):
            return
        with contextlib.suppress(AqworkerError):  # the next worker to start brings them again
            stored = await self._stored()
            new = self._lifetimes(key for key in keys if key not in stored)
            await self.revoker.revoke(
                {key: stored[key] for key in keys if key in stored} | new, None
            )
            await self._store(new)
            for new_ids in in_batches(_ids_among(new)):
                await self._revoke_waiting_jobs(new_ids)

    async def _revoke_waiting_jobs(self, ids: Sequence[str]) -> None:
        """Revoke the jobs that wait in aqworker's queues. Most ids belong to no such job."""
        if not self.backend.store.keeps_records:
            await self._extend_past_delays(ids)
            return
        records = await records_of(self.backend, list(map(KnownJob, ids)))
        if waiting := [each.id for each in records if each and each.state in IDLE_STATES]:
            await self.app.control.revoke(waiting)

    async def _revoke(self, revocation: _Revocation, signal: Signals | None) -> list[Run]:
        apply = functools.partial(self.revoker.revoke, self._lifetimes(revocation.keys), signal)
        hit = await self.outages.retry_until_available(apply, but=PermanentRefusal)
        saved = spawn(self._save_and_mark(revocation))
        saved.add_done_callback(mark_retrieved)
        # A caller that waits for replies gives up after a second. For other callers, this
        # wait is the backpressure.
        await asyncio.wait([saved], timeout=_REPLY_WAIT if revocation.request.reply_to else None)
        if saved.done():
            saved.result()
        return hit

    async def _save_and_mark(self, revocation: _Revocation) -> None:
        if unstarted := await self._to_save.submit(revocation):
            await self._to_mark.submit(unstarted)

    async def _save(self, batch: list[_Revocation]) -> list[list[str]]:
        """Return for each request the ids that this worker is to mark in Celery's backend."""
        lifetimes = self._lifetimes(key for each in batch for key in each.keys)
        await self._retry(self._store, lifetimes)
        elect = functools.partial(self.election.are_won, duty="revoke")
        won = await self._retry(elect, [each.request for each in batch])
        ours = list(compress(batch, won))
        for stamps in filter(None, (each.stamps for each in ours)):
            await self._retry(self.app.control.revoke_by_stamped_headers, stamps)
        unstarted: set[str] = set()
        for ids in in_batches([id for each in ours for id in each.ids]):
            unstarted |= await self._retry(self._revoke_jobs, ids)
        return [[id for id in each.ids if id in unstarted] for each in batch]

    async def _revoke_jobs(self, ids: Sequence[str]) -> set[str]:
        """Return the jobs that will never start. Workers report the end of any other."""
        if not self.backend.store.keeps_records:
            await self._extend_past_delays(ids)
        await self.app.control.revoke(ids)
        return set(ids) - await self._started_among(ids)

    async def _mark(self, batch: list[list[str]]) -> list[None]:
        await self._retry(self.mark_revoked, [id for ids in batch for id in ids])
        return [None] * len(batch)

    async def _extend_past_delays(self, ids: Sequence[str]) -> None:
        """With no store, a job's due time is unknown. So keep its revocation past every delay."""
        if delay := await self.backend.broker.longest_delay():
            lifetime = delay + self.revoker.cache.usual_lifetime
            await self._store(dict.fromkeys(_keys_of(ids), lifetime))

    def _retry(self, operation: Callable[[T], Awaitable[R]], argument: T) -> Awaitable[R]:
        work = functools.partial(operation, argument)
        return self.outages.retry_until_available(work, but=PermanentRefusal)

    async def _started_among(self, ids: Sequence[str]) -> set[str]:
        if not self.backend.store.keeps_records:
            replies = await self.app.control.inspect(timeout=PATIENCE).query_task(*ids)
            return {id for reply in replies.values() for id in reply}
        records = await records_of(self.backend, list(map(KnownJob, ids)))
        unstarted = {*IDLE_STATES, JobState.REVOKED}
        return {each.id for each in records if each and each.state not in unstarted}

    async def _stored(self) -> dict[str, float]:
        return await self.backend.store.revocations(self.revoker.cache.settings.worker_revoke_max)

    async def _store(self, lifetimes: Mapping[str, float]) -> None:
        for batch in in_batches(list(lifetimes.items())):
            await self.backend.store.revoke(dict(batch))

    def _lifetimes(self, keys: Iterable[str]) -> dict[str, float]:
        return dict.fromkeys(keys, self.revoker.cache.usual_lifetime)


def _keys_of(ids: Iterable[str]) -> list[str]:
    return [revocations.of_job(id, None) for id in ids]


def _ids_among(keys: Iterable[str]) -> list[str]:
    prefix = revocations.of_job("", None)
    return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
