"""One call of `app.jobs.list`: which sources it needs, and what none of them can tell."""

from collections.abc import Sequence
from dataclasses import dataclass

from aqworker.client import Client
from aqworker.client.backfill import backfill
from aqworker.drivers.history import Position
from aqworker.errors import BrokerUnavailable
from aqworker.formats.records import JobState, Record
from aqworker.history.buried import Buried
from aqworker.history.criteria import QUEUED_STATES, Criteria
from aqworker.history.cursors import Cursor
from aqworker.history.paging import JobPage, Merge, Source
from aqworker.history.queued import Delayed, Due, Inspector, Windows
from aqworker.history.running import Running, Workers
from aqworker.history.stored import Stored
from aqworker.queues import Queues

_NO_STORE = (
    "With no store, only dead letters, delayed tasks and what workers hold are listed. For the "
    "rest, set store='redis://...' or 'postgresql://...' on the App, or AQWORKER_STORE_URL."
)
_TURNED_OFF = (
    "The setting `history` is off, so only dead letters and the tasks in queues and workers are "
    "listed."
)
_NO_RECORD = (
    "Jobs that keep no result, later steps of workflows and jobs sent by release 0.1 may be "
    "missing."
)


@dataclass
class Lister:
    client: Client
    queues: Queues
    criteria: Criteria
    cursor: Cursor
    limit: int
    seconds: float

    def __post_init__(self) -> None:
        self._backend = backend = self.client.session().backend
        self._store_lists = backend.store.keeps_records and self.client.settings.history
        self._workers = Workers(self.client)
        self._wants_due = self.criteria.wants(*QUEUED_STATES)

    @property
    def _wants_delayed(self) -> bool:
        return self._wants_due or self.criteria.delayed

    async def page(self) -> JobPage:
        if self.criteria.wants(JobState.REVOKED) and not self._wants_due:
            # A revoked job with no record is known only by its message, until a worker drops that.
            self._wants_due = bool(await self._backend.store.revocations(1))
        every_queue = await self.queues.names()
        queues = [self.criteria.queue] if self.criteria.queue else every_queue
        notes = [*self._caveats(), *await self._unlisted(every_queue), *await self._staged(queues)]
        sources = self._sources(queues)
        try:
            merge = Merge(sources, self.cursor, self.criteria.hides)
            page = await merge.page(self.limit, self.seconds)
        finally:
            for source in sources:
                await source.close()
        page.notes = (*notes, *self._workers.notes, *page.notes)
        return page

    def _sources(self, queues: Sequence[str]) -> list[Source]:
        criteria, mark_of, broker = self.criteria, self.cursor.mark, self._backend.broker
        windows = self._windows(queues)
        sources: list[Source] = [*windows]

        def complete(record: Record) -> Record:
            for each in windows:
                record = record if record.args else each.complete(record)
            return record

        if self._store_lists and (mark := mark_of(Stored.name)):
            sources.append(Stored(mark, self._backend.store, criteria, self.limit, complete))
        is_held_unseen = broker.due_caveat is not None or not self._wants_due
        wants_held = criteria.wants(JobState.STARTED, *QUEUED_STATES)
        if is_held_unseen and wants_held and (mark := mark_of(Running.name)):
            every = not self._store_lists
            sources.append(Running(mark, self._workers, criteria, self.limit, every))
        wants_buried = criteria.wants(JobState.FAILURE, JobState.REVOKED)
        if wants_buried and not self._store_lists and (mark := mark_of(Buried.name)):
            sources.append(Buried(mark, broker, queues, criteria, self.limit, self.seconds))
        return sources

    def _windows(self, queues: Sequence[str]) -> list[Windows]:
        lanes = [lane for queue in queues for lane in self.queues.lanes(queue)]
        inspector = Inspector(self._backend, self._workers.holding)
        terms = Position(*self.cursor.ceiling), inspector, lanes, self.criteria, self._store_lists
        windows: list[Windows] = []
        if self._wants_due and (mark := self.cursor.mark(Due.name)):
            windows.append(Due(mark, *terms))
        if self._wants_delayed and (mark := self.cursor.mark(Delayed.name)):
            windows.append(Delayed(mark, *terms))
        return windows

    def _caveats(self) -> list[str]:
        broker, notes = self._backend.broker, []
        if not self._store_lists:
            notes.append(_TURNED_OFF if self._backend.store.keeps_records else _NO_STORE)
        caveats = [
            self._wants_due and broker.due_caveat,
            self._wants_delayed and broker.delayed_caveat,
        ]
        if said := " ".join(each for each in caveats if each):
            notes.append(f"{_NO_RECORD} {said}" if self._store_lists else said)
        return notes

    async def _unlisted(self, queues: Sequence[str]) -> list[str]:
        """Return notes on the jobs that are on their way into the store's list."""
        if not self._store_lists:
            return []
        return await backfill(self._backend, self.client.settings, queues, self.seconds / 2)

    async def _staged(self, queues: Sequence[str]) -> list[str]:
        if (outbox := self._backend.outbox) is None or not self.criteria.wants(JobState.PENDING):
            return []
        try:
            backlog = await outbox.backlog()
        except BrokerUnavailable:
            return ["The outbox cannot be read. Any jobs that wait there are not listed."]
        if count := sum(backlog[queue][0] for queue in queues if queue in backlog):
            return [
                f"Jobs in the outbox are listed once a worker has relayed them: {count:,} wait."
            ]
        return []
