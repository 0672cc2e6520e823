"""The caller's part in a revocation, which makes it last.

The revocation is stored first, so a worker either hears the broadcast or finds it on starting.
Before a worker replies, it rewrites the record of each revoked job that it is running. Once all
workers have replied, a job that is PENDING, WAITING or in RETRY is therefore really waiting, and a
job whose STARTED record is unchanged has lost its worker. The caller marks both kinds REVOKED. If
the lost worker comes back, it stops the job.
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from aqworker.client import Client, entries
from aqworker.client.entries import UNFINISHED_TTL
from aqworker.client.following import KnownJob, records_of
from aqworker.client.journal_endings import end_journals
from aqworker.client.staged_jobs import call_off
from aqworker.config import names, units
from aqworker.control import failed_jobs, terminating
from aqworker.control.caller import Audience, Caller
from aqworker.control.poll import Answers
from aqworker.errors import BrokerUnavailable, InvalidArgument, NotTerminated, read
from aqworker.formats import lineage, revocations
from aqworker.formats.journal import job_name
from aqworker.formats.message import Stamp
from aqworker.formats.records import IDLE_STATES, REVOKED, JobState, Record
from aqworker.formats.reminders import Recipient
from aqworker.runtime.batching import MAX_ITEMS
from aqworker.runtime.timing import together

logger = logging.getLogger("aqworker")

Headers = Mapping[str, Stamp | Sequence[Stamp]]
"""Stamps to look for: each name with one value, or with several of which any may match."""

COMMANDS = {
    "revoke": {"task_id", "terminate", "signal"},
    "terminate": {"task_id", "signal"},
    "revoke_by_stamped_headers": {"headers", "terminate", "signal"},
}

_RECONNECTION = 1.5
"""A worker that has only lost its connection is back within this time, and is asked again."""


class _Unfinished(NamedTuple):
    job: KnownJob
    record: Record
    lifetime: float
    """How long its revocation and its record last, unless a worker meets its message."""


def read_ids(task_id: object) -> list[str]:
    ids = task_id if isinstance(task_id, list | tuple | set) else [task_id]
    return list(dict.fromkeys(read("task_id", names.name, id) for id in ids))


def stamp_keys(headers: object) -> list[str]:
    if not isinstance(headers, Mapping) or not headers:
        raise InvalidArgument("headers must be a dict with at least one stamp")
    pairs = [
        (key, each)
        for key, value in headers.items()
        for each in (value if isinstance(value, list | tuple) else [value])
    ]
    if not all(isinstance(key, str) and isinstance(value, Stamp) for key, value in pairs):
        raise InvalidArgument("headers can hold only text, numbers, booleans and lists of them")
    return [revocations.of_stamp(key, value) for key, value in pairs]


async def revoke(
    client: Client, command: str, arguments: Mapping[str, object], to: Audience, wait: bool
) -> Answers:
    """Send one of COMMANDS."""
    try:  # checked here, since the revocation is stored before any worker sees it
        for name in arguments.keys() - COMMANDS[command]:
            raise InvalidArgument(f"{command} has no argument {name!r}")
        read("signal", units.signal_number, arguments.get("signal", "SIGTERM"))
        if not isinstance(arguments.get("terminate", False), bool):
            raise InvalidArgument("terminate must be True or False")
        by_stamps = command == "revoke_by_stamped_headers"
        keys = stamp_keys(arguments.get("headers")) if by_stamps else []
        ids = [] if by_stamps else read_ids(arguments.get("task_id"))
    except InvalidArgument:
        if not wait:
            raise
        return await Caller.of(client).ask(command, arguments, to)  # for their error replies
    if by_stamps:
        lifetimes = dict.fromkeys(keys, client.settings.worker_revoke_expires)
        await _keep(client, lifetimes, to)
        return await _announce(client, lifetimes, command, arguments, to)
    jobs = list(map(KnownJob, ids))
    return await _revoke_jobs(client, jobs, command, {**arguments, "task_id": ids}, to)


async def revoke_known(
    client: Client, jobs: list[KnownJob], terminate: bool, signal: str | int
) -> None:
    read("signal", units.signal_number, signal)
    arguments = {"task_id": [job.id for job in jobs], "terminate": terminate, "signal": signal}
    to = Audience(timeout=terminating.PATIENCE) if terminate else Audience()
    answers = await _revoke_jobs(client, jobs, "revoke", arguments, to)
    if terminate and (
        why := await terminating.why_unconfirmed(client, [job.id for job in jobs], answers)
    ):
        raise NotTerminated(why)


async def _revoke_jobs(
    client: Client,
    jobs: Sequence[KnownJob],
    command: str,
    arguments: Mapping[str, object],
    to: Audience,
) -> Answers:
    usual = client.settings.worker_revoke_expires
    known = await _with_continuations(client, jobs) if _is_for_all(to) else None
    lifetimes, found = {}, {}
    for job, record in known or [(job, None) for job in jobs]:
        token = record.token if job.token is None and record else job.token
        key = revocations.of_job(job.id, token)
        lifetimes[key] = max(0, (job.eta or 0) - time.time()) + usual
        if record and not record.state.final and record.token == token:
            found[key] = job, record
            if record.journal:
                lifetimes[revocations.of_work(record.journal)] = usual
    lasting = await asyncio.gather(*(_lifetime(client, job) for job, _ in found.values()))
    unfinished = {
        key: _Unfinished(*found[key], max(lifetime, lifetimes[key]))
        for key, lifetime in zip(found, lasting, strict=True)
    }
    lifetimes |= {key: each.lifetime for key, each in unfinished.items()}
    for each in unfinished.values():  # the members of a resumed workflow carry its earlier ids
        earlier = (revocations.of_job(id, "") for id in lineage.earlier(each.job.id))
        lifetimes |= dict.fromkeys(earlier, each.lifetime)
    for key, lifetime in (await failed_jobs.revoke_remains(client, known or ())).items():
        lifetimes[key] = max(lifetime, lifetimes.get(key, 0))
    await _keep(client, lifetimes, to)
    await _hurry(client, known or ())

    announce = functools.partial(_announce, client, lifetimes, command, arguments)
    answers = await announce(to)
    if silent := await _end_waiting(client, unfinished, answers.from_everyone):
        await asyncio.sleep(_RECONNECTION)
        again = await announce(Audience(timeout=to.timeout))
        silent = await _end_waiting(client, silent, again.from_everyone)
        if (
            silent
            and not again.missing
            and not any("error" in each for each in again.replies.values())
        ):
            gone = [each.record for each in silent.values()]
            stops = {revocations.of_vanished(each.id, each.token): usual for each in gone}
            await _keep(client, stops, to)
            await _end(client, silent.values())
            await _announce(client, stops, command, arguments, Audience())
            answers.vanished = {each.id for each in gone}
    return answers


async def _with_continuations(client: Client, jobs: Sequence[KnownJob]) -> failed_jobs.Found:
    """Return the jobs, and those that have resumed any of them, each with its record."""
    backend = client.session().backend
    known = list(zip(jobs, await records_of(backend, jobs), strict=True))
    later = await failed_jobs.continuations(client, known)
    return [*known, *zip(later, await records_of(backend, later), strict=True)]


async def _lifetime(client: Client, job: KnownJob) -> float:
    """A revocation must outlast its job's delay, as a record does."""
    backend = client.session().backend
    if not backend.store.keeps_records:
        return backend.broker.max_delay + UNFINISHED_TTL
    least = UNFINISHED_TTL if backend.outbox else 0  # a job in the outbox has no record to go by
    return max(await backend.store.time_left(job.id), client.settings.result_expires, least)


def _is_for_all(to: Audience) -> bool:
    """Every worker reads the stored revocations, so one with a destination is not stored."""
    return to.destination is None and to.pattern is None


async def _keep(client: Client, lifetimes: dict[str, float], to: Audience) -> None:
    """Store revocations, and make the suspended and keyed jobs that they cover due to meet them."""
    store, remaining = client.session().backend.store, iter(lifetimes.items())
    while _is_for_all(to) and (batch := dict(islice(remaining, MAX_ITEMS))):
        await store.revoke(batch)
        await store.journals.wake(list(batch))
        await store.waitlists.hurry_tagged(list(map(names.slug, batch)))


async def _hurry(client: Client, jobs: Iterable[tuple[KnownJob, Record | None]]) -> None:
    """A keyed job's delay must not hold up those behind it, nor may later calls merge into it."""
    revoked = [
        job_name(record or Recipient(job.id, job.token or ""))
        for job, record in jobs
        if record is None or job.token in (None, record.token)
    ]
    await client.session().backend.store.waitlists.hurry(revoked)


async def _announce(
    client: Client,
    lifetimes: dict[str, float],
    command: str,
    arguments: Mapping[str, object],
    to: Audience,
) -> Answers:
    answers = await Caller.of(client).ask(command, {**arguments, "_lifetimes": lifetimes}, to)
    if not answers.replies:
        fate = "it is kept for those that start later" if _is_for_all(to) else "it has no effect"
        level = logging.INFO if _is_for_all(to) else logging.WARNING
        logger.log(level, "no worker heard the revocation, so %s", fate)
    return answers


async def _end_waiting(
    client: Client, jobs: Mapping[str, _Unfinished], all_replied: bool
) -> dict[str, _Unfinished]:
    """End the jobs that wait. Return the STARTED ones that no worker has recorded anew."""
    backend = client.session().backend
    waiting, ended, silent = [], [], {}
    records = await records_of(backend, [each.job for each in jobs.values()])
    for (key, before), record in zip(jobs.items(), records, strict=True):
        if record is None or record.token != before.record.token:
            continue
        if record.state in (JobState.SUCCESS, JobState.FAILURE):
            # The other members of a failed workflow are still queued.
            if record.state is JobState.SUCCESS or not before.record.is_chain:
                ended.append(key)
        elif record.state in IDLE_STATES and all_replied:
            waiting.append(before._replace(record=record))
        elif record == before.record and all_replied:
            silent[key] = before
    if ended:
        await backend.store.let_lapse(ended, client.settings.worker_revoke_expires)
    await _end(client, waiting)
    return silent


async def _end(client: Client, jobs: Iterable[_Unfinished]) -> None:
    backend, rows, ended, now = client.session().backend, [], [], time.time()
    named = []
    for job, record, lifetime in jobs:
        if record.token:
            named.append(record)
        revoked = replace(record, state=JobState.REVOKED, failure=REVOKED, at=now, waiting_for=())
        ended.append(revoked)
        if revoked.unique:
            rows.append(entries.of_unique_key(revoked))
        row = entries.of_record(revoked, client.settings.result_expires, 0, client.settings.history)
        rows.append(replace(row, ttl=max(row.ttl, lifetime)))
        if job.mailbox is not None:
            job.mailbox.put(revoked)
    if backend.outbox and backend.store.keeps_records:
        with contextlib.suppress(BrokerUnavailable):  # the stored revocation still stops them
            await together([call_off(backend.outbox, backend.store, each) for each in named])
    await backend.store.write_in_batches(rows)
    await end_journals(backend, client.settings, ended)
