"""Keeping a workflow's outline for as long as an operator may ask about the workflow.

An outline is stored like the record of an unfinished job, and the first of two things makes it
final. After a dead letter, it lasts for as long as the workflow could be resumed and then run.
Otherwise it expires with the record of the workflow's end. A final entry never changes, so an end
cannot cut short what a dead letter has asked for.
"""

import contextlib
from collections.abc import Iterable

from aqworker.client.entries import UNFINISHED_TTL
from aqworker.config import units
from aqworker.drivers.store import Entry, Space, Store
from aqworker.errors import AqworkerError
from aqworker.formats.outline import Outline, decode_outline
from aqworker.formats.records import ENQUEUED_STEP
from aqworker.runtime.timing import together

MAX_SIZE = 2**20
"""A larger outline is not stored. It takes over 10,000 members that all differ to get there."""


def entry(workflow: str, body: bytes, ttl: float) -> Entry:
    return Entry(workflow, "", ENQUEUED_STEP, False, ttl, body, space=Space.OUTLINE)


async def read(store: Store, workflow: str) -> Outline | None:
    """Raises Undecodable for an outline from a later release."""
    body = await store.read(workflow, Space.OUTLINE)
    return None if body is None else decode_outline(body)


async def end(store: Store, workflow: str | None, result_expires: float) -> None:
    """Call this when a workflow has succeeded, or was called off."""
    if workflow is not None:
        with contextlib.suppress(AqworkerError):  # the outline then lasts longer
            await store.finalize(Space.OUTLINE, workflow, result_expires)


async def keep_for_letters(store: Store, workflows: Iterable[str], letter_expires: float) -> None:
    """Call this when steps become dead letters. It rewrites an outline at most once a day."""
    needed = letter_expires + UNFINISHED_TTL

    async def keep(workflow: str) -> None:
        if 0 < await store.time_left(Space.OUTLINE + workflow) < needed:
            await store.finalize(Space.OUTLINE, workflow, needed + units.DAY)
            await store.prolong(needed + units.DAY, [(Space.OUTLINE, workflow)])

    if store.keeps_records:
        with contextlib.suppress(AqworkerError):  # an outline must not hold up a job's end
            await together(list(map(keep, workflows)))
