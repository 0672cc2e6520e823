"""What Celery is to be told about one task. Nothing here does I/O."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from celery import Celery, states
from celery.exceptions import TaskRevokedError
from msgspec.structs import replace

from aqworker.formats import masking
from aqworker.formats.message import Message
from aqworker.formats.records import JobState, Record
from aqworker.integrations.celery.jobs import request_of
from aqworker.integrations.celery.results import built_ins
from aqworker.integrations.celery.results.exceptions import exception_for, revocation
from aqworker.integrations.celery.results.values import value_of

TaskRequest = Any
"""Celery's `Context`, whose attributes are whatever the message had."""


@dataclass(slots=True)
class StateReport:
    request: TaskRequest
    state: str
    content: Callable[[], tuple[Any, str]]
    """Returns the result or exception, and the traceback. It may be slow, so a thread calls it."""
    job: Message | None = None
    is_repeat: bool = False
    """Whether some or all of this may have been reported already."""

    @property
    def ends_step(self) -> bool:
        """Whether the task has ended, and a chain, chord, callback or errback follows it."""
        request = self.request
        if self.state not in states.READY_STATES:
            return False
        linked = request.callbacks if self.state == states.SUCCESS else request.errbacks
        return bool(request.chain or request.chord or linked)

    def is_stored(self, celery_app: Celery) -> bool:
        """The message's `ignore_result` overrides the task's, since its sender may be waiting."""
        task: Any = celery_app.tasks.get(self.request.task)
        conf = celery_app.conf
        if (ignored := vars(self.request).get("ignore_result")) is None:
            ignored = task.ignore_result if task else conf.task_ignore_result
        if not ignored or self.state not in states.EXCEPTION_STATES:
            return not ignored
        return bool(
            task.store_errors_even_if_ignored if task else conf.task_store_errors_even_if_ignored
        )

    def add_arguments(self) -> None:
        """Put the job's arguments in the request, with any hidden ones masked."""
        if self.job is not None:
            self.request.args, self.request.kwargs = map(value_of, masking.shown(self.job))


def lineage_from(parent: TaskRequest) -> dict[str, str]:
    """Return the options that make a task the child of this one."""
    return {"parent_id": parent.id, "root_id": parent.root_id or parent.id}


def of_record(job: Message, record: Record, worker: str) -> StateReport | None:
    """Return None for a state that Celery lacks, such as that of a job which sleeps."""
    if (request := request_of(job)) is None:
        return None
    report = functools.partial(_of_job, request, job, worker)
    failure, is_final = record.failure, record.state.final
    if record.state is JobState.SUCCESS:
        return report(states.SUCCESS, lambda: (value_of(record.result), ""))
    if record.state is JobState.REVOKED:
        return report(states.REVOKED, lambda: (revocation(failure), ""))
    if failure is None or record.state not in (JobState.FAILURE, JobState.RETRY):
        return None
    # A map fails with the error of one of its calls, which has been scrubbed already.
    quoted = replace(job, hidden=False) if job.task in built_ins.MAPS else job
    state = states.FAILURE if is_final else states.RETRY
    return report(state, lambda: exception_for(quoted, failure, is_final))


def of_start(request: TaskRequest, job: Message, worker: str, pid: int) -> StateReport:
    return _of_job(
        request, job, worker, states.STARTED, lambda: ({"pid": pid, "hostname": worker}, "")
    )


def of_error(request: TaskRequest, error: Exception) -> StateReport:
    """For a task that has no job."""
    state = states.REVOKED if isinstance(error, TaskRevokedError) else states.FAILURE
    # Until its message is acked, Celery's broker may deliver it again.
    return StateReport(request, state, lambda: (error, ""), is_repeat=True)


def _of_job(
    request: TaskRequest, job: Message, worker: str, state: str, content: Callable[[], Any]
) -> StateReport:
    assert job.foreign is not None
    request.hostname, request.retries = worker, job.attempt - 1
    is_replay = job.id != request.id
    # A job with a journal can have two messages, and a purge can leave two notices.
    is_repeat = bool(job.deaths or is_replay or job.journal or job.foreign.ending)
    return StateReport(request, state, content, job, is_repeat)
