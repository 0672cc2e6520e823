"""Reporting a verdict, and burying a parked job that can no longer be published."""

import functools
import logging
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Protocol

from msgspec.structs import replace

from aqworker.client import burial
from aqworker.client.status_writer import StatusWriter
from aqworker.drivers.broker import Broker, Bury, Delivery, Outgoing, Replace
from aqworker.errors import PermanentRefusal, TooLargeForServer
from aqworker.formats import redaction
from aqworker.formats.error_copies import copy_error
from aqworker.formats.message import Message, decode, encode
from aqworker.formats.records import Failure, clip
from aqworker.worker.run import error_scopes
from aqworker.worker.run.outcomes import Failed, Incident
from aqworker.worker.run.runs import Run, RunObserver
from aqworker.worker.settle import decide, verdicts
from aqworker.worker.settle.verdicts import LogLine, Verdict
from aqworker.workflows.advance import Workflows

logger = logging.getLogger("aqworker")

_ExcInfo = tuple[type[BaseException], BaseException, TracebackType | None]
_MAX_TRACEBACK = 100_000


class Observer(RunObserver, Protocol):
    """Hears of each run and each verdict, as task events and metrics do."""

    def on_verdict(self, message: Message, queue: str, verdict: Verdict, run: Run | None) -> None:
        """There is no run for a delivery that was turned away on arrival."""


def log(message: Message | None, line: LogLine | None, incident: Incident | None = None) -> None:
    """Log a line about a job. With an incident, it has the exception and the task's context."""
    if line is None or not logger.isEnabledFor(line.level):
        return
    if message is None:
        logger.log(line.level, f"a message {line.template}", *line.args)
        return
    # The task's name is in the template, so that an error reporter keeps tasks apart.
    template = f"{message.task.replace('%', '%%')}[%s] {line.template}"
    args, error = line.args, incident.error if incident else None
    if line.traceback and error is None:
        template, args = f"{template}\n%s", (*args, line.traceback.rstrip())
    if message.hidden:
        args = tuple(_scrub(message, each) if isinstance(each, str) else each for each in args)
    exc_info = None if error is None else _fit_to_log(error, message)
    job = {"task_name": message.task, "task_id": message.id}
    say = functools.partial(
        logger.log, line.level, template, message.id, *args, exc_info=exc_info, extra=job
    )
    try:
        if incident is not None:
            incident.context.run(say)
        else:
            with error_scopes.scope_for(message):
                say()
    except Exception:  # the app's filter or handler is broken, which must not strand the job
        traceback.print_exc()


def log_failure(message: Message, verdict: Verdict, outcome: Failed) -> Verdict:
    """Log a dead letter with its exception. Return the verdict, less the line if it is logged."""
    if type(verdict.action) is Bury:
        if not outcome.is_logged:
            log(message, verdict.log, outcome.incident)
        verdict = replace(verdict, log=None)
    if outcome.incident is not None:
        outcome.incident.close()
    return verdict


def _fit_to_log(error: BaseException, message: Message) -> _ExcInfo:
    """Return the exception itself, or a copy if a log should not get all that it holds."""
    if message.hidden:  # a reporter would send its frames' variables, and so the arguments
        error = copy_error(error, functools.partial(_scrub, message)).rebuild()
    elif (text := "".join(traceback.format_exception(error))) != clip(text, _MAX_TRACEBACK):
        error = copy_error(error, clip).rebuild()  # it is huge, or no file could encode it
    return type(error), error, error.__traceback__


def _scrub(message: Message, text: str) -> str:
    return clip(redaction.redact(encode(message), Failure("", text), hidden=True)[1].message)


@dataclass
class ParkedJobs:
    """A parked job has no delivery, so the settler cannot carry out its verdict."""

    broker: Broker
    status_writer: StatusWriter
    workflows: Workflows
    observers: Sequence[Observer]

    async def bury(self, unsent: Outgoing, refusal: TooLargeForServer) -> bool:
        job = decide.Facts(Delivery(unsent.lane, unsent.body, None), decode(unsent.body))
        verdict = decide.after_refusal(job, Verdict(Replace((unsent,))), refusal)
        assert verdict is not None
        for observer in self.observers:
            observer.on_verdict(job.message, unsent.lane.queue, verdict, None)
        log(job.message, verdict.log)
        assert isinstance(verdict.action, Bury)
        try:
            await self.status_writer.write(verdict.statuses)
            if isinstance(verdict.follow_up, verdicts.FailWorkflows):
                await self.workflows.fail(job.message, verdict.follow_up.failure)
            await burial.bury(self.broker, unsent.lane.queue, verdict.action.letter)
        except PermanentRefusal as again:
            template = "stays parked until this is put right: %s"
            log(job.message, LogLine(logging.ERROR, template, (str(again),)))
            return False
        return True
