"""The jobs that a task has enqueued.

Nothing leads from a job to them. But history is ordered by the time of enqueue, which is by the
clock of the task's own worker, so only the jobs from while the task ran have to be read.
"""

import time

from msgspec.structs import replace

from aqworker.drivers.history import Position, Query, microseconds
from aqworker.formats.records import Record
from aqworker.monitor.workflows.boxes import Box, JournalView
from aqworker.monitor.workflows.reading import Found, Reading, box_of_job

_SHOWN = 50
_SCANS, _PER_SCAN = 4, 250
_MARGIN, _CLOCK_SKEW = 0.01, 1.0
_CUT = (
    f"The task may have enqueued further jobs. At most {_SHOWN} are shown, from the last "
    f"{_SCANS * _PER_SCAN:,} jobs that were enqueued during its job's life."
)


async def enqueued_by(reading: Reading, sender: Found, journal: JournalView | None) -> list[Box]:
    """Return the jobs, oldest first. Of a workflow, return only one, which names it.

    Leave out the next steps of the sender's own workflow, and the work that its journal shows.
    """
    job = sender.record
    assert job is not None
    first = (await reading.record(sender.earlier[0]) if sender.earlier else None) or job
    if first.attempt > 1 or job.journal:
        since = (first.sent or first.at) - _CLOCK_SKEW
    elif first.started is not None:
        since = first.started - _MARGIN
    else:
        return []
    until = job.at + _MARGIN if job.state.final else time.time() + _CLOCK_SKEW
    boxes = [box for step in (journal.steps if journal else ()) for box in step.walk()]
    shown = {job.workflow, *(box.workflow or box.id for box in boxes)} - {None}
    parents, found = {job.id, *sender.earlier}, dict[str, Record]()
    before: Position | None = Position(microseconds(until), "")
    for _ in range(_SCANS):
        records, before = await reading.store.history.scan(Query(since=since), before, _PER_SCAN)
        for each in records:
            if each.parent in parents and shown.isdisjoint((each.workflow, each.id)):
                found.setdefault(each.workflow or each.id, reading.slim(each))
        if before is None or len(found) > _SHOWN:
            break
    if before is not None or len(found) > _SHOWN:
        reading.notes[_CUT] = None
    return [
        replace(box_of_job(reading.found(each.id, each, [])), workflow=each.workflow)
        for each in reversed([*found.values()][:_SHOWN])
    ]
