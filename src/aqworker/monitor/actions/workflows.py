"""Acting on a whole workflow or durable job."""

import itertools
import time
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from aqworker.app import App
from aqworker.client import outlines
from aqworker.client.following import KnownJob
from aqworker.control import revoking
from aqworker.errors import InvalidArgument, NotTerminated, SignalRefused
from aqworker.formats import lineage
from aqworker.formats.outline import CallShape, GroupShape, Shape, numbered_id
from aqworker.formats.records import has_failed
from aqworker.monitor.actions.refusals import NotObeyed
from aqworker.monitor.workflows.boxes import Box, BoxState, Picture
from aqworker.monitor.workflows.pictures import Pictures
from aqworker.monitor.workflows.reading import Reading
from aqworker.workflows import resuming

_MAX_RESUMED = 1000
_REVOKED_AT_ONCE = 5000
_SEARCH_TIME = 10.0


async def resume(app: App, pictures: Pictures, id: str) -> str:
    """Resume the outermost workflow around a job, or else the job."""
    picture, whole = await _picture(pictures, id, "resume")
    if whole.kind == "group":
        return await _resume_members(app, pictures, picture)
    again = await app.job(_current_id(picture, whole)).resume()
    return f"Resumed as {again.id}"


async def revoke(app: App, pictures: Pictures, id: str, terminate: bool) -> str:
    """Revoke the outermost workflow around a job, or else the job and the work of its runs."""
    picture, whole = await _picture(pictures, id, "revoke")
    if whole.kind == "group" and not picture.is_run:
        await _revoke_members(app, pictures, picture, terminate)
    else:
        await app.job(_current_id(picture, whole)).revoke(terminate=terminate)
    return "Revoked, and stopped what was running" if terminate else "Revoked. Nothing more starts"


async def signal(app: App, id: str, name: str, value: str) -> str:
    """`value` is JSON as an operator has typed it. If it is blank, the signal has none."""
    try:
        given: Any = msgspec.json.decode(value.strip() or "null")
    except (ValueError, RecursionError) as error:
        example = """{"approved": true}, 7 or "text" in double quotes"""
        raise InvalidArgument(f"the value must be JSON, such as {example}: {error}") from None
    try:
        await app.job(id).signal(name := name.strip(), given)
    except SignalRefused as refusal:
        raise NotObeyed(str(refusal)) from None
    return f"Sent the signal {name!r}"


async def _picture(
    pictures: Pictures, id: str, action: Literal["resume", "revoke"]
) -> tuple[Picture, Box]:
    if (picture := await pictures.draw(id)) is None or not (whole := picture.whole):
        raise NotObeyed(f"the store has no job or workflow with the id {id!r}")
    # What is running in a workflow that was revoked can still be terminated.
    if action not in picture.actions and (action, picture.actions) != ("revoke", ["terminate"]):
        why = picture.not_resumable if action == "resume" else "it has ended"
        raise NotObeyed(f"{id} cannot be {action}d, because {why or 'nothing in it has failed'}")
    return picture, whole


def _current_id(picture: Picture, whole: Box) -> str:
    """A chain's job may have no record any more."""
    if whole.id is not None and not (picture.is_run and picture.workflow_id):
        return whole.id
    assert picture.workflow_id is not None
    return lineage.with_generation(picture.workflow_id, 0 if picture.is_run else len(whole.earlier))


async def _revoke_members(app: App, pictures: Pictures, picture: Picture, terminate: bool) -> None:
    reading, unconfirmed = pictures.reading(), None
    members = await _members(reading, pictures, picture)
    while batch := [*itertools.islice(members, _REVOKED_AT_ONCE)]:
        jobs = []
        for member, is_chosen in batch:
            record = await reading.record(member) if is_chosen else None
            if not is_chosen or (record and record.workflow == picture.workflow_id):
                jobs.append(KnownJob(member, record.token if record else ""))
        try:
            await revoking.revoke_known(app._client, jobs, terminate, "SIGTERM")
        except NotTerminated as error:  # the other members must be revoked all the same
            unconfirmed = unconfirmed or error
    if unconfirmed:
        raise unconfirmed


async def _resume_members(app: App, pictures: Pictures, picture: Picture) -> str:
    reading, failed = pictures.reading(), list[KnownJob]()
    members, give_up = await _members(reading, pictures, picture), time.monotonic() + _SEARCH_TIME
    is_cut = False
    while batch := [*itertools.islice(members, reading.batch)]:
        if is_cut := len(failed) >= _MAX_RESUMED or time.monotonic() > give_up:
            break
        found = await reading.each(lambda member: reading.find(member[0]), batch)
        for (_, is_chosen), (id, record, *_) in zip(batch, found, strict=True):
            is_own = not is_chosen or (record and record.workflow == picture.workflow_id)
            if is_own and (record is None or has_failed(record)):
                failed.append(KnownJob(id, record.token if record else ""))
    count = sum(map(bool, await resuming.resume_members(app._client, failed)))
    more = ". If others have failed, resume again" if is_cut else ""
    return f"Resumed {count:,} {'member' if count == 1 else 'members'}{more}"


async def _members(
    reading: Reading, pictures: Pictures, picture: Picture
) -> Iterator[tuple[str, bool]]:
    """Return a group's jobs, failures first, less those that are known to have succeeded.

    Each is an id, and whether its sender chose it, so that a later job may have it by now.
    """
    assert picture.workflow_id is not None
    outline = await outlines.read(reading.store, picture.workflow_id)
    if outline is None or not isinstance(outline.shape, GroupShape):
        raise NotObeyed("the group is still in the outbox. Try again once a worker has relayed it")
    tally = pictures.tallies.of(picture.workflow_id, outline.shape)
    indexes = [*tally.having(*(state for state in BoxState if state is not BoxState.SUCCEEDED))]
    return (job for at in indexes for job in _jobs_of(outline.seed, *tally.member(at)))


def _jobs_of(seed: str, member: Shape, base: int) -> Iterator[tuple[str, bool]]:
    """A chain has one job. A group has none, but its members do."""
    if isinstance(member, GroupShape):
        for shape, number in member.members():
            yield from _jobs_of(seed, shape, base + number)
    elif isinstance(member, CallShape) and member.id:
        yield member.id, True
    else:
        yield numbered_id(seed, base + (member.number or 0)), False
