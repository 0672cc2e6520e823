"""The second half of a send: hand prepared rows to the store and the broker, in batches."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence

from msgspec.structs import replace

from aqworker.client import bursts, entries, following
from aqworker.client.claims import Claims, before_publishing
from aqworker.client.entries import Holder
from aqworker.client.prepare import Prepared, PreparedJob
from aqworker.client.refusals import is_outage, publish_each
from aqworker.client.sequences import put_in_order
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
from aqworker.flow_control.waiters import id_in, waiter_of
from aqworker.runtime.batching import MAX_ITEMS, Batcher
from aqworker.runtime.timing import mark_retrieved, spawn, stop

logger = logging.getLogger("aqworker")

Publish = Callable[[list[Outgoing]], Awaitable[bool]]
"""Publishes all the messages, or declines and returns False."""

_Errors = Sequence[AqworkerError | None]
_Deliver = Callable[[list[PreparedJob]], Awaitable[_Errors]]

_UNRECORDED = "tasks were enqueued without a PENDING record: %s"
_OF_ONE_JOB = (JobExists, PermanentRefusal)
"""These concern one job. After any other error, the remaining jobs are not tried."""


class Committer:
    def __init__(
        self, backend: Backend, claims: Claims, on_sent: Callable[[Sequence[PreparedJob]], None]
    ) -> None:
        self._backend = backend
        self._broker = backend.broker
        self._store = backend.store
        self._shares_connection = backend.shares_connection
        self._claims = claims
        self._on_sent = on_sent
        self._plain: Batcher[PreparedJob, None] = Batcher(
            functools.partial(self._send, self._publish),
            backend.broker.pipelines and backend.shares_connection,
        )
        # One batch at a time, so that the store has keyed jobs in the order of their enqueues.
        self._keyed: Batcher[PreparedJob, None] = Batcher(functools.partial(self._send, self._put))
        self._claiming: set[asyncio.Task[None]] = set()

    async def commit(self, prepared: Prepared) -> None:
        """Return once the servers have every job. Otherwise say truly which they may have."""
        if prepared.entries:
            with nothing_enqueued():
                await self._store.write_in_batches(prepared.entries)
        if len(jobs := prepared.jobs) == 1:
            return await self.commit_one(jobs[0])
        outcomes: list[BaseException | None] = []
        for chunk in _chunks(jobs):
            outcomes += await asyncio.gather(*map(self._submit, chunk), return_exceptions=True)
            if any(each and not isinstance(each, _OF_ONE_JOB) for each in outcomes[-len(chunk) :]):
                break
        if any(outcomes):
            raise enqueue_error(jobs, outcomes)
        return None

    async def commit_one(self, job: PreparedJob) -> None:
        try:
            await self._submit(job)
        except AqworkerError as error:
            raise enqueue_error([job], [error]) from None

    async def commit_through(self, prepared: Prepared, publish: Publish) -> bool:
        """Write the records, and leave the messages to `publish`. No id or key is claimed."""
        pending = [job.pending for job in prepared.jobs if job.pending]
        await self._store.write_in_batches([*prepared.entries, *pending])
        if sent := await publish([job.outgoing for job in prepared.jobs]):
            self._on_sent(prepared.jobs)
        return sent

    async def flush(self) -> None:
        await asyncio.gather(*self._claiming, return_exceptions=True)
        await self._plain.flush()
        await self._keyed.flush()

    async def close(self) -> None:
        await stop(*self._claiming)
        await self._plain.close()
        await self._keyed.close()

    def _submit(self, job: PreparedJob) -> Awaitable[None]:
        if not job.claims:
            return self._add_to_batch(job)
        # Shielded, because a claim that is left unconfirmed would free the id of a queued job.
        task = spawn(self._send_claimed(job))
        self._claiming.add(task)
        task.add_done_callback(self._claiming.discard)
        task.add_done_callback(mark_retrieved)
        return asyncio.shield(task)

    def _add_to_batch(self, job: PreparedJob) -> Awaitable[None]:
        batcher = self._plain if job.message.keys is None else self._keyed
        return batcher.submit(job, len(job.outgoing.body))

    async def _send(self, deliver: _Deliver, jobs: list[PreparedJob]) -> _Errors:
        errors = await deliver(jobs)
        if any(errors):
            if (first := errors[0]) and is_outage(first) and errors.count(first) == len(errors):
                raise first  # the batcher then fails those who wait too, without another timeout
            jobs = [job for job, error in zip(jobs, errors, strict=True) if error is None]
        self._on_sent(jobs)
        return errors

    def _publish(self, jobs: list[PreparedJob]) -> Awaitable[_Errors]:
        batch = [job.outgoing for job in jobs]
        return self._record_and(functools.partial(publish_each, self._broker, batch), jobs)

    async def _put(self, jobs: list[PreparedJob]) -> _Errors:
        """A debounced call gets its record afterwards, since the store may give it another's id."""
        waiters = [waiter_of(job.message, job.outgoing) for job in jobs]
        last_calls: dict[str, PreparedJob] = {}

        async def put() -> _Errors:
            outcomes = await put_in_order(self._backend, jobs, waiters)
            for job, waiter, name in zip(jobs, waiters, outcomes, strict=True):
                if waiter.max_delay is not None and isinstance(name, str):
                    job.message.id = id_in(name)
                    last_calls[name] = job
            return [None if isinstance(each, str) else each for each in outcomes]

        pairs = zip(jobs, waiters, strict=True)
        at_once = [job if w.max_delay is None else replace(job, pending=None) for job, w in pairs]
        errors = await self._record_and(put, at_once)
        try:
            await bursts.record(self._store, last_calls)
        except AqworkerError as error:
            logger.warning(_UNRECORDED, error)
        return errors

    async def _record_and(
        self, publish: Callable[[], Awaitable[_Errors]], jobs: list[PreparedJob]
    ) -> _Errors:
        if not (pending := [job.pending for job in jobs if job.pending is not None]):
            return await publish()
        recording = self._store.write(pending)
        if not self._shares_connection:
            with before_publishing():
                await recording
        unrecorded = None
        try:
            errors = await publish()
            await recording
        except AqworkerError as error:
            unrecorded = error
        finally:
            recording.cancel()
        if not unrecorded and any(errors):
            failed = [job.pending for job, error in zip(jobs, errors, strict=True) if error]
            await self._claims.withdraw([entry for entry in failed if entry is not None])
        elif unrecorded and not all(errors):
            logger.warning(_UNRECORDED, unrecorded)
        return errors

    async def _send_claimed(self, job: PreparedJob) -> None:
        """Claim the unique key, then the chosen id, and publish while holding both."""
        assert job.pending is not None
        claims, message, key = self._claims, job.message, job.unique_key
        unrecorded = replace(job, pending=None) if message.token else job  # its claim is its record
        send: Callable[[], Awaitable[None]]
        send = functools.partial(self._add_to_batch, unrecorded)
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


def _chunks(jobs: Sequence[PreparedJob]) -> Iterator[Sequence[PreparedJob]]:
    """Split jobs into those that can be sent together. A job that claims takes longer than others,
    so the next with its `ordered_by` key has to wait for it.
    """
    start, claiming = 0, set[str]()
    for at, job in enumerate(jobs):
        key = (keys := job.message.keys) and keys.ordered_by
        if at - start == MAX_ITEMS or key in claiming:
            yield jobs[start:at]
            start, claiming = at, set()
        if key and job.claims:
            claiming.add(key)
    if jobs:
        yield jobs[start:]


async def give_way(job: PreparedJob, holder: Holder, store: Store) -> None:
    """Make a job that is not sent stand for the one that has its unique key."""
    assert job.unique_key is not None
    ending = job.unique_key.if_taken
    job.message.id, job.message.token = holder
    job.message.keys = None  # that job has its own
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
