"""OpenTelemetry spans. The app chooses the provider, the exporter and the propagator."""

import asyncio
import os
from collections.abc import Iterator

from opentelemetry import context, propagate, trace
from opentelemetry.trace import SpanKind, StatusCode

from aqworker.context import CurrentJob, JobInfo
from aqworker.errors import RetryLater
from aqworker.middleware.base import Enqueueing, Middleware


class Tracing(Middleware):
    def __init__(self) -> None:
        self._tracer = trace.get_tracer("aqworker")

    def around_enqueue(self, enqueueing: Enqueueing) -> Iterator[None]:
        jobs = enqueueing.jobs
        attributes: dict[str, str | int] = {"messaging.batch.message_count": len(jobs)}
        if len(jobs) == 1:
            attributes = _about(jobs[0])
        alike = all(job.task == jobs[0].task for job in jobs)
        with self._tracer.start_as_current_span(
            f"send {jobs[0].task}" if alike else "send",
            kind=SpanKind.PRODUCER,
            attributes=attributes | _operation("send"),
        ):
            propagate.inject(enqueueing.headers)
            yield

    def around_run(self, job: CurrentJob) -> Iterator[None]:
        attributes = _about(job) | _operation("process")
        attributes |= {"aqworker.attempt": job.attempt, "process.pid": os.getpid()}
        if job.batch:
            attributes["messaging.batch.message_count"] = len(job.batch)
        # Attached, and not only named as the parent, so that the sender's baggage arrives too.
        token = context.attach(propagate.extract(job.headers))
        try:
            with self._tracer.start_as_current_span(
                f"process {job.task}",
                kind=SpanKind.CONSUMER,
                attributes=attributes,
                links=[link for each in job.batch if (link := _link_to_sender(each))],
                record_exception=False,
                set_status_on_exception=False,
            ) as span:
                try:
                    yield
                except BaseException as error:  # the library would pass over a cancellation
                    if job.is_suspending and isinstance(error, asyncio.CancelledError):
                        span.set_attribute("aqworker.suspended", True)
                    elif not _only_postpones(error):
                        span.record_exception(error)
                        span.set_attribute("error.type", type(error).__name__)
                        span.set_status(StatusCode.ERROR, type(error).__name__)
                    # The attempt fails even so. The span's block would assign to a frozen error.
        finally:
            context.detach(token)


def _link_to_sender(job: CurrentJob) -> trace.Link | None:
    sender = trace.get_current_span(propagate.extract(job.headers)).get_span_context()
    return trace.Link(sender, {"messaging.message.id": job.id}) if sender.is_valid else None


def _only_postpones(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_only_postpones, error.exceptions))
    return isinstance(error, RetryLater)


def _operation(kind: str) -> dict[str, str | int]:
    return {
        "messaging.system": "aqworker",
        "messaging.operation.type": kind,
        "messaging.operation.name": kind,
    }


def _about(job: JobInfo) -> dict[str, str | int]:
    return {
        "messaging.message.id": job.id,
        "messaging.destination.name": job.queue,
        "aqworker.task": job.task,
    }
