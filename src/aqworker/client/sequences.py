"""Keeping ordered and debounced jobs in order, while some of them are in the outbox."""

from collections.abc import Sequence

from aqworker.client.claims import before_publishing
from aqworker.client.dispatch import put_each
from aqworker.client.prepare import PreparedJob
from aqworker.drivers.backend import Backend
from aqworker.drivers.outbox import Outbox, Staged
from aqworker.drivers.waitlists import Waiter
from aqworker.errors import AqworkerError
from aqworker.flow_control.waiters import sequence_of


def sequence_in_outbox(job: PreparedJob) -> str | None:
    sequence = sequence_of(job.message)
    return f"{sequence} {job.outgoing.lane.queue}" if sequence else None


def staged(job: PreparedJob) -> Staged:
    record = job.pending.body if job.pending else None
    return Staged(job.outgoing, job.message.id, job.message.unique, record, sequence_in_outbox(job))


async def put_in_order(
    backend: Backend, jobs: Sequence[PreparedJob], waiters: Sequence[Waiter]
) -> list[str | AqworkerError]:
    """Like `put_each`, but a job goes into the outbox if an earlier one of its sequence is there.

    A row leaves the outbox only once the store has its job, so no job overtakes a committed one.
    """
    diverted = await _divert(backend.outbox, jobs) if backend.outbox else {}
    direct = [waiter for at, waiter in enumerate(waiters) if at not in diverted]
    put = iter(await put_each(backend.store.waitlists, direct) if direct else ())
    return [diverted[at] or w.job if at in diverted else next(put) for at, w in enumerate(waiters)]


async def _divert(outbox: Outbox, jobs: Sequence[PreparedJob]) -> dict[int, AqworkerError | None]:
    """Return the outcomes, by position, of the jobs that must not go straight to the store."""
    sequences = {at: key for at, job in enumerate(jobs) if (key := sequence_in_outbox(job))}
    if not (behind := list(sequences)):
        return {}
    try:
        with before_publishing():
            busy = await outbox.sequences_among(set(sequences.values()))
        if behind := [at for at in behind if sequences[at] in busy]:
            await outbox.append([staged(jobs[at]) for at in behind])
    except AqworkerError as error:
        return dict.fromkeys(behind, error)
    return dict.fromkeys(behind)
