"""Keeping a server's permanent refusal to the one message that it is about."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from aqworker.drivers.broker import Broker, Outgoing
from aqworker.errors import (
    AqworkerError,
    BrokerUnavailable,
    PermanentRefusal,
    ServerRefused,
    TooLargeForServer,
)
from aqworker.formats import records
from aqworker.formats.records import Failure

T = TypeVar("T")


def failure_of(refusal: PermanentRefusal, what: str) -> Failure:
    kind = "PayloadTooLarge" if isinstance(refusal, TooLargeForServer) else "ImproperlyConfigured"
    return Failure(kind, records.clip(f"{what} was refused: {refusal}"))


def is_outage(error: AqworkerError) -> bool:
    """A plain refusal comes at once, and may be about one queue only."""
    if isinstance(error, ServerRefused):
        return error.outcome_unknown
    return isinstance(error, BrokerUnavailable)


async def sift(
    items: list[T], attempt: Callable[[list[T]], Awaitable[object]]
) -> list[tuple[T, PermanentRefusal]]:
    """Bisect a refused batch, which must be safe to repeat, and return the items at fault."""
    try:
        await attempt(items)
    except PermanentRefusal as refusal:
        if (half := len(items) // 2) == 0:
            return [(item, refusal.with_traceback(None)) for item in items]
    else:
        return []
    return await sift(items[:half], attempt) + await sift(items[half:], attempt)


async def publish_each(broker: Broker, batch: Sequence[Outgoing]) -> list[AqworkerError | None]:
    """Like `Broker.publish`, but it raises nothing, and a refusal is each message's own.

    A driver that sends several messages as one request reports a refusal for them all.
    """
    try:
        errors = list(await broker.publish(batch))
    except AqworkerError as error:
        errors = [error] * len(batch)
    if len(batch) > 1 and any(errors):
        refused = [at for at, error in enumerate(errors) if isinstance(error, PermanentRefusal)]
        half = len(refused) // 2
        for part in (refused[:half], refused[half:]) if half else ():
            again = await publish_each(broker, [batch[at] for at in part])
            for at, outcome in zip(part, again, strict=True):
                errors[at] = outcome
    return errors
