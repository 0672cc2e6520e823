"""Ending one step of a canvas: its result, its chord, and the tasks that come after it.

The order is Celery's. After a success the next steps are sent first, so a stored success shows that
they have been sent, and a worker that repeats the answer after a crash need not send them again.
"""

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from celery import states
from celery.app.task import Context
from celery.backends.redis import RedisBackend

from aqworker.integrations.celery import databases
from aqworker.integrations.celery.outages import raise_if_outage
from aqworker.integrations.celery.results import chords, storing
from aqworker.integrations.celery.results.backends import Backends, CeleryBackend
from aqworker.integrations.celery.results.blocking_retry import BlockingRetry
from aqworker.integrations.celery.results.reports import StateReport, TaskRequest, lineage_from

_Action = Callable[[], object]


class StepEnding:
    """Keeps a list of the actions left, so that after an outage only the failed one is repeated."""

    def __init__(self, backends: Backends, retry: BlockingRetry, report: StateReport) -> None:
        self._backends, self._retry, self._report = backends, retry, report
        self._request = report.request
        self._to_do: deque[_Action] = deque([self._plan])
        self._has_planned_failure = False

    def carry_out(self) -> None:
        """This blocks. After BrokerUnavailable, the only error, call it again on any thread."""
        while self._to_do:
            try:
                self._to_do[0]()
            except Exception as error:
                self._on_error(error)
            else:
                self._to_do.popleft()

    @property
    def _backend(self) -> CeleryBackend:
        return self._backends.of(self._request.task)

    def _on_error(self, error: Exception) -> None:
        self._report.is_repeat = True
        raise_if_outage(error)
        storing.log_store_error(self._request, error)
        self._to_do.popleft()
        if not self._has_planned_failure:  # as in Celery, a step that cannot go on has failed
            self._to_do.clear()
            self._report.state = states.FAILURE
            self._plan_failure(storing.store_error_for(error), "", was_stored=False)

    def _plan(self) -> None:
        report = self._report
        result, traceback = report.content()
        # Even if this is no repeat, the read shows that the backend is up before anything is sent.
        was_stored = self._is_in_backend() and report.is_repeat
        if report.state == states.SUCCESS:
            self._plan_success(result, was_stored)
        else:
            self._plan_failure(result, traceback, was_stored)

    def _is_in_backend(self) -> bool:
        """A result from before the job was sent belongs to another task with the same id."""
        report = self._report
        if not report.is_stored(self._backends.app):
            return False
        meta = storing.meta_of(self._backend, self._request.id)
        # A revocation is stored as soon as it is asked for, and so shows nothing.
        if meta.get("status") != report.state or report.state == states.REVOKED:
            return False
        return report.job is None or _done_at(self._backend, meta) >= (report.job.sent or 0)

    def _plan_success(self, result: object, was_stored: bool) -> None:
        request, report = self._request, self._report
        if request.chord or report.is_stored(self._backends.app):
            self._backend.encode(result)  # if that fails, it does so before any step is sent
        if not was_stored:
            for callback in request.callbacks or ():
                self._then(self._send, callback, result)
            if request.chain:
                self._then(self._send, request.chain[-1], result, chain=request.chain[:-1])
            self._then(storing.write, self._backends, report, result)
        self._then(self._count, request, result, was_stored)

    def _plan_failure(self, error: Exception, traceback: str, was_stored: bool) -> None:
        self._has_planned_failure = True
        self._report.content = lambda: (error, traceback)
        self._then(storing.store, self._backends, self._report)
        self._then(self._count, self._request, error, was_stored)
        self._then(self._plan_for_later_steps, error, was_stored)

    def _plan_for_later_steps(self, error: Exception, was_stored: bool) -> None:
        """End the later steps too, or their callers would wait for ever.

        Celery does that after a failure, but not after a revocation or for the members of a group.
        """
        report = self._report
        if report.state == states.FAILURE and self._request.errbacks:
            self._then(self._call_errbacks, error)
        for step, is_member in _tasks_in(self._request.chain or []):
            later = _request_for(step)
            if later.id is not None:
                self._then(
                    storing.store, self._backends, StateReport(later, report.state, report.content)
                )
            if not is_member:
                self._then(self._count, later, error, was_stored)

    def _then(self, action: Callable[..., object], *args: object, **kwargs: object) -> None:
        self._to_do.append(functools.partial(action, *args, **kwargs))

    def _send(self, step: dict[str, Any], result: object, **options: Any) -> None:
        request, app = self._request, self._backends.usual.app
        if app.conf.task_inherit_parent_priority:
            options["priority"] = (request.delivery_info or {}).get("priority")
        step, options = copy.deepcopy((step, options))  # Celery changes them as it sends
        lineage = lineage_from(request)
        if (sent := app.signature(step).apply_async((result,), **lineage, **options)) is not None:
            request.children.append(sent)

    def _count(self, member: TaskRequest, result: object, was_stored: bool) -> None:
        backend, report = self._backend, self._report
        if not (member.chord and member.group):
            return
        if databases.is_django(backend):
            chords.count_in_django(backend, member, report.is_repeat, self._retry)
        elif report.is_repeat and isinstance(backend, RedisBackend):
            chords.count_again(backend, member, report.state, result, self._retry)
        elif not was_stored:  # other backends have only a counter
            chords.count(backend, member, report.state, result, self._retry)

    def _call_errbacks(self, error: Exception) -> None:
        self._report.add_arguments()
        _, traceback = self._report.content()
        self._backends.usual._call_task_errbacks(self._request, error, traceback or None)


def _tasks_in(work: Any, is_member: bool = False) -> Iterator[tuple[dict[str, Any], bool]]:
    """Yield each task in some signatures, and whether it is in a chord that has yet to start."""
    if not isinstance(work, dict):
        for each in work:
            yield from _tasks_in(each, is_member)
    elif work.get("subtask_type") in ("chain", "group"):
        yield from _tasks_in(work["kwargs"]["tasks"], is_member)
    elif work.get("subtask_type") == "chord":
        yield from _tasks_in(work["kwargs"]["header"], is_member=True)
        yield from _tasks_in(work["kwargs"]["body"] or [], is_member)
    else:
        yield work, is_member


def _request_for(step: dict[str, Any]) -> TaskRequest:
    """Return the request that a step would have had."""
    options = step.get("options") or {}
    known = {"id": options.get("task_id"), "group": options.get("group_id"), "task": step["task"]}
    return Context(options, **known)


def _done_at(backend: CeleryBackend, meta: dict[str, Any]) -> float:
    """A naive time is UTC, except that Django's is local."""
    stored = meta["date_done"]
    moment: datetime = datetime.fromisoformat(stored) if isinstance(stored, str) else stored
    is_utc = moment.tzinfo is None and not databases.is_django(backend)
    return (moment.replace(tzinfo=UTC) if is_utc else moment).timestamp()
