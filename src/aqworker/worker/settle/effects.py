"""Reporting a verdict, and burying a woken or relayed job that cannot be published."""

import logging
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from aqworker.client import burial, notices
from aqworker.client.status_writer import StatusWriter
from aqworker.drivers.broker import Broker, Bury, Delivery, Outgoing
from aqworker.errors import PermanentRefusal, TooLargeForServer
from aqworker.formats import redaction
from aqworker.formats.error_copies import copy_error
from aqworker.formats.message import Message, decode, encode
from aqworker.formats.records import Failure, Record, clip
from aqworker.worker.run import error_scopes
from aqworker.worker.run.outcomes import CaughtError, Failed
from aqworker.worker.run.runs import Run, RunObserver
from aqworker.worker.settle import revise, verdicts
from aqworker.worker.settle.facts import Facts
from aqworker.worker.settle.verdicts import LogLine, Verdict
from aqworker.workflows.advance import Workflows

logger = logging.getLogger("aqworker")

_MAX_ERROR_TEXT = 100_000


class Observer(RunObserver, Protocol):
    """Hears of each run and each verdict, as task events and metrics do."""

    def on_verdict(self, message: Message, queue: str, verdict: Verdict, run: Run | None) -> None:
        """There is no run for a delivery that was turned away on arrival."""


def log(message: Message | None, line: LogLine | None, caught: CaughtError | None = None) -> None:
    """Log a line about a job. With `caught`, it has the exception and the task's context."""
    if line is None or not logger.isEnabledFor(line.level):
        return
    try:
        if message is None:
            logger.log(line.level, f"a message {line.template}", *line.args)
        elif caught is not None:
            caught.context.run(_log_about, message, line, caught.error)
        else:
            with error_scopes.scope_for(message):
                _log_about(message, line, None)
    except Exception:  # the app's filter, handler or exception must not strand the job
        traceback.print_exc()


def log_failure(message: Message, verdict: Verdict, outcome: Failed) -> Verdict:
    """Log a dead letter with its exception. Return the verdict, less the line if it is logged."""
    if type(verdict.action) is Bury:
        if not outcome.is_logged:
            log(message, verdict.log, outcome.caught)
        verdict = replace(verdict, log=None)
    if outcome.caught is not None:
        outcome.caught.close()
    return verdict


def _log_about(message: Message, line: LogLine, error: BaseException | None) -> None:
    # The task's name is in the template, so that an error reporter keeps tasks apart.
    template, args = f"{message.task.replace('%', '%%')}[%s] {line.template}", line.args
    if line.traceback and error is None:
        template, args = f"{template}\n%s", (*args, line.traceback.rstrip())
    if message.hidden:
        scrub = _scrubber(encode(message))
        args = tuple(scrub(each) if isinstance(each, str) else each for each in args)
        if error is not None:  # a reporter would send its frames' variables, and so the arguments
            error = copy_error(error, scrub).rebuild()
    elif error is not None and not _fits_in_a_log(error):
        error = copy_error(error, clip).rebuild()
    exc_info = None if error is None else (type(error), error, error.__traceback__)
    job = {"task_name": message.task, "task_id": message.id}
    logger.log(line.level, template, message.id, *args, exc_info=exc_info, extra=job)


def _fits_in_a_log(error: BaseException) -> bool:
    """Return false if its text is huge, or if no file could encode it."""
    text = "".join(copy_error(error).texts())
    return text == clip(text, _MAX_ERROR_TEXT)


def _scrubber(body: bytes) -> Callable[[str], str]:
    return lambda text: clip(redaction.redact(body, Failure("", text), hidden=True)[1].message)


@dataclass
class UnsentJobs:
    """A job that is suspended, or in the outbox, has no delivery, so the settler cannot bury it."""

    broker: Broker
    status_writer: StatusWriter
    workflows: Workflows
    observers: Sequence[Observer]

    async def bury(self, unsent: Outgoing, refusal: TooLargeForServer) -> bool:
        job = Facts(Delivery(unsent.lane, unsent.body, None), decode(unsent.body))
        verdict = revise.without_successors(job, [unsent], refusal)
        for observer in self.observers:
            observer.on_verdict(job.message, unsent.lane.queue, verdict, None)
        log(job.message, verdict.log)
        assert isinstance(verdict.action, Bury)
        try:
            await self.status_writer.write(verdict.statuses)
            if isinstance(verdict.follow_up, verdicts.FailWorkflows):
                await self.workflows.fail(job.message, verdict.follow_up.failure)
            await burial.bury(self.broker, unsent.lane.queue, verdict.action.letter)
            if job.message.foreign:
                await self._tell_sender(job, verdict.statuses[0].record)
        except PermanentRefusal as again:
            template = "stays where it is until this is put right: %s"
            log(job.message, LogLine(logging.ERROR, template, (str(again),)))
            return False
        return True

    async def _tell_sender(self, job: Facts, record: Record) -> None:
        """This worker may have no bridge, since any worker wakes the jobs of every queue."""
        assert record.failure is not None
        queue = job.delivery.lane.queue
        notice = notices.notice_of(job.message, queue, record.state, record.failure.brief())
        try:
            await self.broker.publish_all([notice])
        except TooLargeForServer as refusal:
            template = "has failed, and its sender cannot be told: %s"
            log(job.message, LogLine(logging.ERROR, template, (str(refusal),)))
