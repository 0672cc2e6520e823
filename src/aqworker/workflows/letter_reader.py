"""Finding the dead letters of given jobs, without a pass over all the letters for each job.

A broker can only list a queue's letters in order, and RabbitMQ lets in one reader at a time. So
searches that overlap share one pass, and a pass remembers where the letters were for the next.
"""

import asyncio
import contextvars
import itertools
from collections.abc import Awaitable, Callable, Collection, Hashable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from aqworker.client import Client
from aqworker.client.entries import Holder
from aqworker.drivers.broker import Broker, Buried, DeadPage
from aqworker.formats import message
from aqworker.formats.letters import decode_letter
from aqworker.formats.message import Message, Undecodable
from aqworker.runtime.batching import Batcher

_MAX_REMEMBERED = 100_000


class Letter(NamedTuple):
    buried: Buried
    message: Message


OnLetters = Callable[[DeadPage, Sequence[Letter]], Awaitable[None]]


@dataclass
class _Search:
    left: set[Holder]
    expected: Collection[Holder]
    on_letters: OnLetters
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    error: Exception | None = None

    async def hand_over(self, page: DeadPage, letters: Sequence[Letter]) -> None:
        try:
            await self.on_letters(page, letters)
        except Exception as error:
            self.error = error
            self.left.clear()


class _Place(NamedTuple):
    number: int
    """Receipts cannot be compared, so this gives their order."""
    receipt: Hashable


class LetterReader:
    """For one queue. What it remembers is only a hint, since others add and remove letters too."""

    def __init__(self, broker: Broker, queue: str) -> None:
        self._broker, self._queue = broker, queue
        self._searches: Batcher[_Search, None] = Batcher(self._search_together)
        self._numbers = itertools.count()
        self._places: dict[Holder, _Place] = {}
        self._jobs: dict[Hashable, Holder] = {}
        self._last: _Place | None = None

    @staticmethod
    def of(client: Client, queue: str) -> "LetterReader":
        session = client.session()
        if queue not in session.letter_readers:
            session.letter_readers[queue] = LetterReader(session.backend.broker, queue)
        return cast(LetterReader, session.letter_readers[queue])

    async def search(
        self, jobs: Collection[Holder], expected: Collection[Holder], on_letters: OnLetters
    ) -> None:
        """Pass on the jobs' letters, page by page. Hints never hide an `expected` one."""
        await self._searches.submit(_Search(set(jobs), expected, on_letters))

    async def _search_together(self, searches: list[_Search]) -> list[Exception | None]:
        had_hints = self._last is not None
        await self._pass(searches)
        if had_hints and any(each.left.intersection(each.expected) for each in searches):
            self._forget()
            await self._pass(searches)
        return [each.error for each in searches]

    async def _pass(self, searches: Sequence[_Search]) -> None:
        if len(self._jobs) > _MAX_REMEMBERED:
            self._forget()
        places = [self._places.get(job, self._last) for each in searches for job in each.left]
        first = min(filter(None, places), default=None, key=lambda place: place.number)
        async with aclosing(self._broker.dead(self._queue, first and first.receipt)) as pages:
            async for page in pages:
                await self._share(page, searches)
                if not any(each.left for each in searches):
                    break

    async def _share(self, page: DeadPage, searches: Sequence[_Search]) -> None:
        """The page's removals are made together, since a broker takes only one at a time."""
        to_remove: dict[Hashable, Buried] = {}

        async def remove(letters: Sequence[Buried]) -> None:
            to_remove.update((each.receipt, each) for each in letters)

        found = self._read(page, {job for each in searches for job in each.left})
        async with asyncio.TaskGroup() as handlers:
            for search in searches:
                if letters := [letter for job, letter in found.items() if job in search.left]:
                    search.left.difference_update(found)
                    handling = search.hand_over(page._replace(remove=remove), letters)
                    handlers.create_task(handling, context=search.context)
        if to_remove:
            await page.remove(list(to_remove.values()))
        for receipt in to_remove.keys() & self._jobs.keys():
            self._places.pop(self._jobs.pop(receipt), None)

    def _read(self, page: DeadPage, wanted: Collection[Holder]) -> dict[Holder, Letter]:
        found: dict[Holder, Letter] = {}
        for buried in page.letters:
            if (known := self._jobs.get(buried.receipt)) and known not in wanted:
                continue
            with suppress(Undecodable):
                header, body = decode_letter(buried.letter)
                failed = message.decode(body)
                failed.hidden |= header.hidden
                if (job := Holder(failed.id, failed.token)) in wanted:
                    found.setdefault(job, Letter(buried, failed))
                if job != known and len(self._jobs) <= _MAX_REMEMBERED:
                    self._jobs[buried.receipt] = job
                    self._places[job] = self._last = _Place(next(self._numbers), buried.receipt)
        return found

    def _forget(self) -> None:
        self._places, self._jobs, self._last = {}, {}, None
