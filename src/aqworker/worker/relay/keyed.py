"""Putting the outbox's keyed jobs into the waitlists, in a way that is safe to repeat.

A debounced call's message gets no copy number, since it may come to be another job's. So the relay
itself marks the call as arrived. A repeat of its row is then dropped, and undoes no later call.
"""

from collections.abc import Collection, Mapping, Sequence

from aqworker.client import bursts, copies
from aqworker.client.called_off import ended_among, hurry_revoked
from aqworker.client.dispatch import put_each
from aqworker.client.entries import Holder
from aqworker.client.prepare import PreparedJob
from aqworker.config import units
from aqworker.drivers.store import Store
from aqworker.errors import AqworkerError
from aqworker.flow_control.waiters import id_in, waiter_of
from aqworker.formats.journal import job_name
from aqworker.formats.message import Message
from aqworker.runtime.timing import together
from aqworker.worker.relay.claims import alias, is_debounced


async def put(
    jobs: Sequence[PreparedJob], repeats: Collection[str], store: Store, result_expires: float
) -> list[AqworkerError | None]:
    """Return each job's error. `repeats` has the ids of those that may have been put before."""
    outcomes = await _put(jobs, store)
    own = [job for job, name in zip(jobs, outcomes, strict=True) if name == job_name(job.message)]
    await hurry_revoked([job.message for job in own if job.outgoing.delay], store)
    if revived := await _revived([j.message for j in own if j.message.id in repeats], store):
        await store.waitlists.hurry(revived)
        merged = (at for at, job in enumerate(jobs) if outcomes[at] != job_name(job.message))
        lost = [at for at in merged if outcomes[at] in revived]
        for at, outcome in zip(lost, await _put([jobs[at] for at in lost], store), strict=True):
            outcomes[at] = outcome
    done = [(job, name) for job, name in zip(jobs, outcomes, strict=True) if isinstance(name, str)]
    calls = [(job, name) for job, name in done if is_debounced(job.message)]
    await _note_calls(calls, store, result_expires)
    return [None if isinstance(each, str) else each for each in outcomes]


async def without_arrived(jobs: Mapping[int, PreparedJob], store: Store) -> dict[int, PreparedJob]:
    """Leave out the debounced calls that another relay has put."""
    calls = {key: job.message for key, job in jobs.items() if is_debounced(job.message)}
    marks = await together([copies.has_other_copy(store, each) for each in calls.values()])
    arrived = dict(zip(calls, marks, strict=True))
    return {key: job for key, job in jobs.items() if not arrived.get(key)}


async def _put(jobs: Sequence[PreparedJob], store: Store) -> list[str | AqworkerError]:
    return await put_each(store.waitlists, [waiter_of(job.message, job.outgoing) for job in jobs])


async def _revived(repeated: Sequence[Message], store: Store) -> list[str]:
    """Name the debounced jobs that ended just before they were put again.

    Such a job's record is final, so a call that is merged into it would read the old result.
    """
    return await ended_among(list(filter(is_debounced, repeated)), store)


async def _note_calls(
    calls: Sequence[tuple[PreparedJob, str]], store: Store, result_expires: float
) -> None:
    """Lead each merged call's handle to its job, and only then mark the calls as arrived."""
    lasting = max(result_expires, units.DAY)
    merged = [(job, name) for job, name in calls if job.pending and name != job_name(job.message)]
    await bursts.record(store, {name: job for job, name in merged})
    await store.write_in_batches(
        [
            alias(job.message, Holder(id_in(name), ""), lasting + job.outgoing.delay)
            for job, name in merged
        ]
    )
    await copies.surplus_among(store, [job.message for job, _ in calls], result_expires)
