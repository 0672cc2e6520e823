"""Recognising a message that comes again because its worker died before acknowledging it.

Its second job must get the token of its first, so that a worker drops one of the two copies. A
message that only has the same id, because Celery retries it or its sender reuses ids, gets another.

On Redis each message has a tag, which gives the token. RabbitMQ cannot tell two equal messages
apart. There the token is random, and the store has it for as long as the message is unacknowledged.
"""

import hashlib
from collections.abc import Iterable, Sequence

from aqworker.client.entries import expiring
from aqworker.config import units
from aqworker.drivers.store import Entry, Space, Store
from aqworker.formats.message import new_id
from aqworker.integrations.celery.intake.sources import TakenMessage
from aqworker.runtime.timing import together


async def choose(store: Store, batch: Sequence[TakenMessage]) -> list[str]:
    """Return a token for each message. Safe to repeat."""

    async def noted(taken: TakenMessage) -> bytes | None:
        return await store.read(_key(taken), Space.COPY)

    redelivered = {_key(each): each for each in batch if each.redelivered and store.keeps_records}
    earlier = dict(
        zip(redelivered, await together(list(map(noted, redelivered.values()))), strict=True)
    )

    def token(taken: TakenMessage) -> str:
        if taken.unique_tag:
            return _digest(taken)
        # Of several equal messages, only one can be the one that was noted.
        first = earlier.pop(_key(taken), None) if taken.redelivered else None
        return first.decode() if first else new_id()

    tokens = list(map(token, batch))
    await store.write_in_batches(_notes(store, zip(batch, tokens, strict=True)))
    return tokens


async def forget(store: Store, acknowledged: Sequence[TakenMessage]) -> None:
    notes = _notes(store, ((each, "") for each in acknowledged))
    await store.write_in_batches(list(map(expiring, notes)))


def _notes(store: Store, tokens: Iterable[tuple[TakenMessage, str]]) -> list[Entry]:
    """Return the entries that keep the tokens of the messages that have no tag."""
    return [
        Entry(_key(taken), "", 1, False, units.DAY, token.encode(), space=Space.COPY)
        for taken, token in tokens
        if store.keeps_records and not taken.unique_tag
    ]


def _key(taken: TakenMessage) -> str:
    return f"celery:{_digest(taken)}"


def _digest(taken: TakenMessage) -> str:
    identity = b"%a%b" % (taken.queue, taken.unique_tag or taken.envelope)
    return hashlib.sha256(identity).hexdigest()[:32]
