"""`app.dead_letters`."""

import builtins
import logging
import math
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Unpack

from aqworker.client import Client
from aqworker.dead_letters import bulk
from aqworker.dead_letters.filters import Filter, LetterFilters
from aqworker.dead_letters.finding import find, not_found
from aqworker.dead_letters.letter import SMALL, DeadLetter, lightened
from aqworker.dead_letters.source import LetterSource
from aqworker.dead_letters.surveys import LetterSearch, Page, Survey, Watermark
from aqworker.jobs import FindCodec, Job
from aqworker.queues import Queues

logger = logging.getLogger("aqworker")

_LISTED_BYTES = 32 * 2**20


class DeadLetters:
    """`app.dead_letters`. Without `queue`, a method looks in all of `app.queues.names()`.

    Where a method takes an id, give a letter's `key`, or its job's id if no other letter has that.
    """

    def __init__(
        self,
        client: Client,
        queues: Queues,
        find_codec: FindCodec,
        hides_arguments: Callable[[str], bool],
    ) -> None:
        self._queues, self._find_codec = queues, find_codec
        self._source = LetterSource(client, hides_arguments)

    async def list(
        self, queue: str | None = None, *, limit: int | None = 100, **filters: Unpack[LetterFilters]
    ) -> list[DeadLetter]:
        """Return dead letters, queue by queue and oldest first. It reads no further than it must.

        Messages over 16 KiB come with them until they add up to 32 MiB. See `has_body`.
        """
        letters: list[DeadLetter] = []
        wanted, most, room = Filter.of(filters), math.inf if limit is None else limit, _LISTED_BYTES
        for name in await self._names(queue):
            if len(letters) >= most:
                break
            whole = math.inf if wanted else room
            async with aclosing(self._source.pages(name, whole=whole)) as pages:
                async for page in pages:
                    for buried in page.letters:
                        letter = self._source.read(name, buried)
                        if wanted and not wanted.admit(letter):
                            continue
                        letters.append(letter if room > 0 else lightened(letter))
                        if letter.has_body and len(letter.body) > SMALL:
                            room -= len(letter.body)
                        if len(letters) >= most:
                            break
                    if len(letters) >= most:
                        break
        return sorted(letters, key=lambda letter: (letter.queue, letter.died))

    async def search(
        self,
        queue: str | None = None,
        *,
        limit: int = 100,
        after: str | None = None,
        newest_first: bool = True,
        **filters: Unpack[LetterFilters],
    ) -> LetterSearch:
        """Return a page of the matching letters, with the count and the groups of them all.

        It reads every letter. For the next page, give the result's `next` as `after`.
        """
        wanted, page = Filter.of(filters), Page(limit, after, newest_first)
        survey = Survey(self._source, await self._names(queue), wanted, page)
        await survey.run()
        return survey.findings()

    async def get(self, id: str, *, queue: str | None = None) -> DeadLetter:
        """Return one dead letter, with its message. Raises DeadLetterNotFound."""
        (letter,) = await find(self._source, [id], await self._names(queue))
        if letter.has_body:
            return letter
        async with aclosing(self._source.pages_of(letter.queue, {letter.key})) as pages:
            async for page in pages:
                for buried in page.letters:
                    return self._source.read(letter.queue, buried)
        raise not_found([id], [letter.queue])

    async def replay(self, *ids: str, queue: str | None = None) -> builtins.list[Job[Any]]:
        """Enqueue these letters again, each as a new job with a new id and no expiry.

        A durable job keeps its finished steps, and a workflow goes on from the step, as with
        `Job.resume`. A step runs alone if its workflow was revoked, or has taken its failure as a
        result. Raises NotResumable for a durable job that was revoked, or has lost its journal.
        """
        selection = await self._select(ids, queue)
        jobs = await self._replay(selection, strict=True)
        _require_all_met(selection)
        return jobs

    async def replay_all(
        self,
        queue: str | None = None,
        *,
        as_of: Mapping[str, Watermark] | None = None,
        **filters: Unpack[LetterFilters],
    ) -> builtins.list[Job[Any]]:
        """Replay every matching letter that can be replayed, and log a warning for each other.

        With the `as_of` of a search, the letters that have arrived since that search are left.
        """
        matching = bulk.Matching(await self._names(queue), Filter.of(filters), as_of)
        return await self._replay(matching, strict=False)

    async def discard(self, *ids: str, queue: str | None = None) -> int:
        """Delete these letters, and return how many there were."""
        selection = await self._select(ids, queue)
        count = await _removed(bulk.discard(self._source, selection))
        _require_all_met(selection)
        return count

    async def discard_all(
        self,
        queue: str | None = None,
        *,
        as_of: Mapping[str, Watermark] | None = None,
        **filters: Unpack[LetterFilters],
    ) -> int:
        """Delete every matching letter, and return how many there were.

        With the `as_of` of a search, the letters that have arrived since that search are left.
        """
        queues, wanted = await self._names(queue), Filter.of(filters)
        if wanted or as_of is not None:
            return await _removed(bulk.discard(self._source, bulk.Matching(queues, wanted, as_of)))
        return sum([await bulk.clear(self._source, name) for name in queues])

    async def _select(self, ids: Collection[str], queue: str | None) -> bulk.Selection:
        letters = await find(self._source, ids, await self._names(queue))
        return bulk.Selection([(letter.queue, letter.key) for letter in letters])

    async def _replay(self, choice: bulk.Choice, strict: bool) -> builtins.list[Job[Any]]:
        jobs: list[Job[Any]] = []
        client = self._source.client
        async with aclosing(bulk.replay(self._source, choice)) as outcomes:
            async for outcome in outcomes:
                jobs += [Job(new.message.id, client, self._find_codec, new) for new in outcome.jobs]
                for refusal in outcome.refusals:
                    if strict:
                        raise refusal.error
                    logger.warning("a dead letter was not replayed: %s", refusal.error)
        return jobs

    async def _names(self, queue: str | None) -> Sequence[str]:
        return await self._queues.names(*([] if queue is None else [queue]))


def source_of(letters: DeadLetters) -> LetterSource:
    """For the monitors and the command line, which show a survey or a bulk action as it goes."""
    return letters._source


async def _removed(outcomes: AsyncGenerator[bulk.Outcome]) -> int:
    async with aclosing(outcomes):
        return sum([outcome.removed async for outcome in outcomes])


def _require_all_met(selection: bulk.Selection) -> None:
    if gone := [key for keys in selection.left.values() for key in keys]:
        raise not_found(gone, selection.left)
