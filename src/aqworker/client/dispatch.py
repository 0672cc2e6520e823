"""Handing each message to where it waits: a keyed job to the store, and any other to the broker."""

from collections.abc import Sequence

from aqworker.client.refusals import publish_each
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Outgoing
from aqworker.drivers.store import Store
from aqworker.drivers.waitlists import Waiter, Waitlists
from aqworker.errors import AqworkerError, PermanentRefusal, raise_first
from aqworker.flow_control.waiters import waiter_of
from aqworker.formats.message import decode_or_none
from aqworker.runtime.batching import MAX_BYTES, MAX_ITEMS


async def dispatch_each(backend: Backend, batch: Sequence[Outgoing]) -> list[AqworkerError | None]:
    """Like `publish_each`, for messages that may be keyed. None of them may be debounced anew."""
    waiters = {
        at: waiter_of(message, each)
        for at, each in enumerate(batch)
        if (message := decode_or_none(each.body)) and message.keys and not message.bound_for
    }
    plain = [each for at, each in enumerate(batch) if at not in waiters]
    put = iter(await put_each(backend.store.waitlists, list(waiters.values())) if waiters else ())
    published = iter(await publish_each(backend.broker, plain) if plain else ())
    outcomes = (next(put if at in waiters else published) for at in range(len(batch)))
    return [None if isinstance(each, str) else each for each in outcomes]


async def put_all(store: Store, waiters: Sequence[Waiter]) -> None:
    """Put any number of jobs, in order and a bounded batch at a time. Raises the first error."""
    batch, size = list[Waiter](), 0
    for at, waiter in enumerate(waiters, 1):
        batch.append(waiter)
        size += len(waiter.body)
        if len(batch) == MAX_ITEMS or size >= MAX_BYTES or at == len(waiters):
            outcomes = await put_each(store.waitlists, batch)
            raise_first(each for each in outcomes if not isinstance(each, str))
            batch, size = [], 0


async def put_each(waitlists: Waitlists, batch: Sequence[Waiter]) -> list[str | AqworkerError]:
    """Like `Waitlists.put`, but it raises nothing, and a refusal is each job's own."""
    try:
        return list(await waitlists.put(batch))
    except AqworkerError as error:
        if not (isinstance(error, PermanentRefusal) and (half := len(batch) // 2)):
            return [error] * len(batch)
    return await put_each(waitlists, batch[:half]) + await put_each(waitlists, batch[half:])
