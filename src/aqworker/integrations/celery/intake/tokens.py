"""Recognising a message that comes again because its worker died before acknowledging it.

Its second job must get the token of its first, so that a worker drops one of the two copies. A
message that only has the same id, because Celery retries it or its sender reuses ids, gets another.

On Redis each message has a tag, which gives the token. RabbitMQ cannot tell two equal messages
apart. There the token is random, and the store has it for as long as the message is unacknowledged.
"""

import hashlib
from collections.abc import Sequence

from aqworker.config import units
from aqworker.drivers.store import Entry, Space, Store
from aqworker.formats.message import new_id
from aqworker.integrations.celery.intake.sources import Taken
from aqworker.runtime.timing import together

_EXPIRE_NOW = 0.001


async def choose(store: Store, batch: Sequence[Taken]) -> list[str]:
    """Return a token for each message. Safe to repeat."""

    async def noted(taken: Taken) -> bytes | None:
        return await store.read(_key(taken), Space.COPY)

    doubtful = {_key(each): each for each in batch if each.redelivered and store.keeps_records}
    earlier = dict(zip(doubtful, await together(list(map(noted, doubtful.values()))), strict=True))

    def token(taken: Taken) -> str:
        if taken.unique_tag:
            return _digest(taken)
        # Of several equal messages, only one can be the one that was noted.
        first = earlier.pop(_key(taken), None) if taken.redelivered else None
        return first.decode() if first else new_id()

    tokens = list(map(token, batch))
    await _note(store, list(zip(batch, tokens, strict=True)), units.DAY)
    return tokens


async def forget(store: Store, acknowledged: Sequence[Taken]) -> None:
    await _note(store, [(each, "") for each in acknowledged], _EXPIRE_NOW)


async def _note(store: Store, tokens: Sequence[tuple[Taken, str]], ttl: float) -> None:
    if store.keeps_records:
        await store.write_in_batches(
            [
                Entry(_key(taken), "", 1, False, ttl, token.encode(), space=Space.COPY)
                for taken, token in tokens
                if not taken.unique_tag
            ]
        )


def _key(taken: Taken) -> str:
    return f"celery:{_digest(taken)}"


def _digest(taken: Taken) -> str:
    identity = b"%a%b" % (taken.queue, taken.unique_tag or taken.envelope)
    return hashlib.sha256(identity).hexdigest()[:32]
