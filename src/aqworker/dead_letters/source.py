"""Reading dead letters from the broker, page by page."""

import heapq
import math
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Collection, Hashable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple

from aqworker.client import Client
from aqworker.dead_letters.letter import DeadLetter, key_of, read_letter
from aqworker.drivers.broker import Broker, Buried, DeadPage
from aqworker.drivers.store import Store

_MAX_PLACES = 10_000


class LetterBatch(NamedTuple):
    """Some letters of one queue, in the order in which they were read."""

    queue: str
    letters: Sequence[Buried]
    latest: Buried | None
    """The letter that was stored last, unless an earlier batch of this queue had a later one."""


class _Place(NamedTuple):
    died: float
    queue: str
    receipt: Hashable


class LetterSource:
    """A broker cannot look a letter up by its key, so this remembers where it has seen some."""

    def __init__(self, client: Client, hides_arguments: Callable[[str], bool]) -> None:
        self.client = client
        self._hides_arguments = hides_arguments
        self._places: OrderedDict[str, _Place] = OrderedDict()

    @property
    def broker(self) -> Broker:
        return self.client.session().backend.broker

    @property
    def store(self) -> Store:
        return self.client.session().backend.store

    def read(self, queue: str, buried: Buried) -> DeadLetter:
        letter = read_letter(queue, buried.letter, buried.size)
        if letter.task is not None and self._hides_arguments(letter.task):
            return replace(letter, hides_arguments=True)  # which its worker may not have known
        return letter

    def remember(self, letter: DeadLetter, receipt: Hashable) -> None:
        self._places[letter.key] = _Place(letter.died.timestamp(), letter.queue, receipt)
        if len(self._places) > _MAX_PLACES:
            self._places.popitem(last=False)

    def pages(
        self, queue: str, start: Hashable = None, whole: float = math.inf
    ) -> AsyncGenerator[DeadPage]:
        """See `Broker.dead`."""
        return self.broker.dead(queue, start, whole)

    async def pages_around(
        self, queue: str, wanted: Collection[str], whole: float
    ) -> AsyncGenerator[DeadPage]:
        """Yield pages until the caller has emptied `wanted`, first from where those keys were seen.

        A place is only a hint, so a pass over the whole queue follows if a key is still wanted.
        """
        places = [self._places.get(key) for key in wanted]
        here = [place for place in places if place and place.queue == queue]
        starts: list[Hashable] = [None]
        if here and all(places):
            starts.insert(0, min(here, key=lambda place: place.died).receipt)
        for start in starts:
            async with aclosing(self.pages(queue, start, whole)) as pages:
                async for page in pages:
                    yield page
                    if not wanted:
                        return

    async def pages_of(self, queue: str, left: set[str]) -> AsyncGenerator[DeadPage]:
        """Yield pages cut down to the letters with these keys, and take each key out of `left`."""
        async with aclosing(self.pages_around(queue, left, math.inf)) as pages:
            async for page in pages:
                keyed = {key_of(queue, each.letter, each.size): each for each in page.letters}
                letters = [each for key, each in keyed.items() if key in left]
                left.difference_update(keyed)
                yield page._replace(letters=letters)

    def batches(self, queues: Sequence[str], newest_first: bool) -> AsyncGenerator[LetterBatch]:
        """Yield every letter once. A broker that cannot read backwards starts with the oldest."""
        if newest_first and self.broker.reads_dead_backwards:
            return self._backwards(queues)
        return self._forwards(queues)

    async def _forwards(self, queues: Sequence[str]) -> AsyncGenerator[LetterBatch]:
        for queue in queues:
            async with aclosing(self.pages(queue)) as pages:
                async for page in pages:
                    yield LetterBatch(queue, page.letters, page.letters[-1])

    async def _backwards(self, queues: Sequence[str]) -> AsyncGenerator[LetterBatch]:
        """The next page always comes from the queue that has been read back least far in time."""
        turns: list[tuple[float, str, Hashable]] = [(-math.inf, q, None) for q in sorted(queues)]
        while turns:
            _, queue, before = heapq.heappop(turns)
            if letters := await self.broker.newest_dead(queue, before):
                yield LetterBatch(queue, letters, None if before else letters[0])
                reached = self.read(queue, letters[-1]).died.timestamp()
                heapq.heappush(turns, (-reached, queue, letters[-1].receipt))
