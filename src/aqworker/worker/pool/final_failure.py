"""Logging a final failure in the child, the one process that has its exception and context."""

from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from aqworker.app import App
from aqworker.drivers.broker import Bury, Delivery, Lane
from aqworker.formats.message import decode
from aqworker.worker.pool.protocol import Start
from aqworker.worker.run.outcomes import Raised, Rejected, RetryRequested
from aqworker.worker.settle import decide, effects

F = TypeVar("F", bound=Raised | RetryRequested | Rejected)


def log(app: App, request: Start, outcome: F, still_counts: Callable[[], bool]) -> F:
    """Log a failure if the worker will make it a dead letter. Return the outcome to send."""
    if outcome.caught is None:
        return outcome
    message = decode(body := bytes(request.message))
    task = app.tasks[message.task]
    message.hidden |= task.hides_arguments
    delivery = Delivery(Lane(request.queue, task.spec.track), body, None)
    verdict = decide.after_run(decide.RunEnd(delivery, message, task.spec, outcome), app.conf)
    if is_logged := type(verdict.action) is Bury and still_counts():
        effects.log(message, verdict.log, outcome.caught)
    outcome.caught.close()
    return replace(outcome, caught=None, is_logged=is_logged)
