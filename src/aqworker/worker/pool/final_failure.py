"""Logging a final failure in the child, the one process that has its exception and context."""

from collections.abc import Callable

from msgspec.structs import replace

from aqworker.app import App
from aqworker.formats.message import decode
from aqworker.worker.pool.protocol import Start
from aqworker.worker.run.outcomes import AnyFailed, Itemized, portable
from aqworker.worker.settle import decide, effects
from aqworker.worker.settle.verdicts import LogLine

MayHaveCaught = AnyFailed | Itemized


def log(
    app: App, request: Start, outcome: MayHaveCaught, still_counts: Callable[[], bool]
) -> MayHaveCaught:
    """Log a failure if the worker will make it a dead letter. Return the outcome to send."""
    if isinstance(outcome, Itemized):
        ends = (
            portable(each) if isinstance(each, AnyFailed) else each for each in outcome.outcomes
        )
        return Itemized(outcomes=tuple(ends))
    if outcome.caught is None or len(request.items) > 1:  # a shared failure is never final
        return portable(outcome)
    message = decode(bytes(request.items[0] if request.items else request.message))
    task = app.tasks[message.task]
    message.hidden |= task.hides_arguments
    reason, is_logged = decide.reason_to_bury(message, task.spec, outcome), False
    if reason and (is_logged := still_counts()):
        effects.log(message, LogLine.of_dead_letter(reason, outcome.failure), outcome.caught)
    outcome.caught.close()
    return replace(outcome, caught=None, is_logged=is_logged)
