"""Writing tasks' states to Celery's backend. All of this blocks."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend, SentinelBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import BackendStoreError
from kombu.exceptions import EncodeError

from aqworker.integrations.celery.outages import describe_error, raise_if_outage
from aqworker.integrations.celery.results.backends import Backends, CeleryBackend
from aqworker.integrations.celery.results.reports import StateReport, TaskRequest

logger = logging.getLogger("aqworker")

_ENDED = states.READY_STATES
_WAITING = frozenset({states.PENDING, states.RECEIVED, states.RETRY, states.REJECTED})


def store(backends: Backends, report: StateReport) -> None:
    """Raises only BrokerUnavailable. A result that the backend refuses is stored as a failure."""
    try:
        write(backends, report, *report.content())
    except Exception as error:
        raise_if_outage(error)
        log_store_error(report.request, error)
        if report.state in _ENDED:
            _store_error(backends, report, error)


def write(backends: Backends, report: StateReport, result: object, traceback: str = "") -> None:
    request = report.request
    if not report.is_stored(backends.app):
        return
    backend = backends.of(request.task)
    # Celery's backends protect only a success from being overwritten.
    if report.state not in _ENDED and state_of(backend, request.id) in _ENDED:
        return
    if backends.app.conf.result_extended:
        report.add_arguments()
    backend.store_result(request.id, result, report.state, traceback or None, request=request)


def mark_revoked(backends: Backends, id: str) -> None:
    """Tell the caller at once, if the task is still waiting."""
    try:
        if state_of(backend := backends.usual, id) in _WAITING:
            backend.mark_as_revoked(id, reason="revoked")
    except Exception as error:
        raise_if_outage(error)
        logger.error("Celery's backend cannot mark %s as revoked: %s", id, describe_error(error))


def meta_of(backend: CeleryBackend, id: str) -> dict[str, Any]:
    """Return what is stored of a task. `rpc://` stores nothing that a worker could read."""
    if isinstance(backend, RPCBackend | DisabledBackend):
        return {}
    return dict(backend.get_task_meta(id, cache=False))


def state_of(backend: CeleryBackend, id: str) -> str | None:
    return meta_of(backend, id).get("status")


def store_error_for(error: Exception) -> Exception:
    """Return what the caller is told, in a form that any backend takes."""
    kind = EncodeError if isinstance(error, EncodeError) else BackendStoreError
    return kind(f"the task has ended, but Celery cannot take its outcome: {describe_error(error)}")


def log_store_error(request: TaskRequest, error: Exception) -> None:
    template = "%s[%s] has an outcome that Celery cannot take: %s"
    logger.error(template, request.task, request.id, describe_error(error))


def _store_error(backends: Backends, report: StateReport, error: Exception) -> None:
    failed = StateReport(report.request, states.FAILURE, report.content)
    failed.request.args = failed.request.kwargs = None
    try:
        write(backends, failed, store_error_for(error))
    except Exception as again:
        raise_if_outage(again)
        log_store_error(report.request, again)


def can_pipeline(backend: CeleryBackend) -> bool:
    """A subclass may use its client in ways that `_Pipeline` does not foresee."""
    return type(backend) in (RedisBackend, SentinelBackend)


def store_together(backends: Backends, reports: Sequence[StateReport]) -> None:
    """Store reports in Redis in two round trips, where Celery would make two for each."""
    try:
        with _pipelined(backends.usual, [each.request.id for each in reports]):
            for report in reports:
                store(backends, report)
    except Exception as error:
        raise_if_outage(error)
        for report in reports:  # so that the error is that of one report
            store(backends, report)


@contextlib.contextmanager
def _pipelined(backend: CeleryBackend, ids: Sequence[str]) -> Iterator[None]:
    client, keys = backend.client, [backend.get_key_for_task(id) for id in ids]
    with client.pipeline(transaction=False) as pipe:
        backend.client = _Pipeline(dict(zip(keys, client.mget(keys), strict=True)), pipe)
        try:
            yield
        finally:
            backend.client = client
        pipe.execute()


class _Pipeline:
    """Stands in for a backend's client: it has done the reads, and holds the writes back."""

    def __init__(self, stored: dict[bytes, bytes | None], pipe: Any) -> None:
        self.get = stored.__getitem__
        self.set, self.setex, self.publish = pipe.set, pipe.setex, pipe.publish

    def pipeline(self) -> contextlib.AbstractContextManager["_Pipeline"]:
        return contextlib.nullcontext(self)

    def execute(self) -> None:
        """The whole batch is sent at its end."""
