"""Emptying queues, and ending the jobs and workflows of what was in them."""

import contextlib
from array import array
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence

from aqworker.client import Client, copies, entries, notices
from aqworker.client.following import KnownJob, records_of
from aqworker.client.prepare import pending_record
from aqworker.client.staged_jobs import move_entries, take_over_ids
from aqworker.client.status_writer import StatusUpdate, StatusWriter
from aqworker.config.settings import Settings
from aqworker.control import revoking
from aqworker.control.caller import Audience, Caller
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Lane, Outgoing
from aqworker.drivers.outbox import Outbox
from aqworker.durable import waking
from aqworker.flow_control.waiters import body_of
from aqworker.formats.message import Message, decode_or_none
from aqworker.formats.records import JobState, has_record, record_of
from aqworker.runtime.batching import MAX_ITEMS, in_batches
from aqworker.workflows.purged import PURGED, PurgedSteps

_PATIENCE = 5.0


class Purge:
    def __init__(self, backend: Backend, status_writer: StatusWriter, settings: Settings) -> None:
        self.count = 0
        self._broker, self._store = backend.broker, backend.store
        self._outbox = backend.outbox
        self._result_expires = settings.result_expires
        self._status_writer = status_writer
        self._steps = PurgedSteps(backend, status_writer, settings)
        self._notices: list[Outgoing] = []

    async def empty(self, queues: Mapping[str, Sequence[Lane]]) -> None:
        if self._outbox is not None:  # first, or a relay could refill the lanes
            for queue in queues:
                await self._empty_outbox(self._outbox, queue)
        for queue in queues:  # likewise, or a worker could wake them into the lanes
            await self._empty_suspended(queue)
        # Then ready messages: removing them needs no publish, and can end a memory alarm.
        await self._empty_lanes(queues)
        if self._broker.delivers_purged:
            marked = array("q")
            async with contextlib.aclosing(self._broker.purge_delayed(list(queues))) as batches:
                async for queue, bodies in batches:
                    marked.extend(map(hash, bodies))
                    await self._end(queue, bodies, comes_again=True)
            fell_due: set[int] = set()
            await self._empty_lanes(queues, lambda bodies: fell_due.update(map(hash, bodies)))
            self.count -= len(fell_due.intersection(marked))  # those were counted in both places

    async def finish(self) -> None:
        """Tell the purged jobs' workflows and foreign senders, once nothing more is purged."""
        while self._notices:
            await self._broker.publish_all(self._notices[-MAX_ITEMS:])
            del self._notices[-MAX_ITEMS:]
        await self._steps.finish()

    async def end_on_arrival(self, message: Message, queue: str) -> None:
        """End the job of a delayed message that the purge could only mark, now that it is due."""
        await self._end_jobs(queue, [message], comes_again=False)
        await self.finish()

    async def _empty_outbox(self, outbox: Outbox, queue: str) -> None:
        async with contextlib.aclosing(outbox.pages(queue)) as pages:
            async for rows in pages:
                await move_entries(outbox, rows, self._store)
                messages = [each for row in rows if (each := decode_or_none(row.outgoing.body))]
                for message in messages:  # so that a copy which a relay publishes now is surplus
                    message.copy = copies.new_copy_number()
                if self._store.keeps_records:
                    records = [pending_record(message) for message in messages if message.tracked]
                    await take_over_ids(
                        self._store, [entries.of_record(r, 0, history=False) for r in records]
                    )
                await self._end_messages(queue, len(rows), messages, comes_again=False)
                await outbox.remove(rows)

    async def _empty_suspended(self, queue: str) -> None:
        while jobs := await self._store.journals.suspended(queue):
            await self._end(queue, [waking.unpack(queue, job.payload).body for job in jobs])
            await self._store.journals.dismiss(jobs)

    async def _empty_lanes(
        self,
        queues: Mapping[str, Sequence[Lane]],
        note: Callable[[Sequence[bytes]], None] = lambda bodies: None,
    ) -> None:
        for queue, lanes in queues.items():
            for lane in lanes:
                async with contextlib.aclosing(self._broker.purge(lane)) as batches:
                    async for bodies in batches:
                        note(bodies)
                        await self._end(queue, bodies)
            while keyed := await self._store.waitlists.purge(queue):
                await self._end(queue, list(map(body_of, keyed)))
            # A job that was suspended meanwhile has just lost its place under its key.
            await self._empty_suspended(queue)

    async def _end(self, queue: str, bodies: Sequence[bytes], comes_again: bool = False) -> None:
        messages = [message for message in map(decode_or_none, bodies) if message]
        await self._end_messages(queue, len(bodies), messages, comes_again)

    async def _end_messages(
        self, queue: str, count: int, found: list[Message], comes_again: bool
    ) -> None:
        """`count` includes those that could not be read."""
        surplus = await copies.surplus_among(self._store, found, self._result_expires)
        messages = [message for message in found if message.copy not in surplus]
        self.count += count - len(surplus) - sum(map(notices.is_notice, messages))
        await self._end_jobs(queue, messages, comes_again)

    async def _end_jobs(self, queue: str, messages: Sequence[Message], comes_again: bool) -> None:
        foreign = (message for message in messages if message.foreign)
        self._notices += (notices.notice_of(m, queue, JobState.REVOKED, PURGED) for m in foreign)
        statuses = [
            StatusUpdate(
                record_of(message, JobState.REVOKED, failure=PURGED, queue=queue), message.reply_to
            )
            for message in filter(has_record, messages)
        ]
        await self._status_writer.write(statuses)
        await self._steps.end(messages, comes_again)


@contextlib.asynccontextmanager
async def ending_vanished(client: Client, queues: Iterable[str]) -> AsyncIterator[None]:
    """End the jobs whose messages were removed behind our back, as by RabbitMQ's own purge.

    Such a job would keep its chosen id or unique key until its record expires. Empty the queues
    inside this block. Any job that was listed under them before, has not ended, and is held by no
    worker has then vanished. A job that is enqueued meanwhile is left alone.
    """
    backend = client.session().backend
    listed = [claim for queue in queues for claim in await backend.store.claims(queue)]
    claims = [KnownJob(id, token) for token, id in listed]
    yield
    for page in in_batches(claims):
        records = await records_of(backend, page)
        unfinished = [
            job
            for job, record in zip(page, records, strict=True)
            if record and record.token == job.token and not record.state.final
        ]
        if unfinished:
            await _revoke_unheld(client, unfinished)


async def _revoke_unheld(client: Client, jobs: Sequence[KnownJob]) -> None:
    ids = [job.id for job in jobs]
    answers = await Caller.of(client).ask("query_task", {"ids": ids}, Audience(timeout=_PATIENCE))
    replies = answers.replies.values()
    if not answers.from_everyone or any(isinstance(each.get("error"), str) for each in replies):
        return
    held = {id for reply in replies for id in reply}
    # Revoked rather than just ended, since a message may be on its way to a worker after all.
    if unheld := [job for job in jobs if job.id not in held]:
        await revoking.revoke_known(client, unheld, terminate=False, signal="SIGTERM")
