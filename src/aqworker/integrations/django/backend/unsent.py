"""The table of unsent tasks, which is the outbox of any database that has no other.

A job's row is inserted in the caller's transaction. After the commit, the sender relays that row
itself. Workers relay the leftovers of senders that have died, or could not reach the broker.
Both use the ordinary `Relay`, so a job that is published twice runs once.
"""

import asyncio
import contextlib
import functools
import secrets
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from django.apps import apps
from django.db import Error, connections, transaction
from django.db.models import Q, QuerySet
from django.db.models.functions import Length

from aqworker.client.portal import WaitingCaller
from aqworker.client.prepare import PreparedJob, pending_record
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import PAGE, PAGE_BYTES, Lane, Outgoing
from aqworker.drivers.outbox import OutboxRow, RowSource
from aqworker.errors import AqworkerError, ImproperlyConfigured
from aqworker.formats.message import decode_or_none
from aqworker.formats.records import Failure, Record
from aqworker.runtime.green import RealThreads

if TYPE_CHECKING:
    from aqworker.integrations.django.models import UnsentTask

T = TypeVar("T")

_POLL = 5.0
"""How often a worker looks for leftovers, which only a failure leaves."""


@dataclass(frozen=True)
class Table:
    """One deployment's rows in one database. Its methods block, and use this thread's connection.

    Apart from `insert`, none needs a transaction, a row lock or anything that a database may lack.
    None sends a model's signal, since a receiver for every model may itself enqueue a task.
    """

    alias: str
    namespace: str

    def insert(self, job: PreparedJob) -> "UnsentTask":
        """Add a row to the open transaction, and return it. An error leaves that usable."""
        lane, message, rows = job.outgoing.lane, job.message, self._rows()
        row = rows.model(
            namespace=self.namespace,
            job_id=message.id,
            queue=lane.queue,
            track=lane.track,
            message=job.outgoing.body,
            eta=message.eta,
        )
        try:
            with transaction.atomic(self.alias):
                rows.bulk_create([row])
                if row.pk is None:  # MySQL does not return it
                    row.pk = rows.values_list("id", flat=True).get(job_id=message.id)
                return row
        except Error as error:
            advice = (
                f"If tasks need not wait for the transactions of {self.alias!r}, list the other "
                "databases in the backend's option 'wait_for_commit'"
            )
            with contextlib.suppress(Error):
                if not self._exists():
                    raise ImproperlyConfigured(
                        f"the database {self.alias!r} has no table {self._name}, which a task that "
                        "is enqueued in a transaction needs. Nothing was enqueued. Run `manage.py "
                        f"migrate --database {self.alias}`, and let any router allow the app "
                        f"'aqworker' there. {advice}"
                    ) from None
            error.add_note(f"The task could not be written to the transaction. {advice}")
            raise

    def rehearse(self, job: PreparedJob) -> None:
        """Raise what `insert` would raise, and write nothing."""
        with transaction.atomic(self.alias):
            self.insert(job)
            transaction.set_rollback(True, self.alias)

    def find(self, job_id: str) -> Record | None:
        """Return a job's PENDING record. A database that cannot be read is passed over."""
        with contextlib.suppress(Exception), _keeping_transaction_usable(self.alias):
            row = self._rows().filter(job_id=job_id).first()
            if row and (message := decode_or_none(bytes(row.message))) and message.tracked:
                return pending_record(message, row.queue)
        return None

    def take_leftovers(self, seconds: float) -> tuple[list[OutboxRow], bool]:
        """Return a page of rows, and whether there may be more.

        A row that no worker has noticed yet may have committed just now, however old it is.
        So it is first left to its sender for `seconds`.
        """
        now, token = time.time(), secrets.token_hex(16)
        is_new, is_due = Q(held_until=None), Q(held_until__lte=now)
        try:
            found = self._rows().filter(is_new | is_due).order_by("id")
            sizes = list(found.values_list("id", Length("message"))[:PAGE])
        except Error:
            if self._exists():
                raise
            return [], False  # no sender can have written to this database either
        if not (ids := list(_within_page_bytes(sizes))):
            return [], False
        page = self._rows(ids)
        page.filter(is_due).update(held_until=now + seconds, taken_by=token)
        page.filter(is_new).update(held_until=now + seconds)
        rows = [_to_relay(row) for row in page.filter(taken_by=token).order_by("id")]
        return rows, bool(rows) or len(ids) == PAGE or len(ids) < len(sizes)

    def hold(self, ids: Sequence[int], seconds: float) -> None:
        self._rows(ids).update(held_until=time.time() + seconds)

    def delete(self, ids: Sequence[int]) -> None:
        self._delete(self._rows(ids))

    def delete_own(self, id: int) -> bool:
        """Delete a sender's row, and return whether no worker had taken it."""
        was_untaken = self._delete(self._rows([id]).filter(taken_by=None))
        if not was_untaken:
            self.delete([id])
        return bool(was_untaken)

    @property
    def _name(self) -> str:
        return str(self._rows().model._meta.db_table)

    def _delete(self, rows: "QuerySet[UnsentTask]") -> int:
        """With a receiver, `delete` would select the rows first, and delete them even if taken."""
        return rows._raw_delete(self.alias)

    def _exists(self) -> bool:
        introspection = connections[self.alias].introspection
        return self._name in introspection.table_names()

    def _rows(self, ids: Sequence[int] | None = None) -> "QuerySet[UnsentTask]":
        """The model is looked up late, since a backend can be made while the apps are loading."""
        try:
            model = apps.get_model("aqworker", "UnsentTask")
        except LookupError:
            problem = "add 'aqworker.integrations.django' to Django's INSTALLED_APPS"
            raise ImproperlyConfigured(problem) from None
        rows: QuerySet[UnsentTask] = model.objects.using(self.alias).filter(
            namespace=self.namespace
        )
        return rows if ids is None else rows.filter(id__in=ids)


def tables(conf: Settings, aliases: Iterable[str]) -> list[Table]:
    """Return the tables to look in. A test harness keeps its jobs to itself."""
    if conf.broker in Backend.stand_in_outboxes:
        return []
    real = (each for each in aliases if not connections.settings[each]["ENGINE"].endswith(".dummy"))
    return [Table(alias, conf.namespace) for alias in real]


class _Source(RowSource):
    def __init__(self, table: Table) -> None:
        self._table = table

    async def postpone(self, rows: Sequence[OutboxRow], seconds: float) -> None:
        if rows:
            await self._run(self._table.hold, [row.receipt for row in rows], seconds)

    async def _run(self, method: Callable[..., T], *arguments: object) -> T:
        """A relay outlives only aqworker's own errors, and no database may stop a worker."""
        try:
            return await self._off_the_loop(functools.partial(method, *arguments))
        except Exception as error:
            problem = f"the database {self._table.alias!r} failed: {Failure.of(error)}"
            raise AqworkerError(problem) from error

    @abstractmethod
    async def _off_the_loop(self, function: Callable[[], T]) -> T: ...


class OwnRow(_Source):
    """The row that a sender has just committed. It is reached through that sender's connection."""

    def __init__(self, table: Table, row: "UnsentTask", sender: WaitingCaller) -> None:
        super().__init__(table)
        self._row, self._sender = _to_relay(row), sender

    async def take(self, seconds: float) -> list[OutboxRow]:
        """This needs no query, since workers leave a new row alone for as long."""
        return [self._row]

    async def remove(self, rows: Sequence[OutboxRow]) -> set[int]:
        if not rows:
            return set()
        was_untaken = await self._run(self._table.delete_own, self._row.receipt)
        return {self._row.receipt} if was_untaken else set()

    async def _off_the_loop(self, function: Callable[[], T]) -> T:
        return await self._sender.run(function)


class Leftovers(_Source):
    """The rows that their senders have not deleted, for a worker. It keeps no connection open."""

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._next_look = 0.0

    async def take(self, seconds: float) -> list[OutboxRow]:
        if time.monotonic() < self._next_look:
            return []
        rows, may_have_more = await self._run(self._table.take_leftovers, seconds)
        self._next_look = 0 if may_have_more else time.monotonic() + _POLL
        return rows

    async def remove(self, rows: Sequence[OutboxRow]) -> set[int]:
        """No row counts as taken only once, because its sender may have published it too."""
        if rows:
            await self._run(self._table.delete, [row.receipt for row in rows])
        return set()

    async def _off_the_loop(self, function: Callable[[], T]) -> T:
        def call() -> T:
            with contextlib.closing(connections[self._table.alias]):
                return function()

        return await asyncio.wrap_future(RealThreads().submit(call))


def _to_relay(row: "UnsentTask") -> OutboxRow:
    delay = max(0, (row.eta or 0) - time.time())
    outgoing = Outgoing(Lane(row.queue, row.track), bytes(row.message), delay)
    return OutboxRow(row.id, outgoing, None, is_repeat=row.taken_by is not None)


def _within_page_bytes(sizes: Iterable[tuple[int, int]]) -> Iterator[int]:
    """Yield the ids, up to and including the one that takes the page past its size."""
    total = 0
    for id, size in sizes:
        if total < PAGE_BYTES:
            yield id
        total += size


def _keeping_transaction_usable(alias: str) -> contextlib.AbstractContextManager[object]:
    """On PostgreSQL a failed query aborts the transaction, unless it has a savepoint."""
    is_needed = connections[alias].in_atomic_block
    return transaction.atomic(alias) if is_needed else contextlib.nullcontext()
