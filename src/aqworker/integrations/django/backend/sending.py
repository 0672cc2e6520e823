"""Sending a job, which inside `atomic()` must neither start early nor outlive a rollback."""

import time
from dataclasses import dataclass

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from aqworker.client import Client
from aqworker.client.commit import nothing_enqueued
from aqworker.client.plans import Draft, Plan
from aqworker.client.transactions.django import DjangoAdapter
from aqworker.errors import InvalidArgument
from aqworker.integrations.django.backend.options import TaskResult
from aqworker.integrations.django.backend.signals import TaskSignal


@dataclass
class Sending:
    """One enqueue. Calling it sends the job, or leaves it as a hook for the next commit."""

    client: Client
    draft: Draft
    enqueued: TaskSignal
    _is_sent: bool = False

    @property
    def result(self) -> TaskResult:
        return self.enqueued.result

    async def send_async(self) -> None:
        """Django has no transactions in async code."""
        await self._send()
        await self.enqueued.asend()

    def send_now(self) -> None:
        if not self._is_sent:
            self.client.run_sync(self._send)
        self.enqueued.send()

    def send_on_commit(self) -> None:
        if unfinished := _open_transactions():
            self.client.run_sync(lambda: self._stage(unfinished))
        self()

    def __call__(self) -> None:
        """Where several databases have a transaction, the job waits for each in turn."""
        if unfinished := _open_transactions():
            unfinished[0].on_commit(self)
        else:
            self.send_now()

    async def _send(self) -> None:
        self.draft.delay = max(0, (self.draft.message.eta or 0) - time.time())
        await self.client.send(Plan([self.draft]))

    async def _stage(self, unfinished: list[BaseDatabaseWrapper]) -> None:
        """Put the job in the transaction itself if that can be done, so that no crash loses it."""
        transaction = DjangoAdapter(unfinished[0])
        if len(unfinished) == 1 and await self._can_hold_jobs(transaction):
            await self.client.send(Plan([self.draft], transaction=transaction))
            self._is_sent = True
        else:  # what is wrong with the job is raised now, while that can still cause a rollback
            self.client.session().producer.prepare(Plan([self.draft]))

    async def _can_hold_jobs(self, transaction: DjangoAdapter) -> bool:
        if (outbox := self.client.session().backend.outbox) is None:
            return False
        try:
            with nothing_enqueued():
                async with transaction.turn() as turn:
                    await outbox.check(turn)
        except InvalidArgument:  # it is another database than the outbox's, or is read-only
            return False
        return True


def uncommitted(id: str) -> TaskResult | None:
    """Return the result of a job that waits for a transaction of this thread."""
    hooks = (hook for each in _open_transactions() for _, hook, _ in each.run_on_commit)
    return next((h.result for h in hooks if isinstance(h, Sending) and h.result.id == id), None)


def _open_transactions() -> list[BaseDatabaseWrapper]:
    """The blocks that `TestCase` puts around a test never commit, and so do not count."""
    return [
        each
        for each in connections.all(initialized_only=True)
        if not all(block._from_testcase for block in each.atomic_blocks)  # type: ignore[attr-defined]
    ]
