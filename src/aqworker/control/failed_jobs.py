"""What revoking a failed job applies to: the job that has resumed it, or what it has left behind.

A failed job's members and children go on, and still carry its id. So they and its resumption are
revoked together, or not at all.
"""

from collections.abc import Sequence

from aqworker.client import Client, due_times, letter_notes
from aqworker.client.following import KnownJob
from aqworker.config import units
from aqworker.formats import lineage, revocations
from aqworker.formats.records import Record, has_failed
from aqworker.runtime.timing import together
from aqworker.workflows import resuming
from aqworker.workflows.generations import Generations

Found = Sequence[tuple[KnownJob, Record | None]]


async def continuations(client: Client, jobs: Found) -> list[KnownJob]:
    """Return the newest job that continues each of these, where there is one."""
    store, settings = client.session().backend.store, client.settings
    found = [resuming.continuation(store, settings, j.id, j.token) for j in _maybe_failed(jobs)]
    return [KnownJob(*newest) for newest in await together(found) if newest]


async def revoke_remains(client: Client, jobs: Found) -> dict[str, float]:
    """Revoke the members and children of failed jobs, for as long as those could be resumed.

    Return the least lifetime of each key.
    """
    store = client.session().backend.store
    generations = Generations(store, client.settings)
    resumable_for = client.settings.dead_letter_expires + units.DAY

    async def revoke(job: KnownJob) -> list[str]:
        keys, origin = [], lineage.origin(job.id)
        note = await letter_notes.read(store, job.id, job.token)
        if note and note.journal and not note.successor:
            keys.append(revocations.of_work(note.journal))
        if not job.token and (now := await generations.read(origin)) and now.has_failed:
            keys.append(revocations.of_job(origin, ""))
        await due_times.keep_revoked(store, keys, resumable_for)
        return keys

    revoked = await together(list(map(revoke, _maybe_failed(jobs))))
    return {key: resumable_for for keys in revoked for key in keys}


def _maybe_failed(jobs: Found) -> list[KnownJob]:
    """A job can be resumed long after its record has expired, or a later job has taken its id."""
    failed = []
    for job, record in jobs:
        if record is None or job.token not in (None, record.token):
            failed.append(job)
        elif has_failed(record):
            failed.append(job._replace(token=record.token))
    return failed
