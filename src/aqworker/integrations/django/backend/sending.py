"""Sending a job, which inside `atomic()` must run if and only if the transaction commits.

So the job is written in the transaction: to aqworker's outbox if the database has that, and else
to the table of unsent tasks. Of several databases' transactions, it is written in the last to
commit, once the others have.
"""

import functools
import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from aqworker.client import Client
from aqworker.client.commit import nothing_enqueued
from aqworker.client.plans import Draft, Plan
from aqworker.client.portal import waiting_caller
from aqworker.client.transactions.django import DjangoAdapter
from aqworker.errors import AqworkerError, InvalidArgument
from aqworker.integrations.django.backend.options import TaskResult
from aqworker.integrations.django.backend.signals import TaskSignal
from aqworker.integrations.django.backend.unsent import OwnRow, Table
from aqworker.worker.relay.relay import Relay

if TYPE_CHECKING:
    from aqworker.integrations.django.models import UnsentTask

logger = logging.getLogger("aqworker")

_PAUSE_AFTER_FAILURE = 5.0
"""For this long, committed jobs are left to the workers. Else each would wait for a timeout."""


@dataclass
class Sending:
    """One enqueue."""

    client: Client
    draft: Draft
    enqueued: TaskSignal
    _awaited: list["_CommitHook"] = field(default_factory=list)
    """A hook for each transaction that has yet to commit."""
    _is_written: bool = False
    _unsent: "tuple[Table, UnsentTask] | None" = None
    """Where its row is, if it was written to the table of unsent tasks."""
    _paused_until: ClassVar[float] = 0

    @property
    def result(self) -> TaskResult:
        return self.enqueued.result

    async def send_async(self) -> None:
        """Django has no transactions in async code."""
        await self.client.send(self._plan())
        await self.enqueued.asend()

    def send(self, aliases: Collection[str]) -> None:
        """Send the job once these databases' open transactions have committed."""
        databases = [each for each in _in_transaction() if each.alias in aliases]
        if len(databases) > 1:  # so that a mistake is raised while it can still cause a rollback
            self.client.run_sync(lambda: self._rehearse(databases))
        self._awaited = [_CommitHook(each, self) for each in databases]
        self._advance()
        for hook in self._awaited:
            hook.database.on_commit(hook)
            if len(databases) > 1:
                _EarlyHook(hook).register()

    def on_commit(self, committed: "_CommitHook") -> None:
        self._awaited.remove(committed)
        if not any(hook.is_rolled_back for hook in self._awaited):
            still_open = _in_transaction()  # under a TestCase, a test runs the hooks by hand
            self._awaited = [hook for hook in self._awaited if hook.database in still_open]
            self._advance()

    def _advance(self) -> None:
        run = self.client.run_sync
        if len(self._awaited) == 1:
            run(lambda: self._write(DjangoAdapter(self._awaited[0].database)))
            self._is_written = True
        elif not self._awaited:
            if unsent := self._unsent:
                run(lambda: self._relay(*unsent))
            elif not self._is_written:
                run(lambda: self.client.send(self._plan()))
            self.enqueued.send()

    async def _write(self, transaction: DjangoAdapter) -> None:
        if await self._has_outbox(transaction):
            await self.client.send(self._plan(transaction))
            return
        producer, plan = self.client.session().producer, self._plan()
        with self.client.through_middleware(plan):
            (job,) = producer.prepare(plan).jobs
            table = self._table(transaction.connection.alias)
            self._unsent = table, await transaction.run(lambda: table.insert(job))

    async def _rehearse(self, databases: list[BaseDatabaseWrapper]) -> None:
        (job,) = self.client.session().producer.prepare(self._plan()).jobs
        for each in databases:
            if not await self._has_outbox(transaction := DjangoAdapter(each)):
                await transaction.run(functools.partial(self._table(each.alias).rehearse, job))

    async def _has_outbox(self, transaction: DjangoAdapter) -> bool:
        if (outbox := self.client.session().backend.outbox) is None:
            return False
        try:
            with nothing_enqueued():
                async with transaction.turn() as turn:
                    await outbox.check(turn)
        except InvalidArgument:  # it is another database than the outbox's, or is read-only
            return False
        return True

    async def _relay(self, table: Table, row: "UnsentTask") -> None:
        """Send the committed row now. A failure is not raised, since a worker will send it then."""
        if time.monotonic() < Sending._paused_until:
            return
        sender = waiting_caller.get()
        assert sender is not None
        source = OwnRow(table, row, sender)
        try:
            backend = self.client.session().backend
            await Relay(source, backend, self.client.settings, _leave_to_a_worker).relay_page()
        except AqworkerError as error:
            Sending._paused_until = time.monotonic() + _PAUSE_AFTER_FAILURE
            logger.warning("%s. Workers will send the committed tasks", str(error).rstrip("."))

    def _plan(self, transaction: DjangoAdapter | None = None) -> Plan:
        self.draft.delay = max(0, (self.draft.message.eta or 0) - time.time())
        return Plan([self.draft], transaction=transaction)

    def _table(self, alias: str) -> Table:
        return Table(alias, self.client.settings.namespace)


@dataclass(eq=False)
class _CommitHook:
    database: BaseDatabaseWrapper
    sending: Sending

    def __call__(self) -> None:
        if self in self.sending._awaited:
            self.sending.on_commit(self)

    @property
    def is_rolled_back(self) -> bool:
        """Django drops a hook when its savepoint is rolled back."""
        return self.database.needs_rollback or self not in _hooks_of(self.database)


@dataclass(eq=False)
class _EarlyHook:
    """Reports a commit that is not the last, before the app's own hooks run.

    If one of those raises, Django drops the hooks after it, and that would read as a rollback.
    """

    hook: _CommitHook

    def register(self) -> None:
        database = self.hook.database
        if any(block._from_testcase for block in database.atomic_blocks):  # type: ignore[attr-defined]
            return  # `captureOnCommitCallbacks` finds new hooks by their places in the list
        place = sum(isinstance(each, _EarlyHook) for each in _hooks_of(database))
        database.on_commit(self)
        database.run_on_commit.insert(place, database.run_on_commit.pop())

    def __call__(self) -> None:
        if len(self.hook.sending._awaited) > 1:
            self.hook()


def uncommitted(id: str) -> TaskResult | None:
    """Return the result of a job that waits for a transaction of this thread."""
    for database in _in_transaction():
        for hook in _hooks_of(database):
            if isinstance(hook, _CommitHook) and hook.sending.result.id == id:
                is_dropped = any(each.is_rolled_back for each in hook.sending._awaited)
                return None if is_dropped else hook.sending.result
    return None


def _hooks_of(database: BaseDatabaseWrapper) -> list[Callable[[], object]]:
    return [hook for _, hook, _ in database.run_on_commit]


def _in_transaction() -> list[BaseDatabaseWrapper]:
    """The blocks that `TestCase` puts around a test never commit, and so do not count."""
    return [
        each
        for each in connections.all(initialized_only=True)
        if not all(block._from_testcase for block in each.atomic_blocks)  # type: ignore[attr-defined]
    ]


async def _leave_to_a_worker(*_: object) -> bool:
    """Only a worker makes a dead letter of a job that is too large for the broker."""
    return False
