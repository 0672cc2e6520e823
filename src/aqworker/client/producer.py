"""Sending on one event loop: arrange for results, prepare, commit."""

import contextlib
import os
import socket
from collections.abc import Awaitable, Sequence

from aqworker.client.claims import Claims
from aqworker.client.commit import Committer, nothing_enqueued
from aqworker.client.event_publisher import EventPublisher, introduce
from aqworker.client.plans import Draft, Plan
from aqworker.client.prepare import (
    Prepared,
    PreparedJob,
    ServerTraits,
    pending_record,
    prepare,
    prepare_draft,
)
from aqworker.client.result_channel import ResultChannel
from aqworker.client.staging import Stager
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.transaction import Transaction
from aqworker.errors import AqworkerError, BrokerUnavailable, no_outbox
from aqworker.runtime.timing import LogicalClock

_REPLY_PATIENCE = 1.0
"""How long an open transaction is held up for the sake of a result that comes as a reply."""


class Producer:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._broker = backend.broker
        self._settings = settings
        self._servers = ServerTraits(backend.broker.max_delay, backend.store.keeps_records)
        self._patience = 2 * settings.broker_connection_timeout
        self.claims = claims = Claims(backend, self._patience)
        self.committer = Committer(backend, claims, self._announce)
        self._stager = Stager(backend, backend.outbox, claims) if backend.outbox else None
        self._results: ResultChannel | None = None
        sender = f"gen{os.getpid()}@{socket.gethostname()}"
        self._events = EventPublisher(backend.broker, sender, LogicalClock())

    def prepare(self, plan: Plan) -> Prepared:
        return prepare(plan, self._settings, self._servers)

    def send(self, plan: Plan) -> Awaitable[None]:
        """Return once the broker has the plan's first messages. If one is invalid, none is sent."""
        if self._servers.keeps_records:
            return self.committer.commit(self.prepare(plan))
        return self._send_expecting_replies(plan)

    def send_one(self, draft: Draft) -> Awaitable[None]:
        if self._servers.keeps_records:
            return self.committer.commit_one(prepare_draft(draft, self._settings, self._servers))
        return self._send_expecting_replies(Plan([draft]))

    async def send_within(self, plan: Plan, transaction: Transaction) -> None:
        """Return once the transaction has the plan. The broker and the store may be down."""
        if self._stager is None:
            raise no_outbox(self._settings.broker)
        if not self._servers.keeps_records and (tracked := _tracked(plan)):
            channel = self._result_channel()
            with contextlib.suppress(AqworkerError):
                await channel.until_listening(_REPLY_PATIENCE)
            _expect_replies(tracked, channel)
            if not channel.is_listening:  # the jobs still run, and `result` says why it cannot tell
                channel.on_lost(channel.error or BrokerUnavailable("the broker did not answer"))
        await self._stager.stage(self.prepare(plan), transaction)

    async def close(self) -> None:
        if self._results is not None:
            self._results.close()
        await self.committer.close()
        await self._events.close(patience=1)

    async def _send_expecting_replies(self, plan: Plan) -> None:
        if tracked := _tracked(plan):
            if not (channel := self._result_channel()).is_listening:
                with nothing_enqueued():
                    await channel.until_listening(self._patience)
            _expect_replies(tracked, channel)
        await self.committer.commit(self.prepare(plan))

    def _result_channel(self) -> ResultChannel:
        if self._results is None or self._results.error:
            self._results = ResultChannel(self._broker)
        return self._results

    def _announce(self, sent: Sequence[PreparedJob]) -> None:
        for job in sent if self._settings.task_send_sent_event else ():
            queue = job.outgoing.lane.queue
            route = {"exchange": "", "routing_key": queue}
            self._events.send("task-sent", introduce(job.message, queue) | route)


def _tracked(plan: Plan) -> list[Draft]:
    return [draft for draft in (*plan.starts, *plan.later) if draft.message.tracked]


def _expect_replies(drafts: Sequence[Draft], channel: ResultChannel) -> None:
    """With no store, each message says where its worker is to send the job's records."""
    for draft in drafts:
        draft.message.reply_to = channel.topic
        draft.mailbox = channel.expect(pending_record(draft.message, draft.lane.queue))
