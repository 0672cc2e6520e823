"""Putting suspended jobs back in their queues, for whoever has woken them."""

import contextlib
import time
from collections.abc import Sequence

from msgspec.structs import replace

from aqworker.client.dispatch import dispatch_each
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Lane, Outgoing
from aqworker.drivers.journals import EncodedEntry, PostResult, PostTerms, Woken
from aqworker.errors import AqworkerError
from aqworker.formats.message import decode_or_none, encode

LEASE = 5.0
"""If whoever has woken a job has not published it after this many seconds, a worker does."""


def pack(outgoing: Outgoing) -> bytes:
    """Return a message as a suspension keeps it."""
    return b"%b\n%b" % (outgoing.lane.track.encode(), outgoing.body)


def unpack(queue: str, payload: bytes) -> Outgoing:
    track, _, body = payload.partition(b"\n")
    return Outgoing(Lane(queue, track.decode()), body)


async def post(backend: Backend, key: str, line: EncodedEntry, terms: PostTerms) -> PostResult:
    """Add an entry to a journal from outside, and wake its job."""
    posted, woken = await backend.store.journals.post(key, line, terms, LEASE)
    if woken is not None:
        with contextlib.suppress(AqworkerError):  # the entry is stored, which is what counts
            await publish(backend, [woken])
    return posted


async def publish(backend: Backend, woken: Sequence[Woken]) -> list[AqworkerError | None]:
    """Return for each job None, or why it stays in the store."""
    batch = [_due_now(unpack(each.queue, each.payload)).carrying_on() for each in woken]
    errors = await dispatch_each(backend, batch)
    if sent := [each for each, error in zip(woken, errors, strict=True) if error is None]:
        await backend.store.journals.dismiss(sent)
    return errors


def _due_now(outgoing: Outgoing) -> Outgoing:
    """A job that is woken early has waited in its queue only from now."""
    message, now = decode_or_none(outgoing.body), time.time()
    if message is None or (message.due or 0) <= now:
        return outgoing
    return Outgoing(outgoing.lane, encode(replace(message, due=now)))
