"""Getting messages into the broker, each with its PENDING record."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from aqworker.backend import Backend
from aqworker.batching import MAX_ITEMS, Batcher
from aqworker.brokers.base import Lane, Outgoing
from aqworker.client.recorder import Recorder
from aqworker.client.replies import Mailbox, Replies
from aqworker.codec import too_large
from aqworker.errors import (
    AqworkerError,
    BrokerUnavailable,
    EnqueueFailed,
    InvalidArgument,
    JobExists,
)
from aqworker.message import Message, encode
from aqworker.records import CLAIMED_STEP, ENQUEUED_STEP, JobState, Record, record_of
from aqworker.settings import Settings
from aqworker.stores.base import Entry, Store
from aqworker.timing import spawn, stop

logger = logging.getLogger("aqworker")

_AT_ONCE = 0.001
_CLAIM_POLL = 0.02


class Draft(Struct):
    """A message on its way out."""

    message: Message
    lane: Lane
    delay: float = 0
    mailbox: Mailbox | None = None
    """Set by `Producer.send` if the job's records will come as replies."""


class _Parcel(Struct, frozen=True, gc=False):
    outgoing: Outgoing
    pending: Entry | None


class Producer:
    def __init__(
        self, backend: Backend, recorder: Recorder, replies: Replies, settings: Settings
    ) -> None:
        self._broker = backend.broker
        self._store = backend.store
        self._shares_connection = backend.shares_connection
        self._recorder = recorder
        self._replies = replies
        self._settings = settings
        self._batcher: Batcher[_Parcel, None] = Batcher(self._publish)
        self._claiming: set[asyncio.Task[None]] = set()

    async def flush(self) -> None:
        await asyncio.gather(*self._claiming, return_exceptions=True)
        await self._batcher.flush()

    async def close(self) -> None:
        await stop(*self._claiming)
        await self._batcher.close()

    async def send(self, drafts: Sequence[Draft]) -> None:
        """Return once the broker has every draft. If one is invalid, none is sent."""
        if self._store is None:
            await self._expect_replies([draft for draft in drafts if draft.message.tracked])
        parcels = [self._wrap(draft) for draft in drafts]
        if len(parcels) == 1:
            try:
                return await self._submit(parcels[0])
            except AqworkerError as error:
                raise _failure(drafts, [error]) from None
        outcomes: list[BaseException | None] = []
        for start in range(0, len(parcels), MAX_ITEMS):
            chunk = map(self._submit, parcels[start : start + MAX_ITEMS])
            outcomes += await asyncio.gather(*chunk, return_exceptions=True)
            if any(outcomes[start:]):
                raise _failure(drafts, outcomes)
        return None

    async def _expect_replies(self, drafts: Sequence[Draft]) -> None:
        if not drafts:
            return
        try:
            channel = await self._replies.open()
        except BrokerUnavailable as error:
            raise EnqueueFailed(f"{error}. Nothing was enqueued") from None
        for draft in drafts:
            draft.message.reply_to = channel.topic
            draft.mailbox = channel.expect(_pending(draft.message))

    def _wrap(self, draft: Draft) -> _Parcel:
        message = draft.message
        body = encode(message)
        if len(body) > self._settings.max_message_size:
            raise too_large(f"{message.task}: the message", self._settings.max_message_size)
        if draft.delay > self._broker.max_delay:
            raise InvalidArgument(
                f"{message.task}: countdown or eta is too far off: "
                f"this broker can delay a task by {self._broker.max_delay // 86_400:.0f} days"
            )
        stored = message.tracked and self._store is not None
        pending = self._recorder.entry(_pending(message), draft.delay) if stored else None
        return _Parcel(Outgoing(draft.lane, body, draft.delay), pending)

    def _submit(self, parcel: _Parcel) -> Awaitable[None]:
        if self._store is not None and parcel.pending is not None and parcel.pending.token:
            # Shielded, because a claim that is left unconfirmed would free the id of a queued job.
            task = spawn(self._send_with_chosen_id(self._store, parcel.outgoing, parcel.pending))
            self._claiming.add(task)
            task.add_done_callback(self._claiming.discard)
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
            return asyncio.shield(task)
        return self._batcher.submit(parcel, len(parcel.outgoing.body))

    async def _publish(self, parcels: list[_Parcel]) -> Sequence[AqworkerError | None]:
        batch = [parcel.outgoing for parcel in parcels]
        pending = [parcel.pending for parcel in parcels if parcel.pending is not None]
        if self._store is None or not pending:
            return await self._broker.publish(batch)
        if self._shares_connection:
            unrecorded, errors = await asyncio.gather(
                self._write_quietly(pending), self._publish_each(batch)
            )
        else:
            try:
                await self._store.write(pending)
            except BrokerUnavailable as error:
                raise BrokerUnavailable(str(error)) from None  # the task itself has not left
            unrecorded, errors = None, await self._publish_each(batch)
        if not unrecorded and any(errors):
            failed = [
                parcel.pending for parcel, error in zip(parcels, errors, strict=True) if error
            ]
            await self._withdraw([entry for entry in failed if entry is not None])
        elif unrecorded and not all(errors):
            logger.warning("tasks were enqueued without a PENDING record: %s", unrecorded)
        if isinstance(errors[0], BrokerUnavailable) and errors.count(errors[0]) == len(errors):
            raise errors[0]  # which also spares those behind the same wait
        return errors

    async def _send_with_chosen_id(self, store: Store, outgoing: Outgoing, pending: Entry) -> None:
        """Claim the id, publish, and only then make the claim last.

        So JobExists always means that the broker has that job. A sender that retries after a
        failure, even one that could not be undone, is never told that a lost task is queued.
        """
        lifetime = 2 * self._settings.broker_connection_timeout
        claim = replace(pending, step=CLAIMED_STEP, ttl=lifetime)
        try:
            while (step := await store.claim(claim)) == CLAIMED_STEP:  # noqa: ASYNC110
                await asyncio.sleep(_CLAIM_POLL)  # until the rival's claim is confirmed or lapses
        except BrokerUnavailable as error:
            raise BrokerUnavailable(str(error)) from None
        if step is not None:
            raise JobExists(
                f"the job {pending.id!r} has not ended, so its id cannot be used again yet"
            )
        try:
            await self._batcher.submit(_Parcel(outgoing, None), len(outgoing.body))
        except AqworkerError:
            await self._withdraw([claim])
            raise
        await self._write_quietly([pending])

    async def _publish_each(self, batch: list[Outgoing]) -> Sequence[AqworkerError | None]:
        try:
            return await self._broker.publish(batch)
        except AqworkerError as error:
            return [error] * len(batch)

    async def _write_quietly(self, entries: list[Entry]) -> AqworkerError | None:
        assert self._store is not None
        try:
            await self._store.write(entries)
        except AqworkerError as error:
            return error
        return None

    async def _withdraw(self, entries: list[Entry]) -> None:
        """Make jobs UNKNOWN again. If a task arrived after all, its worker writes it anew."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._write_quietly([replace(entry, ttl=_AT_ONCE) for entry in entries])


def _pending(message: Message) -> Record:
    return record_of(message, JobState.PENDING, step=ENQUEUED_STEP)


def _failure(drafts: Sequence[Draft], outcomes: Sequence[BaseException | None]) -> BaseException:
    """Describe an enqueue that did not wholly succeed. Drafts with no outcome were not tried."""
    cause = next(filter(None, outcomes))
    tried = [(draft.message.id, error) for draft, error in zip(drafts, outcomes, strict=False)]
    accepted = [id for id, error in tried if error is None]
    unconfirmed = [
        id for id, error in tried if isinstance(error, BrokerUnavailable) and error.outcome_unknown
    ]
    if not (accepted or unconfirmed or isinstance(cause, BrokerUnavailable)):
        return cause
    if len(drafts) > 1:
        fate = (
            f"Of {len(drafts)} tasks, {len(accepted)} were enqueued, "
            f"and for {len(unconfirmed)} the outcome is unknown"
        )
    elif unconfirmed:
        fate = "The outcome is unknown: the task may have been enqueued"
    else:
        fate = "The task was not enqueued"
    kind = JobExists if isinstance(cause, JobExists) and not unconfirmed else EnqueueFailed
    return kind(f"{str(cause).rstrip('.')}. {fate}", unconfirmed=unconfirmed, accepted=accepted)
