"""Replaying or discarding many dead letters, a page at a time.

A letter goes once it has been dealt with, so repeating an interrupted action finishes it.
A reading ends with the letters that were there when it began, so it meets none that fail again.
"""

import math
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from aqworker.client import history
from aqworker.client.entries import Holder
from aqworker.client.plans import Draft
from aqworker.dead_letters.filters import Filter
from aqworker.dead_letters.letter import key_of, message_of
from aqworker.dead_letters.source import LetterSource
from aqworker.dead_letters.surveys import Watermark
from aqworker.drivers.broker import PAGE_BYTES, DeadPage
from aqworker.errors import AqworkerError, InvalidArgument, TooLargeForServer
from aqworker.formats import lineage, message
from aqworker.formats.letters import DeathReason
from aqworker.formats.message import Undecodable
from aqworker.workflows.letter_reader import Letter
from aqworker.workflows.replaying import Replay

_LARGE = 256 * 2**10


class Refusal(NamedTuple):
    """A letter that stays, and why."""

    key: str
    queue: str
    task: str | None
    error: AqworkerError


@dataclass
class Outcome:
    """What became of one batch."""

    removed: int = 0
    jobs: list[Draft] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)


class Choice(Protocol):
    def pages(self, source: LetterSource) -> AsyncGenerator[tuple[str, DeadPage]]:
        """Yield each queue's pages, cut down to the chosen letters, of which there may be none."""


class Selection:
    """Letters by their queues and keys."""

    def __init__(self, letters: Sequence[tuple[str, str]]) -> None:
        self.left: dict[str, set[str]] = {}
        """The keys that have not been met yet."""
        for queue, key in letters:
            self.left.setdefault(queue, set()).add(key)

    async def pages(self, source: LetterSource) -> AsyncGenerator[tuple[str, DeadPage]]:
        for queue, keys in self.left.items():
            async with aclosing(source.pages_of(queue, keys)) as pages:
                async for page in pages:
                    yield queue, page


@dataclass(frozen=True)
class Matching:
    """Every letter that passes a filter, and that is not past its queue's watermark."""

    queues: Sequence[str]
    wanted: Filter
    as_of: Mapping[str, Watermark] | None = None

    async def pages(self, source: LetterSource) -> AsyncGenerator[tuple[str, DeadPage]]:
        for queue in self.queues:
            mark = Watermark("", math.inf) if self.as_of is None else self.as_of.get(queue)
            if mark is None:
                continue
            async with aclosing(source.pages(queue)) as pages:
                async for page in pages:
                    chosen, is_last = [], False
                    for buried in page.letters:
                        letter = source.read(queue, buried)
                        is_early = letter.died.timestamp() <= mark.died
                        if is_early and (not self.wanted or self.wanted.admit(letter)):
                            chosen.append(buried)
                        if is_last := letter.key == mark.key:
                            break
                    yield queue, page._replace(letters=chosen)
                    if is_last:
                        break


async def discard(source: LetterSource, choice: Choice) -> AsyncGenerator[Outcome]:
    """An outcome precedes each change, so a caller that stops at one has changed nothing more."""
    async with aclosing(choice.pages(source)) as pages:
        async for queue, page in pages:
            yield Outcome()
            if page.letters:
                await page.remove(page.letters)
                with history.may_stay():
                    await _release(source, queue, page)
                yield Outcome(removed=len(page.letters))


async def clear(source: LetterSource, queue: str) -> int:
    """Discard all of a queue's letters. They are read only to release their history."""
    if source.store.keeps_records:
        with history.may_stay():
            cut_short = set[str]()
            async with aclosing(source.pages(queue, whole=0)) as pages:
                async for page in pages:
                    cut_short |= await _release(source, queue, page)
            if cut_short:
                async with aclosing(source.pages_of(queue, cut_short)) as pages:
                    async for page in pages:
                        await _release(source, queue, page)
    return await source.broker.clear_dead(queue)


async def replay(source: LetterSource, choice: Choice) -> AsyncGenerator[Outcome]:
    """Like `discard`. A letter that cannot be replayed stays, and the others go on."""
    senders: defaultdict[str, Replay] = defaultdict(lambda: Replay(source.client))
    async with aclosing(choice.pages(source)) as pages:
        async for queue, page in pages:
            for batch, unreadable in _batches(source, queue, page):
                yield Outcome(refusals=unreadable)
                yield await _send(senders[queue], queue, page, batch)


async def _send(sender: Replay, queue: str, page: DeadPage, batch: Sequence[Letter]) -> Outcome:
    results: Sequence[Draft | AqworkerError]
    try:
        results = await sender.send(queue, page, batch)
    except TooLargeForServer as error:
        results = [error] * len(batch)
    jobs, refusals = [], []
    for (buried, failed), result in zip(batch, results, strict=True):
        if isinstance(result, Draft):
            jobs.append(result)
        else:
            key = key_of(queue, buried.letter, buried.size)
            refusals.append(Refusal(key, queue, failed.task, result))
    return Outcome(len(jobs), jobs, refusals)


def _batches(
    source: LetterSource, queue: str, page: DeadPage
) -> Iterator[tuple[list[Letter], list[Refusal]]]:
    """A page of compressed letters can hold far more than its size.

    A large letter goes alone, so that a server which refuses it holds up no other.
    """
    batch: list[Letter] = []
    unreadable: list[Refusal] = []
    size = 0
    for buried in page.letters:
        letter = source.read(queue, buried)
        try:
            readable = Letter(buried, message_of(letter))
        except Undecodable as error:
            # A bridge's letter says why it was refused, which the decoder cannot know.
            is_as_refused = letter.has_body and letter.reason is DeathReason.UNDECODABLE
            cause = letter.redacted().failure.message if is_as_refused else error
            why = InvalidArgument(f"{letter.id!r} cannot be replayed: {cause}")
            unreadable.append(Refusal(letter.key, queue, letter.task, why))
            continue
        is_large = len(letter.body) > _LARGE
        if batch and (is_large or size >= PAGE_BYTES):
            yield batch, []
            batch, size = [], 0
        batch.append(readable)
        size += PAGE_BYTES if is_large else len(letter.body)
    yield batch, unreadable


async def _release(source: LetterSource, queue: str, page: DeadPage) -> set[str]:
    """Take the letters' jobs out of the history. Return the keys of those that must be read whole.

    A job whose id the sender chose is known by its token, which is at the end of its message.
    """
    jobs, cut_short = [], set()
    for buried in page.letters if source.store.keeps_records else ():
        letter = source.read(queue, buried)
        if letter.has_body:
            if failed := message.decode_or_none(letter.body):
                jobs.append(Holder(failed.id, failed.token))
        elif lineage.is_generated(letter.id):
            jobs.append(Holder(letter.id, ""))
        else:
            cut_short.add(letter.key)
    await history.release(source.store, jobs)
    return cut_short
