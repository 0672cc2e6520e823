"""The tasks that could not run, or failed for the last time."""

import builtins
import contextlib
import hashlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from aqworker import lanes, message
from aqworker.client import Client
from aqworker.client.plans import Draft, Plan
from aqworker.codec import read_plain
from aqworker.errors import DeadLetterNotFound, InvalidArgument
from aqworker.jobs import FindCodec, Job
from aqworker.message import Message, Undecodable
from aqworker.queues import Queues
from aqworker.records import DeathReason, Epitaph, Failure, decode_letter


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A message that was set aside, whole, with the reason."""

    id: str
    """The id that the job had, or one made up for a message that could not be read."""
    queue: str
    task: str | None
    reason: DeathReason
    failure: Failure
    attempt: int
    died: datetime
    body: bytes = field(repr=False)
    """The message as the worker received it."""
    hides_arguments: bool = False
    """Whether its task has `hide_arguments` set."""

    def arguments(self) -> tuple[list[Any], dict[str, Any]] | None:
        """Return the call's args and kwargs, with models as plain fields. None if unreadable."""
        with contextlib.suppress(ValueError, RecursionError):
            envelope = message.decode(self.body)
            return read_plain(envelope.args), read_plain(envelope.kwargs)
        return None


class _Found(NamedTuple):
    letter: DeadLetter
    remove: Callable[[], Awaitable[object]]


class DeadLetters:
    """`app.dead_letters`. Without `queue`, a method looks in all of `app.queues.names()`."""

    def __init__(self, client: Client, queues: Queues, find_codec: FindCodec) -> None:
        self._client = client
        self._queues = queues
        self._find_codec = find_codec

    async def list(self, queue: str | None = None, *, limit: int | None = 100) -> list[DeadLetter]:
        """Return dead letters, queue by queue and oldest first."""
        letters: list[DeadLetter] = []
        async with aclosing(self._search(None, queue)) as found:
            async for letter, _ in found:
                if limit is not None and len(letters) >= limit:
                    break
                letters.append(letter)
        return sorted(letters, key=lambda letter: (letter.queue, letter.died))

    async def get(self, id: str, *, queue: str | None = None) -> DeadLetter:
        """Return a dead letter with this id. Raises DeadLetterNotFound."""
        async with aclosing(self._search({id}, queue)) as found:
            return (await anext(found)).letter

    async def replay(self, *ids: str, queue: str | None = None) -> builtins.list[Job[Any]]:
        """Enqueue these letters again, each as a new job with a new id and no expiry.

        A step of a workflow runs by itself, since its workflow has failed already.
        """
        return await self._replay(_wanted(ids), queue)

    async def replay_all(self, queue: str | None = None) -> builtins.list[Job[Any]]:
        """Replay every letter that holds a readable message."""
        return await self._replay(None, queue)

    async def discard(self, *ids: str, queue: str | None = None) -> int:
        """Delete these letters, and return how many there were."""
        return await self._discard(_wanted(ids), queue)

    async def discard_all(self, queue: str | None = None) -> int:
        """Delete every letter, and return how many there were."""
        return await self._discard(None, queue)

    async def _replay(
        self, ids: Collection[str] | None, queue: str | None
    ) -> builtins.list[Job[Any]]:
        jobs: list[Job[Any]] = []
        async with aclosing(self._search(ids, queue)) as found:
            async for letter, remove in found:
                try:
                    draft = _reborn(letter, self._client.settings.priorities(letter.queue))
                except Undecodable as error:
                    if ids is None:
                        continue
                    raise InvalidArgument(f"{letter.id!r} cannot be replayed: {error}") from None
                with self._client.intercepted(Plan([draft])):  # but no `deferred` block holds it
                    await self._client.session().producer.send([draft])
                await remove()  # only now, so that a crash repeats a replay and never loses one
                jobs.append(Job(draft.message.id, self._client, self._find_codec, draft))
        return jobs

    async def _discard(self, ids: Collection[str] | None, queue: str | None) -> int:
        count = 0
        async with aclosing(self._search(ids, queue)) as found:
            async for _, remove in found:
                await remove()
                count += 1
        return count

    async def _search(
        self, ids: Collection[str] | None, queue: str | None
    ) -> AsyncGenerator[_Found]:
        """Yield the letters with these ids, or all. Raises at the end if an id had none."""
        broker = self._client.session().backend.broker
        missing = set(ids or ())
        searched = await self._queues.names(*([] if queue is None else [queue]))
        for name in searched:
            async with aclosing(broker.dead(name)) as buried:
                async for raw, remove in buried:
                    letter = _read_letter(name, raw)
                    if ids is None or letter.id in ids:
                        missing.discard(letter.id)
                        yield _Found(letter, remove)
        if missing:
            raise DeadLetterNotFound(
                f"no dead letter has the id {_listed(missing)} (looked in {_listed(searched)})"
            )


def _wanted(ids: Collection[str]) -> set[str]:
    if not ids or not all(isinstance(id, str) for id in ids):
        raise InvalidArgument("give one or more ids, or use replay_all() or discard_all()")
    return set(ids)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(names)))


def _read_letter(queue: str, raw: bytes) -> DeadLetter:
    try:
        epitaph, body = decode_letter(raw)
    except Undecodable as error:
        id, failure = hashlib.sha256(raw).hexdigest()[:32], Failure("Undecodable", str(error))
        epitaph, body = (
            Epitaph(v=0, id=id, reason=DeathReason.UNDECODABLE, failure=failure, died=0),
            raw,
        )
    return DeadLetter(
        id=epitaph.id,
        queue=queue,
        task=epitaph.task,
        reason=epitaph.reason,
        failure=epitaph.failure,
        attempt=epitaph.attempt,
        died=datetime.fromtimestamp(epitaph.died, UTC),
        body=body,
        hides_arguments=epitaph.hidden,
    )


def _reborn(letter: DeadLetter, priorities: int) -> Draft:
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
