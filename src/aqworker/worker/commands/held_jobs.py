"""The command by which `app.jobs` learns of jobs that only their workers know."""

import heapq
import time

from aqworker.control.commands import Registry
from aqworker.drivers.history import END_OF_TIME, position_of
from aqworker.formats import records
from aqworker.formats.message import encode
from aqworker.formats.records import JobState, Record, has_record, record_of
from aqworker.formats.search import Search, text_of_message
from aqworker.worker.commands.inspection import StatsView
from aqworker.worker.run.runs import Run

held_jobs = Registry("inspect")


@held_jobs
def _held_jobs(
    worker: StatsView,
    ids: list[str] | None = None,
    task: str | None = None,
    queue: str | None = None,
    states: list[str] | None = None,
    search: str = "",
    below: list[int | str] | None = None,
    limit: int = 100,
    every: bool = True,
    whole: bool = False,
) -> list[str]:
    """Return records, as JSON, of the newest jobs that match among the running and prefetched.

    Without `every`, a job that has a record in the store is left out.
    """
    wanted, words, ceiling = set(ids or ()), Search(search), tuple(below or END_OF_TIME)
    found = (
        _record(run, worker.identity.label)
        for run in (*worker.held_runs.active(), *worker.held_runs.reserved())
        if (ids is None or run.message.id in wanted)
        and (every or not has_record(run.message))
        and task in (None, run.message.task)
        and queue in (None, run.queue)
        and (states is None or _state_of(run) in states)
        and (not words or words.matches(text_of_message(run.message)))
    )
    newest = heapq.nlargest(limit, (r for r in found if position_of(r) < ceiling), key=position_of)
    return [encode(each if whole else records.abridged(each)).decode() for each in newest]


def _state_of(run: Run) -> JobState:
    return records.queued_state(run.message) if run.began is None else JobState.STARTED


def _record(run: Run, worker: str) -> Record:
    record = record_of(run.message, _state_of(run), progress=run.progress, queue=run.queue)
    if (elapsed := run.elapsed()) is not None:
        record.worker, record.started = worker, run.started or time.time() - elapsed
    return record
