"""Finding delayed tasks, a page at a time."""

import asyncio
import contextlib
import math
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from aqworker.client.scans import message_of
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Lane
from aqworker.drivers.scans import ScanPosition, merged
from aqworker.drivers.store import Store
from aqworker.errors import BrokerUnavailable
from aqworker.formats import previews, revocations
from aqworker.formats.message import Message, decode, encode
from aqworker.formats.search import Search, text_of_message

SEARCH_TIME = 0.7
"""A page ends after this many seconds, so that a search through a long list shows its progress."""

_MOST_REVOCATIONS = 10_000


@dataclass(slots=True)
class DelayedTask:
    queue: str
    due: float
    message: Message
    """Its long arguments are cut, and its `hidden` is set unless its task is known not to hide."""
    revocation_keys: list[str]
    revoked: bool = False
    revoked_until: float | None = None
    """Set in place of `revoked` if its revocation lapses before it is due."""


@dataclass(slots=True)
class DelayedPage:
    tasks: list[DelayedTask] = field(default_factory=list)
    next: ScanPosition | None = None
    """Where the next page starts, or None at the end."""
    looked_at: int = 0
    unreadable: int = 0
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class DelayedFinder:
    backend: Backend
    unhidden: Container[str]
    """The tasks whose arguments may be shown and searched."""

    async def page(
        self, lanes: Sequence[Lane], search: Search, after: ScanPosition | None, limit: int
    ) -> DelayedPage:
        """Return the tasks that are due first. If time runs out, there are fewer than `limit`."""
        try:
            page = await self._read(lanes, search, after, limit, with_keyed=True)
            await _mark_revoked(self.backend.store, page.tasks)
        except BrokerUnavailable:  # if it is the store, the broker's tasks can still be shown
            page = await self._read(lanes, search, after, limit, with_keyed=False)
            page.notes.append(
                "The store does not answer, so keyed jobs and revocations are missing."
            )
        if page.unreadable:
            page.notes.append(f"Left out: {page.unreadable:,} that this release cannot read.")
        if caveat := self.backend.broker.delayed_caveat:
            page.notes.append(caveat)
        return page

    async def _read(
        self,
        lanes: Sequence[Lane],
        search: Search,
        after: ScanPosition | None,
        limit: int,
        with_keyed: bool,
    ) -> DelayedPage:
        queues = list(dict.fromkeys(lane.queue for lane in lanes if with_keyed))
        keyed = self.backend.store.waitlists.scan_delayed(queues, after)
        scan = merged(self.backend.broker.scan_delayed(lanes, after), keyed, due=False)
        page, deadline = DelayedPage(), None
        async with contextlib.aclosing(scan):
            async for found in scan:
                deadline = deadline or time.monotonic() + SEARCH_TIME
                if page.next and time.monotonic() > deadline:  # with no `next`, it reads as the end
                    return page
                for listed in found:
                    if (message := message_of(listed)) is None:
                        page.unreadable += 1
                    elif self._matches(message, search):
                        if len(page.tasks) == limit:
                            return page
                        page.tasks.append(_task(listed.queue, listed.position.time, message))
                    page.next, page.looked_at = listed.position, page.looked_at + 1
                await asyncio.sleep(0)
        page.next = None
        return page

    def _matches(self, message: Message, search: Search) -> bool:
        message.hidden |= message.task not in self.unhidden
        return not search or search.matches(text_of_message(message))


def _task(queue: str, due: float, message: Message) -> DelayedTask:
    short = decode(previews.abridged(encode(message)))
    return DelayedTask(queue, due, short, revocations.covering(message))


async def _mark_revoked(store: Store, tasks: Sequence[DelayedTask]) -> None:
    keys = list({key for task in tasks for key in task.revocation_keys})
    if not (keys and (revoked := await store.revoked_among(keys))):
        return
    # A revocation with a token lasts as long as its job. One of a stamp or a bare id may not.
    lifetimes: dict[str, float] = {}
    if not all(map(revocations.is_of_one_job, revoked)):
        lifetimes = await store.revocations(_MOST_REVOCATIONS)
    now = time.time()
    for task in tasks:
        if covering := revoked.intersection(task.revocation_keys):
            until = max(now + lifetimes.get(key, math.inf) for key in covering)
            task.revoked = until >= task.due
            task.revoked_until = None if task.revoked else until
