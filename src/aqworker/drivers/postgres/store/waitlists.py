"""Waitlists in PostgreSQL. 60_waitlists.sql and the files after it have their logic."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from aqworker.drivers.broker import PAGE, PAGE_BYTES
from aqworker.drivers.postgres.broker.rows import pages
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.postgres.floor import Floor
from aqworker.drivers.postgres.leases import LeaseRow, PostgresLeases
from aqworker.drivers.postgres.names import escaped, unescaped
from aqworker.drivers.postgres.store.calls import Calls, Row
from aqworker.drivers.scans import Listed, MessageState, ScanPosition, ScanRequest
from aqworker.drivers.subscriptions import Unsubscribe
from aqworker.drivers.waitlists import (
    SAMPLE,
    Change,
    Counts,
    Hold,
    Holdups,
    Sampled,
    Settlement,
    Stored,
    Taken,
    TakeReply,
    TakeRequest,
    Waiter,
    Waitlists,
)
from aqworker.errors import BrokerUnavailable
from aqworker.runtime.timing import spawn, stop, wait_for_event

_COUNTED_AT_ONCE = 50_000
_TURN_COLUMNS = 11

_Floors = dict[str, tuple[float, float]]
"""By queue, where the due times of its lines begin, and those of its delays."""


class PostgresWaitlists(Waitlists):
    def __init__(
        self, connection: PostgresConnection, calls: Calls, leases: PostgresLeases
    ) -> None:
        self.lease_health = leases.lease_health
        self._postgres = connection
        self._calls = calls
        self._leases = leases
        self._owner = leases.new_owner()
        self._floors: dict[str, Floor[_Floors]] = defaultdict(lambda: Floor({}))
        """By track."""
        self._unanswered: set[int] = set()
        self._watching: set[asyncio.Task[NoReturn]] = set()

    async def put(self, waiters: Sequence[Waiter]) -> list[str]:
        jobs: list[str] = []
        for page in pages(waiters, lambda each: len(each.body)):
            answers = await asyncio.gather(*map(self._put, page))
            self._ring({escaped(each.lane.queue) for each in page})
            for waiter, (merged_into,) in zip(page, answers, strict=True):
                jobs.append(merged_into.decode() if merged_into else waiter.job)
        return jobs

    async def take_lease(self, on_lost: Callable[[], None]) -> None:
        await self._leases.acquire(LeaseRow(self._owner), on_lost, for_permits=True)

    async def take(self, request: TakeRequest) -> TakeReply:
        try:
            reply = await self._take(request)
            rows = list(zip(*reply[-8:], strict=True)) if reply["jobs"] else []
            if len(rows) < reply["taken"]:  # the reply was full
                rest = (self._owner, request.number, len(rows), reply["taken"])
                query = "SELECT * FROM aqworker.read_taken($1, $2, $3, $4)"
                rows += await self._postgres.fetch(query, *rest)
        except (asyncio.CancelledError, BrokerUnavailable) as error:
            if getattr(error, "outcome_unknown", True):
                self._unanswered.add(request.number)
            raise
        moment = reply["moment"]
        taken = [
            Taken(job.decode(), unescaped(queue), body, merged, turn, crashes, started, at - moment)
            for job, queue, body, merged, turn, crashes, started, at in rows
        ]
        return TakeReply(taken, max(0, reply["next_due"]))

    async def held(self) -> list[Hold]:
        if numbers := list(self._unanswered):
            await self._calls.call("fence_requests", self._owner, numbers)
            self._unanswered.difference_update(numbers)
        rows = await self._postgres.fetch("SELECT * FROM aqworker.read_holds($1)", self._owner)
        return [Hold(job.decode(), turn, number) for job, turn, number in rows]

    async def mark_started(self, hold: Hold) -> bool:
        (stands,) = await self._calls.ask("mark_keyed_started", self._owner, *_hold_row(hold))
        return bool(stands)

    async def settle(self, settlements: Sequence[Settlement]) -> list[bool]:
        effects: list[bool] = []
        for page in pages(settlements, lambda s: len(s.successor.body) if s.successor else 0):
            holds = [(*_hold_row(s.hold), s.change.name, s.ahead, s.began) for s in page]
            turns = [
                _turn_row(s.successor) for s in page if s.successor and s.change is Change.REPLACE
            ]
            successors = list(zip(*turns, strict=True)) or [()] * _TURN_COLUMNS
            columns = (*zip(*holds, strict=True), *successors)
            ((done, stirred),) = await self._calls.call("settle_keyed", self._owner, *columns)
            self._ring(stirred)
            effects += done
        return effects

    async def hold_back(self, limit: str, limit_key: str, seconds: float) -> None:
        await self._calls.call("hold_back", limit, limit_key, seconds)

    async def book_start(self, limit: str, limit_key: str, interval: float) -> float | None:
        ((wait,),) = await self._calls.call("book_start", limit, limit_key, interval)
        return None if wait is None else float(wait)

    async def hurry(self, jobs: Sequence[str]) -> None:
        for (stirred,) in await self._calls.call_for("hurry_keyed", [(j.encode(),) for j in jobs]):
            self._ring(stirred)

    async def hurry_tagged(self, tags: Sequence[str]) -> None:
        hurried = PAGE
        while hurried == PAGE:
            ((hurried, stirred),) = await self._calls.call("hurry_tagged", list(tags), PAGE)
            self._ring(stirred)

    def watch(self, queue: str, on_change: Callable[[], None]) -> Unsubscribe:
        rung = asyncio.Event()
        unwatch = self._postgres.watch(_bell(escaped(queue)), rung)
        self._watching.add(task := spawn(self._pass_on(rung, on_change)))
        task.add_done_callback(self._watching.discard)

        def unsubscribe() -> None:
            unwatch()
            task.cancel()

        return unsubscribe

    async def count(self, queue: str) -> Counts:
        counts, after = Counts(0, 0, 0), ["", 0]
        while after[0] is not None:
            (row,) = await self._calls.call("count_keyed", escaped(queue), *after, _COUNTED_AT_ONCE)
            after, counts = row[:2], Counts(*map(sum, zip(counts, row[2:], strict=True)))
        return counts

    async def queues(self) -> set[str]:
        return {unescaped(queue) for (queue,) in await self._calls.call("keyed_queues")}

    async def holdups(self, queue: str) -> Holdups:
        pages, after = [], [0.0, 0]
        while after[0] is not None:
            (row,) = await self._calls.call(
                "keyed_holdups", escaped(queue), *after, _COUNTED_AT_ONCE
            )
            after = row[:2]
            pages.append(row[2:])
        fell_due, behind, limited, ages = zip(*pages, strict=True)
        return Holdups(sum(fell_due), sum(behind), sum(limited), max(age or 0 for age in ages))

    async def sample(self, queue: str, one_in: int) -> list[Sampled]:
        rows = await self._calls.call("sample_keyed", escaped(queue), one_in, SAMPLE)
        return [Sampled(due, place, MessageState(kind), *keys) for due, place, kind, *keys in rows]

    async def purge(self, queue: str) -> list[Stored]:
        while page := await self._calls.call("list_purgeable", escaped(queue), PAGE, PAGE_BYTES):
            jobs, body_ids, *_ = zip(*page, strict=True)
            ((removed, stirred),) = await self._calls.call("purge_keyed", jobs, body_ids)
            self._ring(stirred)
            if purged := [
                Stored(job.decode(), queue, body, merged)
                for job, _, body, merged in itertools.compress(page, removed)
                if body is not None
            ]:
                return purged
        return []

    async def close(self) -> None:
        await stop(*self._watching)

    async def _read(self, queue: str, span: ScanRequest) -> list[Listed]:
        start = (span.due, span.time, span.serial_64)
        rows = await self._calls.call(
            "scan_keyed", escaped(queue), *start, span.most, span.max_bytes
        )
        return _listed(queue, rows)

    def _put(self, waiter: Waiter) -> asyncio.Future[Any]:
        row = (waiter.job.encode(), waiter.max_delay, *_turn_row(waiter))
        return self._calls.ask("put_keyed", *row, size=len(waiter.body))

    async def _take(self, request: TakeRequest) -> Any:
        floor, queues = self._floors[request.track], list(dict.fromkeys(request.queues))
        known = floor.start()
        floors = [known.get(queue, (0, 0)) for queue in queues]
        terms = list(zip(*request.terms.values(), strict=True)) or [(), (), ()]
        (reply,) = await self._calls.call(
            "take_keyed",
            *(self._owner, request.number, request.most, request.max_bytes),
            *(list(map(escaped, queues)), request.track, list(request.terms), *terms),
            *(list(zip(*floors, strict=True)) or [(), ()]),
        )
        if reply["taken"] is None:
            raise BrokerUnavailable(f"this worker has no lease on {self._postgres.url}")
        reached = zip(reply["line_floors"], reply["delay_floors"], strict=True)
        floor.advance(known | dict(zip(queues, reached, strict=True)), reply["seek_time"])
        self._ring(reply["stirred"])
        return reply

    async def _pass_on(self, rung: asyncio.Event, on_change: Callable[[], None]) -> NoReturn:
        """A ring can be lost, and an eviction rings no bell, so every poll counts as news too."""
        while True:
            await wait_for_event(rung, self._postgres.poll_interval)
            rung.clear()
            on_change()

    def _ring(self, escaped_queues: Iterable[str]) -> None:
        for queue in escaped_queues:
            self._postgres.ring(_bell(queue))


def _bell(escaped_queue: str) -> str:
    return f"waitlists:{escaped_queue}"


def _listed(queue: str, rows: Iterable[Any]) -> list[Listed]:
    return [
        Listed(ScanPosition(due, place), queue, body, MessageState(standing), (job or b"").decode())
        for due, place, body, standing, job in rows
    ]


def _hold_row(hold: Hold) -> Row:
    return hold.job.encode(), hold.turn, hold.number


def _turn_row(waiter: Waiter) -> Row:
    lane, keys = waiter.lane, (waiter.limit_key, waiter.fair_key, waiter.sequence)
    message = (waiter.turn, waiter.delay, waiter.body, waiter.priority)
    return (*message, escaped(lane.queue), lane.track, waiter.task, *keys, " ".join(waiter.tags))
