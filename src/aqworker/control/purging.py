"""Emptying queues, and ending the jobs and workflows of what was in them."""

import contextlib
import time
from array import array
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence

from aqworker.client import Client, copies, entries
from aqworker.client.entries import UNFINISHED_TTL
from aqworker.client.following import KnownJob, records_of
from aqworker.client.prepare import pending_record
from aqworker.client.staged_jobs import move_entries, take_over_ids
from aqworker.client.status_writer import StatusUpdate, StatusWriter
from aqworker.config.settings import Settings
from aqworker.control import revoking
from aqworker.control.caller import Audience, Caller
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Lane
from aqworker.drivers.outbox import Outbox
from aqworker.flow_control import parking
from aqworker.formats import revocations
from aqworker.formats.message import Flow, Message, decode_or_none
from aqworker.formats.records import Failure, JobState, record_of
from aqworker.runtime.batching import MAX_ITEMS
from aqworker.workflows import steps
from aqworker.workflows.advance import Workflows

_PURGED = Failure("Purged", "its queue was purged")
_PATIENCE = 5.0


class Purge:
    def __init__(self, backend: Backend, status_writer: StatusWriter, settings: Settings) -> None:
        self.count = 0
        self._broker, self._store = backend.broker, backend.store
        self._outbox = backend.outbox
        self._result_expires = settings.result_expires
        self._status_writer = status_writer
        self._workflows = Workflows(backend, status_writer, settings, is_revoked=lambda id: False)
        self._to_report: dict[str, tuple[Flow, Message]] = {}

    async def empty(self, queues: Mapping[str, Sequence[Lane]]) -> None:
        if self._outbox is not None:  # first, or a relay could refill the lanes
            for queue in queues:
                await self._empty_outbox(self._outbox, queue)
        # Then ready messages: removing them needs no publish, and can end a memory alarm.
        await self._empty_lanes(queues)
        if self._broker.delivers_purged:
            marked = array("q")
            async with contextlib.aclosing(self._broker.purge_delayed(list(queues))) as batches:
                async for bodies in batches:
                    marked.extend(map(hash, bodies))
                    await self._end(bodies, comes_again=True)
            fell_due: set[int] = set()
            await self._empty_lanes(queues, lambda bodies: fell_due.update(map(hash, bodies)))
            self.count -= len(fell_due.intersection(marked))  # those were counted in both places

    async def finish(self) -> None:
        """Send the error tasks. If they were sent earlier, they could be purged themselves."""
        for flow, step in self._to_report.values():
            await self._workflows.send_error_task(flow, step, _PURGED)

    async def end_on_arrival(self, message: Message) -> None:
        """End the job of a delayed message that the purge could only mark, now that it is due."""
        await self._end_jobs([message], comes_again=False)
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
                    await take_over_ids(self._store, [entries.of_record(r, 0) for r in records])
                await self._end_messages(len(rows), messages, comes_again=False)
                await outbox.remove(rows)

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
                        await self._end(bodies)
            while parked := await self._store.gates.purge(queue):
                await self._end([parking.unpack(queue, each).body for each in parked])

    async def _end(self, bodies: Sequence[bytes], comes_again: bool = False) -> None:
        messages = [message for message in map(decode_or_none, bodies) if message]
        await self._end_messages(len(bodies), messages, comes_again)

    async def _end_messages(self, count: int, found: list[Message], comes_again: bool) -> None:
        """`count` includes those that could not be read."""
        surplus = await copies.surplus_among(self._store, found, self._result_expires)
        messages = [message for message in found if message.copy not in surplus]
        self.count += count - len(surplus)
        await self._end_jobs(messages, comes_again)
        paced = {parking.key_of(message) for message in messages if message.waited}
        if paced:
            await self._store.gates.forget_turns(list(paced))

    async def _end_jobs(self, messages: Sequence[Message], comes_again: bool) -> None:
        statuses, failed = [], {}
        for message in messages:
            if message.tracked:
                record = record_of(message, JobState.REVOKED, failure=_PURGED)
                statuses.append(StatusUpdate(record, message.reply_to))
            for flow in message.flows or ():
                if flow.task is not None:
                    statuses.append(StatusUpdate(steps.ending(flow, _PURGED), message.reply_to))
                if flow.on_error is not None:
                    failed[revocations.of_error_task(flow.id)] = flow, message
        await self._status_writer.write(statuses)
        reported = await self._reported(failed, comes_again)
        for key in failed.keys() - reported:
            self._to_report.setdefault(key, failed[key])

    async def _reported(
        self, failed: Mapping[str, tuple[Flow, Message]], comes_again: bool
    ) -> set[str]:
        """Return the error tasks that a purge has sent already, for a step that was delayed."""
        etas = {key: step.eta for key, (_, step) in failed.items() if step.eta}
        if not (etas and self._broker.delivers_purged):
            return set()
        reported = await self._store.revoked_among(list(etas))
        if comes_again:
            now = time.time()
            await self._store.revoke(
                {key: max(0, eta - now) + UNFINISHED_TTL for key, eta in etas.items()}
            )
        return reported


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
    for start in range(0, len(claims), MAX_ITEMS):
        page = claims[start : start + MAX_ITEMS]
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
