"""Reading and removing a queue's dead letters.

The letters are in a quorum queue, and readers see their copies in a listing queue. The quorum queue
is read only to remove a letter, or to repair a listing that is out of step. A letter that is passed
on the way is published again behind the rest, with the time that it had left, and never requeued.
"""

import asyncio
import contextlib
import hashlib
import math
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from aio_pika.abc import AbstractIncomingMessage as Message

from aqworker.drivers.amqp.connection.library import MAX_PENDING_COMMANDS
from aqworker.drivers.amqp.listing.reader import QueueReader, reading
from aqworker.drivers.amqp.publishing.confirms import ConfirmingPublisher
from aqworker.drivers.amqp.publishing.publisher import LARGE_MARKS, LETTER_HEADER, large_marks_for
from aqworker.drivers.amqp.topology import Destination, Namespace, Publication
from aqworker.drivers.broker import LETTER_HEAD, PAGE, PAGE_BYTES, Buried, DeadPage
from aqworker.errors import AqworkerError, raise_first
from aqworker.formats.letters import decode_letter
from aqworker.formats.message import Undecodable

_EXPIRES_HEADER = "aq-expires"
_VISIT_HEADER = "aq-visit"
_SIZE_HEADER = "aq-size"

_STALE = "{}.stale"
"""A flag, since counts cannot show that a listing has missed as many removals as arrivals."""
_MAX_UNACKED = MAX_PENDING_COMMANDS // 2
"""Each may have come from a `take` of its own."""
_CLOCK_SKEW = 60.0


class DeadLetterQueues:
    def __init__(self, namespace: Namespace, publisher: ConfirmingPublisher) -> None:
        self._namespace = namespace
        self._publisher = publisher

    async def pages(self, queue: str) -> AsyncGenerator[DeadPage]:
        namespace, dead = self._namespace, self._namespace.names.dead(queue)
        if await namespace.count_ready(dead.queue) is None:
            return
        async with (
            self._listing_of(dead) as listing,
            reading(namespace, listing) as copies,
            reading(namespace, dead.queue) as originals,
        ):
            is_shared, marks = listing == dead.copy_to, LARGE_MARKS.format(listing)
            has_marks = is_shared and await namespace.declare_listing(marks)
            is_stale = is_shared and await namespace.has_exchange(_STALE.format(listing))
            visit = _Visit(self._publisher, dead, listing, originals, copies)
            if is_stale or not await visit.is_in_step():
                await visit.repair(mark_large=has_marks)
            if is_stale:
                await namespace.set_flag(_STALE.format(listing), False)
            if has_marks and not await namespace.count_ready(marks):
                originals.expect_small()
                copies.expect_small()
            left = await copies.count()
            with contextlib.suppress(GeneratorExit):  # a reader that stops early ends it too
                while left > 0 and (letters := await visit.read(min(left, PAGE))):
                    left -= len(letters)
                    yield DeadPage(letters, visit.remove)
            await visit.end()
            with contextlib.suppress(AqworkerError):
                if has_marks and not await originals.count():
                    await namespace.purge(marks)

    async def clear(self, queue: str) -> int:
        namespace, dead = self._namespace, self._namespace.names.dead(queue)
        if await namespace.count_ready(dead.queue) is None:
            return 0
        async with self._listing_of(dead) as listing:
            queues = dead.queue, listing, LARGE_MARKS.format(listing)
            count, *_ = [await namespace.purge(each) for each in queues]
        return count

    @contextlib.asynccontextmanager
    async def _listing_of(self, dead: Destination) -> AsyncIterator[str]:
        """Take the lock. While the shared listing's node is down, each reader fills its own."""
        namespace, temporary = self._namespace, self._namespace.names.temporary_listing()
        async with namespace.read_lock(dead.queue):
            if dead.copy_to and await namespace.declare_listing(dead.copy_to):
                yield dead.copy_to
                return
            await namespace.set_flag(_STALE.format(dead.copy_to))
            await namespace.declare_listing(temporary, is_temporary=True)
            try:
                yield temporary
            finally:
                await namespace.delete_quietly(temporary)


@dataclass
class _Visit:
    """One reading, under the lock. A copy is removed only after its letter has been."""

    publisher: ConfirmingPublisher
    dead: Destination
    listing: str
    originals: QueueReader
    copies: QueueReader
    _id: str = field(default_factory=lambda: secrets.token_hex(8))
    _copy_tags: dict[Hashable, int | None] = field(default_factory=dict)
    _to_remove: set[Hashable] = field(default_factory=set)
    _lead: int = 0
    """How many more copies have been read than originals."""

    async def read(self, most: int) -> list[Buried]:
        letters: list[Buried] = []
        size = 0
        while most > 0 and size < PAGE_BYTES and (taken := await self.copies.take(most)):
            most -= len(taken)
            for copy in taken:
                if (identity := _identity(copy)) in self._copy_tags:
                    await self.copies.ack([copy.delivery_tag])  # a repair overtook the first copy
                    continue
                self._copy_tags[identity] = copy.delivery_tag
                whole = cast(int, copy.headers.get(_SIZE_HEADER, len(copy.body)))
                letters.append(Buried(identity, whole, copy.body))
                size += len(copy.body)
        self._lead += len(letters)
        return letters

    async def remove(self, letters: Sequence[Buried]) -> None:
        """Look at the head of the quorum queue, and then as far as the listing has been read.

        Letters that are further back are removed in `end`. The sooner the better, since a crash
        before then leaves a replayed letter to be replayed again.
        """
        self._to_remove.update(letter.receipt for letter in letters)
        try:
            await self._remove_among_next(len(letters))
            if self._to_remove and self._lead > 0:
                await self._remove_among_next(self._lead)
        except BaseException:
            self._to_remove.clear()
            raise

    async def end(self) -> None:
        if self._to_remove:
            await self._remove_among_next(await self.originals.count())
            await self._drop_copies(list(self._to_remove))
        with contextlib.suppress(AqworkerError):  # closing the channel does it too, a moment later
            await self.copies.rewind()

    async def _remove_among_next(self, most: int) -> None:
        await self.publisher.probe()
        passed: list[Message] = []
        seen = 0
        while seen < most and self._to_remove:
            # Take few beyond the wanted letters, since the next are often removed next.
            step = min(most - seen, max(len(self._to_remove), seen // 8))
            if not (taken := await self.originals.take(step)):
                break
            seen, self._lead = seen + len(taken), self._lead - len(taken)
            found: dict[Hashable, int | None] = {}
            for letter in taken:
                if (identity := _identity(letter)) in self._to_remove:
                    self._to_remove.remove(identity)
                    found[identity] = letter.delivery_tag
                else:
                    passed.append(letter)
            await self.originals.ack(list(found.values()))
            await self._drop_copies(list(found))
            size = sum(len(letter.body) for letter in passed)
            if len(passed) >= _MAX_UNACKED or size >= PAGE_BYTES:
                await self._put_back(passed)
                passed = []
        await self._put_back(passed)

    async def is_in_step(self) -> bool:
        """Compare the counts for a while, since a copy follows its letter by a moment."""
        fewest, has_all, has_no_more = math.inf, False, False
        for pause in (0, 0, *[0.05] * 12):
            await asyncio.sleep(pause)
            copies, originals = await self.copies.count(), await self.originals.count()
            has_all |= copies >= fewest
            has_no_more |= copies <= originals
            if has_all and has_no_more:
                return True
            fewest = min(fewest, originals)
        return False

    async def repair(self, mark_large: bool) -> None:
        """Go round the letters: copy those that have no copy, and drop the copies that have none.

        A reader that was killed while it put letters back has left duplicates, which this removes.
        """
        await self.publisher.probe()
        left = await self.copies.count()
        while left > 0 and (copies := await self.read(left)):
            left -= len(copies)
        seen: set[Hashable] = set()
        oldest_missing = math.inf
        left = await self.originals.count()
        while left > 0 and (taken := await self.originals.take(left)):
            left -= len(taken)
            kept, to_copy, duplicates = [], [], []
            for letter in taken:
                identity, expires = _identity(letter), _expires(letter)
                if letter.headers.get(_VISIT_HEADER) == self._id:
                    left = 0  # the count took in letters that had expired
                elif identity in seen:
                    duplicates.append(letter.delivery_tag)
                    continue
                elif identity not in self._copy_tags or expires > oldest_missing:
                    # Newer copies are made again, so that the listing stays oldest first.
                    oldest_missing = min(oldest_missing, expires)
                    to_copy.append(letter)
                seen.add(identity)
                kept.append(letter)
            try:
                await self._copy(to_copy, mark_large)
            finally:
                await self._put_back(kept)
            await self.originals.ack(duplicates)
        await self._drop_copies([each for each in self._copy_tags if each not in seen])
        await self.copies.rewind()
        self._copy_tags.clear()
        self._lead = 0

    async def _copy(self, letters: Sequence[Message], mark_large: bool) -> None:
        batch = [_publication(Destination(self.listing, "declared"), each, {}) for each in letters]
        if mark_large and (marks := large_marks_for(batch)):
            await self.publisher.send(marks, patient=True)
        errors = await self.publisher.send(batch, patient=True) if batch else []
        for copy, error in zip(batch, errors, strict=True):
            if error:  # the server's limit on size may be lower than when it took the letter
                head = copy._replace(body=copy.body[:LETTER_HEAD])
                head = head.with_headers({_SIZE_HEADER: len(copy.body)})
                raise_first(await self.publisher.send([head], patient=True))
        await self._drop_copies([_identity(each) for each in letters])

    async def _put_back(self, letters: Sequence[Message]) -> None:
        """A letter that the server refuses stays unacked, and is requeued at the end."""
        mark = {_VISIT_HEADER: self._id}
        batch = [_publication(self.dead, each, each.headers | mark) for each in letters]
        errors = await self.publisher.send(batch, patient=True) if batch else []
        sent = [each for each, error in zip(letters, errors, strict=True) if not error]
        await self.originals.ack([each.delivery_tag for each in sent])

    async def _drop_copies(self, identities: Sequence[Hashable]) -> None:
        tags = [self._copy_tags.pop(each) for each in identities if each in self._copy_tags]
        await self.copies.ack(tags)


def _identity(letter: Message) -> str:
    if isinstance(identity := letter.headers.get(LETTER_HEADER), str):
        return identity
    return hashlib.sha256((letter.message_id or "").encode() + letter.body).hexdigest()[:24]


def _expires(letter: Message) -> float:
    """The server does not say how much of a message's lifetime is left, so it is worked out."""
    if not isinstance(lifetime := letter.expiration, float):
        return math.inf
    now = time.time()
    if isinstance(noted := letter.headers.get(_EXPIRES_HEADER), int):
        expires = noted / 1000
    else:
        try:
            expires = decode_letter(letter.body[:LETTER_HEAD])[0].died + lifetime
        except Undecodable:
            return now + lifetime
    # The server has just delivered it, so a time long past means that a clock is wrong.
    return now + lifetime if expires < now - _CLOCK_SKEW else min(expires, now + lifetime)


def _publication(to: Destination, letter: Message, headers: dict[str, Any]) -> Publication:
    headers = {key: value for key, value in headers.items() if not key.startswith("x-")}
    headers[LETTER_HEADER] = _identity(letter)
    if (expires := _expires(letter)) == math.inf:
        return Publication(to, letter.body, headers)
    headers[_EXPIRES_HEADER] = round(expires * 1000)
    return Publication(to, letter.body, headers, expires - time.time())
