"""What stands in for the store where the broker cannot be one and no other is set."""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from aqworker.drivers.journals import Journals, Woken
from aqworker.drivers.store import Entry, Store
from aqworker.drivers.subscriptions import Unsubscribe
from aqworker.drivers.timetable import Timetable
from aqworker.drivers.waitlists import Counts, TakeReply, TakeRequest, Waitlists
from aqworker.errors import no_store


async def _nothing(*_: Any, **__: Any) -> None:
    return None


async def _empty(*_: Any, **__: Any) -> list[Any]:
    return []


async def _zero(*_: Any, **__: Any) -> int:
    return 0


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise no_store("this task")


class _NoWaitlists(Waitlists):
    take_lease = hurry = hurry_tagged = _nothing
    held = purge = sample = _read = _empty
    put = mark_started = settle = hold_back = book_start = _refuse

    async def take(self, request: TakeRequest) -> TakeReply:
        return TakeReply([], math.inf)

    def watch(self, queue: str, on_change: Callable[[], None]) -> Unsubscribe:
        return lambda: None

    async def count(self, queue: str) -> Counts:
        return Counts(0, 0, 0)

    async def queues(self) -> set[str]:
        return set()


class _NoJournals(Journals):
    head = end = forget_items = dismiss = wake = _nothing
    suspended = _empty
    count = _zero
    open = append = emit = suspend = remind = post = entries = items = follow = _refuse

    async def hand_over(self, key: str, old: str, new: str, ttl: float) -> bool:
        return False

    async def take_due(self, lease: float) -> tuple[list[Woken], float]:
        return [], math.inf

    async def queues(self) -> set[str]:
        return set()


class _NoTimetable(Timetable):
    apply = read = advance = scan = _refuse

    async def upcoming(self, until: int | None, limit: int | None) -> dict[str, int]:
        return {}


class NoStore(Store):
    """Reads find nothing and writes are dropped, so callers need not ask whether there is a store.

    What would be wrong without a store, such as a claim, raises. A driver adds the revocations.
    """

    keeps_records = False

    def __init__(self) -> None:
        self.waitlists = _NoWaitlists()
        self.journals = _NoJournals()
        self.timetable = _NoTimetable()

    connect = read = expire = prolong = overwrite = unlist_claim = _nothing
    claims = _empty
    claim = list_claim = time_left = follow = join = joined = set_paused = _refuse

    async def paused_queues(self) -> set[str]:
        return set()

    def write(self, entries: Sequence[Entry]) -> asyncio.Future[Any]:
        return asyncio.gather()

    _write = write
