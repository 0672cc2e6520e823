"""The second half of a send: hand prepared rows to the store and the broker, in batches."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence

from msgspec.structs import replace

from aqworker.client import entries, following
from aqworker.client.claims import Claims, before_publishing
from aqworker.client.entries import Holder
from aqworker.client.prepare import Prepared, PreparedJob
from aqworker.client.refusals import is_outage, publish_each
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Outgoing
from aqworker.drivers.store import Store
from aqworker.errors import (
    AqworkerError,
    BrokerUnavailable,
    EnqueueFailed,
    ImproperlyConfigured,
    JobExists,
    PermanentRefusal,
    TooLargeForServer,
)
from aqworker.runtime.batching import MAX_ITEMS, Batcher
from aqworker.runtime.timing import mark_retrieved, spawn, stop

logger = logging.getLogger("aqworker")

Publish = Callable[[list[Outgoing]], Awaitable[bool]]
"""Publishes all the messages, or declines and returns False."""

_OF_ONE_JOB = (JobExists, PermanentRefusal)
"""These concern one job. After any other error, the remaining jobs are not tried."""


class Committer:
    def __init__(
        self, backend: Backend, claims: Claims, on_sent: Callable[[Sequence[PreparedJob]], None]
    ) -> None:
        self._broker = backend.broker
        self._store = backend.store
        self._shares_connection = backend.shares_connection
        self._claims = claims
        self._on_sent = on_sent
        self._batcher: Batcher[PreparedJob, None] = Batcher(
            self._publish, backend.broker.pipelines and backend.shares_connection
        )
        self._claiming: set[asyncio.Task[None]] = set()

    async def commit(self, prepared: Prepared) -> None:
        """Return once the broker has every job. Otherwise say truly which of them it may have."""
        if prepared.entries:
            with nothing_enqueued():
                await self._store.write_in_batches(prepared.entries)
        if len(jobs := prepared.jobs) == 1:
            try:
                return await self._submit(jobs[0])
            except AqworkerError as error:
                raise enqueue_error(jobs, [error]) from None
        outcomes: list[BaseException | None] = []
        for start in range(0, len(jobs), MAX_ITEMS):
            chunk = map(self._submit, jobs[start : start + MAX_ITEMS])
            outcomes += await asyncio.gather(*chunk, return_exceptions=True)
            if any(each and not isinstance(each, _OF_ONE_JOB) for each in outcomes[start:]):
                break
        if any(outcomes):
            raise enqueue_error(jobs, outcomes)
        return None

    async def commit_through(self, prepared: Prepared, publish: Publish) -> bool:
        """Write the records, and leave the messages to `publish`. No id or key is claimed."""
        pending = [job.pending for job in prepared.jobs if job.pending]
        await self._store.write_in_batches([*prepared.entries, *pending])
        if sent := await publish([job.outgoing for job in prepared.jobs]):
            self._on_sent(prepared.jobs)
        return sent

    async def flush(self) -> None:
        await asyncio.gather(*self._claiming, return_exceptions=True)
        await self._batcher.flush()

    async def close(self) -> None:
        await stop(*self._claiming)
        await self._batcher.close()

    def _submit(self, job: PreparedJob) -> Awaitable[None]:
        if not job.claims:
            return self._batcher.submit(job, len(job.outgoing.body))
        # Shielded, because a claim that is left unconfirmed would free the id of a queued job.
        task = spawn(self._send_claimed(job))
        self._claiming.add(task)
        task.add_done_callback(self._claiming.discard)
        task.add_done_callback(mark_retrieved)
        return asyncio.shield(task)

    async def _publish(self, jobs: list[PreparedJob]) -> Sequence[AqworkerError | None]:
        errors = await self._record_and_publish(jobs)
        if (first := errors[0]) and is_outage(first) and errors.count(first) == len(errors):
            raise first  # the batcher then fails the waiting callers too, without another timeout
        self._on_sent([job for job, error in zip(jobs, errors, strict=True) if error is None])
        return errors

    async def _record_and_publish(self, jobs: list[PreparedJob]) -> Sequence[AqworkerError | None]:
        batch = [job.outgoing for job in jobs]
        if not (pending := [job.pending for job in jobs if job.pending is not None]):
            return await publish_each(self._broker, batch)
        recording = self._store.write(pending)
        if not self._shares_connection:
            with before_publishing():
                await recording
        unrecorded = None
        try:
            errors = await publish_each(self._broker, batch)
            await recording
        except AqworkerError as error:
            unrecorded = error
        finally:
            recording.cancel()
        if not unrecorded and any(errors):
            failed = [job.pending for job, error in zip(jobs, errors, strict=True) if error]
            await self._claims.withdraw([entry for entry in failed if entry is not None])
        elif unrecorded and not all(errors):
            logger.warning("tasks were enqueued without a PENDING record: %s", unrecorded)
        return errors

    async def _send_claimed(self, job: PreparedJob) -> None:
        """Claim the unique key, then the chosen id, and publish while holding both."""
        assert job.pending is not None
        claims, message, key = self._claims, job.message, job.unique_key
        unrecorded = replace(job, pending=None) if message.token else job  # its claim is its record
        send: Callable[[], Awaitable[None]]
        send = functools.partial(self._batcher.submit, unrecorded, len(job.outgoing.body))
        if message.queue is not None:
            send = functools.partial(claims.listed, message.queue, job.pending, send)
        if message.token:
            send = functools.partial(claims.with_id, job.pending, send)
        began = time.monotonic()
        if key is None:
            await send()
        elif holder := await claims.with_key(key.entry, send):
            await give_way(job, holder, self._store)
        elif 0 < message.unique_for < time.monotonic() - began:
            await self._undo_late_confirmation(message.id)

    async def _undo_late_confirmation(self, id: str) -> None:
        """The job may have ended and its key expired, so that confirming the key renewed it."""
        with contextlib.suppress(AqworkerError):
            record = await following.read(self._store, id)
            if record and record.unique and record.state.final:
                await self._store.write([entries.of_unique_key(record)])


async def give_way(job: PreparedJob, holder: Holder, store: Store) -> None:
    """Make a job that is not sent stand for the one that has its unique key."""
    assert job.unique_key is not None
    ending = job.unique_key.if_taken
    job.message.id, job.message.token = holder
    if ending.membership and holder != (ending.id, ending.token):
        with contextlib.suppress(AqworkerError):  # then the group's records last longer
            await store.count_in(ending)


@contextlib.contextmanager
def nothing_enqueued() -> Iterator[None]:
    """Report a failure that comes before any message has left."""
    try:
        yield
    except (BrokerUnavailable, ImproperlyConfigured) as error:
        kind = EnqueueFailed if isinstance(error, BrokerUnavailable) else type(error)
        raise kind(f"{str(error).rstrip('.')}. Nothing was enqueued") from None


def enqueue_error(
    jobs: Sequence[PreparedJob], outcomes: Sequence[BaseException | None]
) -> BaseException:
    """Describe an enqueue that did not wholly succeed. Jobs with no outcome were not tried."""
    cause = min(filter(None, outcomes), key=lambda error: isinstance(error, JobExists))
    tried = [(job.message.id, error) for job, error in zip(jobs, outcomes, strict=False)]
    accepted = [id for id, error in tried if error is None]
    unconfirmed = [
        id for id, error in tried if isinstance(error, BrokerUnavailable) and error.outcome_unknown
    ]
    if not (accepted or unconfirmed or isinstance(cause, BrokerUnavailable | TooLargeForServer)):
        return cause
    if len(jobs) > 1:
        fate = (
            f"Of {len(jobs)} tasks, {len(accepted)} were enqueued, "
            f"and for {len(unconfirmed)} the outcome is unknown"
        )
    elif unconfirmed:
        fate = "The outcome is unknown: the task may have been enqueued"
    else:
        fate = "The task was not enqueued"
    kind = EnqueueFailed
    if isinstance(cause, JobExists) and not unconfirmed:
        kind = JobExists
    elif isinstance(cause, TooLargeForServer) and not (accepted or unconfirmed):
        kind = TooLargeForServer
    return kind(f"{str(cause).rstrip('.')}. {fate}", unconfirmed=unconfirmed, accepted=accepted)
