"""The tasks that could not run, or failed for the last time."""

import builtins
import contextlib
import hashlib
import math
import re
import time
from collections.abc import AsyncGenerator, Callable, Collection, Hashable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

from aqworker.client import Client, lanes
from aqworker.client.plans import Draft, Plan
from aqworker.drivers.broker import LETTER_HEAD, PAGE_BYTES, Buried, DeadPage
from aqworker.errors import DeadLetterNotFound, EnqueueFailed, InvalidArgument
from aqworker.formats import message, redaction
from aqworker.formats.codec import read_plain
from aqworker.formats.message import Message, Undecodable
from aqworker.formats.records import DeadLetterHeader, DeathReason, Failure, decode_letter
from aqworker.jobs import FindCodec, Job
from aqworker.queues import Queues

_SMALL = 16 * 2**10
_LISTED_BYTES = 32 * 2**20
_MAX_CHOICES = 10
_GENERATED_ID = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A message that was set aside, whole, with the reason."""

    key: str
    """Names this letter and no other, for as long as it is kept."""
    id: str
    """The id that the job had, or one made up for a message that could not be read."""
    queue: str
    """The queue that the message came from."""
    task: str | None
    """The task's name, or None if the message could not be read."""
    reason: DeathReason
    """Why the message was set aside."""
    failure: Failure
    """The last error, as text."""
    attempt: int
    """The number of the job's last attempt, counted from 1."""
    died: datetime
    """When the message was set aside."""
    _body: bytes | None = field(repr=False, compare=False)
    hides_arguments: bool = False
    """Whether its task has `hide_arguments` set, or takes a secret."""

    @property
    def has_body(self) -> bool:
        """False if `list` left a large message out. `get(letter.key)` has it."""
        return self._body is not None

    @property
    def body(self) -> bytes:
        """The message as the worker received it."""
        if self._body is None:
            raise InvalidArgument(
                f"the message of the dead letter {self.key} was not read, since it is large. "
                f"Use `await app.dead_letters.get({self.key!r})`"
            )
        return self._body

    def arguments(self) -> tuple[list[Any], dict[str, Any]] | None:
        """Return the call's args and kwargs, with models as plain fields. None if unreadable."""
        body = self.body
        with contextlib.suppress(ValueError, RecursionError):
            envelope = message.decode(body)
            return read_plain(envelope.args), read_plain(envelope.kwargs)
        return None

    def redacted(self) -> Self:
        """Return a copy to show to people, with "<hidden>" for hidden arguments and secrets."""
        body, failure = redaction.redact(self._body, self.failure, self.hides_arguments)
        return replace(self, _body=body, failure=failure)


class _Match(NamedTuple):
    letter: DeadLetter
    receipt: Hashable


@dataclass(eq=False, repr=False)
class DeadLetters:
    """`app.dead_letters`. Without `queue`, a method looks in all of `app.queues.names()`.

    Where a method takes an id, give a letter's `key`, or its job's id if no other letter has that.
    """

    _client: Client
    _queues: Queues
    _find_codec: FindCodec
    _hides_arguments: Callable[[str], bool]

    async def list(self, queue: str | None = None, *, limit: int | None = 100) -> list[DeadLetter]:
        """Return dead letters, queue by queue and oldest first.

        Messages over 16 KiB come with them until they add up to 32 MiB. See `has_body`.
        """
        letters: list[DeadLetter] = []
        most, room = math.inf if limit is None else limit, _LISTED_BYTES
        for name in await self._names(queue):
            if len(letters) >= most:
                break
            async with aclosing(self._pages(name, whole=room)) as pages:
                async for page in pages:
                    for buried in page.letters[: None if limit is None else limit - len(letters)]:
                        letter = self._read(name, buried)
                        if letter.has_body and len(letter.body) > _SMALL:
                            letter = letter if room > 0 else replace(letter, _body=None)
                            room -= len(letter._body or b"")
                        letters.append(letter)
                    if len(letters) >= most:
                        break
        return sorted(letters, key=lambda letter: (letter.queue, letter.died))

    async def get(self, id: str, *, queue: str | None = None) -> DeadLetter:
        """Return one dead letter, with its message. Raises DeadLetterNotFound."""
        (match,) = await self._find([id], queue)
        if match.letter.has_body:
            return match.letter
        async with aclosing(self._revisit([match], math.inf)) as pages:
            name, page = await anext(pages)
            return self._read(name, page.letters[0])

    async def replay(self, *ids: str, queue: str | None = None) -> builtins.list[Job[Any]]:
        """Enqueue these letters again, each as a new job with a new id and no expiry.

        A step of a workflow runs by itself, since its workflow has failed already.
        """
        jobs: list[Job[Any]] = []
        async with aclosing(self._revisit(await self._find(ids, queue), math.inf)) as pages:
            async for name, page in pages:
                jobs += await self._replay(name, page, skip_unreadable=False)
        return jobs

    async def replay_all(self, queue: str | None = None) -> builtins.list[Job[Any]]:
        """Replay every letter that holds a readable message."""
        jobs: list[Job[Any]] = []
        for name in await self._names(queue):
            async with aclosing(self._pages(name)) as pages:
                async for page in pages:
                    jobs += await self._replay(name, page, skip_unreadable=True)
        return jobs

    async def discard(self, *ids: str, queue: str | None = None) -> int:
        """Delete these letters, and return how many there were."""
        count = 0
        async with aclosing(self._revisit(await self._find(ids, queue), 0)) as pages:
            async for _, page in pages:
                await page.remove(page.letters)
                count += len(page.letters)
        return count

    async def discard_all(self, queue: str | None = None) -> int:
        """Delete every letter, and return how many there were."""
        broker = self._client.session().backend.broker
        return sum([await broker.clear_dead(name) for name in await self._names(queue)])

    async def _find(self, ids: Collection[str], queue: str | None) -> Sequence[_Match]:
        """Return the one letter that each id names, or raise before anything is done to any.

        The search for a key, or for an id that was generated, ends with the page that has it. An
        id that the sender chose can belong to many jobs, so every letter has to be looked at.
        """
        if not ids or not all(isinstance(id, str) for id in ids):
            raise InvalidArgument("give one or more ids, or use replay_all() or discard_all()")
        found: dict[str, list[_Match]] = {id: [] for id in ids}
        unsettled, order = set(ids), []
        whole = math.inf if any(map(_GENERATED_ID.fullmatch, ids)) else 0
        for name in (searched := await self._names(queue)):
            if not unsettled:
                break
            async with aclosing(self._pages(name, whole=whole)) as pages:
                async for page in pages:
                    for buried in page.letters:
                        letter = self._read(name, buried)
                        for id in found.keys() & {letter.key, letter.id}:
                            if id == letter.key or _has_generated_id(letter):
                                unsettled.discard(id)
                            if not found[id] or (id != letter.key and not _is_full(found[id])):
                                found[id].append(_Match(_lightened(letter), buried.receipt))
                                order.append(found[id][-1])
                    if not unsettled:
                        break
        if missing := [id for id, matches in found.items() if not matches]:
            raise _not_found(missing, searched)
        for id, matches in found.items():
            if len(matches) > 1:
                raise _ambiguous(id, matches)
        return order

    async def _revisit(
        self, matches: Sequence[_Match], whole: float
    ) -> AsyncGenerator[tuple[str, DeadPage]]:
        """Yield pages that hold these letters and no others. Raises at the end if one has gone."""
        by_queue: dict[str, dict[Hashable, str]] = {}
        for letter, receipt in matches:
            by_queue.setdefault(letter.queue, {})[receipt] = letter.key
        for name, left in by_queue.items():
            async with aclosing(self._pages(name, next(iter(left)), whole)) as pages:
                async for page in pages:
                    if letters := [each for each in page.letters if left.pop(each.receipt, None)]:
                        yield name, page._replace(letters=letters)
                    if not left:
                        break
        if gone := [key for left in by_queue.values() for key in left.values()]:
            raise _not_found(gone, by_queue)

    async def _replay(
        self, queue: str, page: DeadPage, skip_unreadable: bool
    ) -> Sequence[Job[Any]]:
        jobs: list[Job[Any]] = []
        batch: list[tuple[Draft, Buried]] = []
        size, priorities = 0, self._client.settings.priorities(queue)
        for buried in page.letters:
            letter = self._read(queue, buried)
            try:
                batch.append((_reborn(letter, priorities), buried))
            except Undecodable as error:
                if skip_unreadable:
                    continue
                raise InvalidArgument(f"{letter.id!r} cannot be replayed: {error}") from None
            if (size := size + len(letter.body)) >= PAGE_BYTES:
                jobs += await self._send(batch, page)
                batch, size = [], 0
        return [*jobs, *await self._send(batch, page)] if batch else jobs

    async def _send(
        self, batch: Sequence[tuple[Draft, Buried]], page: DeadPage
    ) -> Sequence[Job[Any]]:
        """Letters are removed last, so that a crash repeats a replay and never loses one."""
        drafts = [draft for draft, _ in batch]
        try:
            await self._client.send(Plan(drafts), deferrable=False)
        except EnqueueFailed as error:
            accepted = set(error.accepted)
            if sent := [buried for draft, buried in batch if draft.message.id in accepted]:
                await page.remove(sent)
            raise
        await page.remove([buried for _, buried in batch])
        return [Job(each.message.id, self._client, self._find_codec, each) for each in drafts]

    async def _names(self, queue: str | None) -> Sequence[str]:
        return await self._queues.names(*([] if queue is None else [queue]))

    def _pages(
        self, queue: str, start: Hashable = None, whole: float = math.inf
    ) -> AsyncGenerator[DeadPage]:
        return self._client.session().backend.broker.dead(queue, start, whole)

    def _read(self, queue: str, buried: Buried) -> DeadLetter:
        letter = _read_letter(queue, buried.letter, buried.size)
        if letter.task is not None and self._hides_arguments(letter.task):
            return replace(letter, hides_arguments=True)  # which its worker may not have known
        return letter


def _read_letter(queue: str, raw: bytes, size: int = 0) -> DeadLetter:
    """The key comes from the letter's start, which has its time of death to the microsecond."""
    size, head = size or len(raw), raw[:LETTER_HEAD]
    key = hashlib.sha256(b"%b %d %b" % (queue.encode(), size, head)).hexdigest()
    try:
        header, body = decode_letter(raw)
    except Undecodable as error:
        id, failure = hashlib.sha256(head).hexdigest()[:32], Failure("Undecodable", str(error))
        header, body = (
            DeadLetterHeader(v=0, id=id, reason=DeathReason.UNDECODABLE, failure=failure, died=0),
            raw,
        )
    return DeadLetter(
        key=f"dl-{key[:16]}",
        id=header.id,
        queue=queue,
        task=header.task,
        reason=header.reason,
        failure=header.failure,
        attempt=header.attempt,
        died=datetime.fromtimestamp(header.died, UTC),
        _body=body if len(raw) == size else None,
        hides_arguments=header.hidden,
    )


def _has_generated_id(letter: DeadLetter) -> bool:
    """A job whose id the sender chose has a token."""
    if not (_GENERATED_ID.fullmatch(letter.id) and letter.has_body):
        return False
    envelope = message.decode_or_none(letter.body)
    return letter.task is None if envelope is None else not envelope.token


def _lightened(letter: DeadLetter) -> DeadLetter:
    return letter if len(letter._body or b"") <= _SMALL else replace(letter, _body=None)


def _is_full(matches: Collection[_Match]) -> bool:
    return len(matches) > _MAX_CHOICES


def _ambiguous(id: str, matches: Sequence[_Match]) -> InvalidArgument:
    choices = [
        f"{letter.key} (died {letter.died:%Y-%m-%d %H:%M:%S}Z in {letter.queue!r})"
        for letter, _ in matches[:_MAX_CHOICES]
    ]
    more = ", and more that a listing shows" if _is_full(matches) else ""
    return InvalidArgument(
        f"several dead letters have the id {id!r}. "
        f"Give the key of the one that you mean: {', '.join(choices)}{more}"
    )


def _not_found(ids: Iterable[str], queues: Iterable[str]) -> DeadLetterNotFound:
    return DeadLetterNotFound(
        f"no dead letter has the id {_listed(ids)} (looked in {_listed(queues)})"
    )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(names)))


def _reborn(letter: DeadLetter, priorities: int) -> Draft:
    if not letter.has_body:
        raise Undecodable("it is larger than the server now lets it be read")
    old = message.decode(letter.body)
    new = Message(
        v=message.VERSION,
        id=message.new_id(),
        task=old.task,
        args=old.args,
        kwargs=old.kwargs,
        sent=time.time(),
        stamps=old.stamps,
        tracked=old.tracked,
        priority=min(old.priority, priorities - 1),
        limit_key=old.limit_key,
        root=old.root,
        parent=old.parent,
        hidden=letter.hides_arguments,
        headers=old.headers,
    )
    return Draft(new, lanes.lane(letter.queue, lanes.INLINE, new.priority))
