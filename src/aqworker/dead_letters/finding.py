"""Finding the dead letters that keys or job ids name."""

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import aclosing

from aqworker.dead_letters.letter import DeadLetter, lightened
from aqworker.dead_letters.source import LetterSource
from aqworker.errors import DeadLetterNotFound, InvalidArgument
from aqworker.formats import lineage, message

_MAX_CHOICES = 10


async def find(
    source: LetterSource, ids: Collection[str], queues: Sequence[str]
) -> list[DeadLetter]:
    """Return the one letter that each id names, or raise before anything is done to any.

    The search for a key, or for an id that was generated, ends with the page that has it. An
    id that the sender chose can belong to many jobs, so every letter has to be looked at.
    """
    if not ids or not all(isinstance(id, str) for id in ids):
        raise InvalidArgument("give one or more ids, or use replay_all() or discard_all()")
    found: dict[str, list[DeadLetter]] = {id: [] for id in ids}
    unsettled, order = set(ids), []
    whole = math.inf if any(map(lineage.is_generated, ids)) else 0
    for queue in queues:
        if not unsettled:
            break
        async with aclosing(source.pages_around(queue, unsettled, whole)) as pages:
            async for page in pages:
                for buried in page.letters:
                    letter = source.read(queue, buried)
                    for id in found.keys() & {letter.key, letter.id}:
                        if id == letter.key or _has_generated_id(letter):
                            unsettled.discard(id)
                        if not found[id] or (id != letter.key and not _is_full(found[id])):
                            source.remember(letter, buried.receipt)
                            found[id].append(lightened(letter))
                            order.append(found[id][-1])
                if not unsettled:
                    break
    if missing := [id for id, matches in found.items() if not matches]:
        raise not_found(missing, queues)
    for id, matches in found.items():
        if len(matches) > 1:
            raise _ambiguous(id, matches)
    return order


def _has_generated_id(letter: DeadLetter) -> bool:
    """A job whose id the sender chose has a token."""
    if not (lineage.is_generated(letter.id) and letter.has_body):
        return False
    envelope = message.decode_or_none(letter.body)
    return letter.task is None if envelope is None else not envelope.token


def _is_full(matches: Collection[DeadLetter]) -> bool:
    return len(matches) > _MAX_CHOICES


def _ambiguous(id: str, matches: Sequence[DeadLetter]) -> InvalidArgument:
    choices = [
        f"{letter.key} (died {letter.died:%Y-%m-%d %H:%M:%S}Z in {letter.queue!r})"
        for letter in matches[:_MAX_CHOICES]
    ]
    more = ", and more that a listing shows" if _is_full(matches) else ""
    return InvalidArgument(
        f"several dead letters have the id {id!r}. "
        f"Give the key of the one that you mean: {', '.join(choices)}{more}"
    )


def not_found(ids: Iterable[str], queues: Iterable[str]) -> DeadLetterNotFound:
    return DeadLetterNotFound(
        f"no dead letter has the id {_listed(ids)} (looked in {_listed(queues)})"
    )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(names)))
