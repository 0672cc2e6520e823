"""Finding out which items a batch has failed for. Nothing here does I/O.

A job ends in failure only after it has failed in a batch of its own. A batch that fails is halved
until then, which costs one bad item among n about 2 log n calls, and the other items no attempt.

If every item fails, as when a database is down, halving would take 2n calls. So a few items are
first tried alone, as probes. If they all fail too, the rest share the batch's failure and are
retried later. Only the jobs for which that failure would be the last still get a call each.
"""

import random
from collections.abc import Callable, Collection, Sequence

from msgspec import Raw
from msgspec.structs import replace

from aqworker.formats import redaction
from aqworker.formats.message import Message, encode
from aqworker.formats.records import Failure
from aqworker.task_options import TaskSpec
from aqworker.worker.run.outcomes import AnyFailed, Crashed, Raised, Rejected
from aqworker.worker.run.runs import Run

PROBES = 8

Fault = AnyFailed | Crashed
IsFinal = Callable[[Message, TaskSpec, AnyFailed], object]
"""Says whether a failure would end a job."""


class BlameSearch:
    """The parts in which the items of a failed batch run again, one part at a time."""

    def __init__(self, fault: Fault, is_final: IsFinal) -> None:
        self.fault = fault
        self._is_final = is_final
        self._probes_left = PROBES if is_error(fault) else 0
        self._is_probing = True
        self._parts: list[list[Run]] = []  # the last is next

    def sharers(self, waiting: Collection[Run]) -> list[Run]:
        """Return the items that are now to take the batch's failure as their own."""
        if not self._is_probing or self._probes_left:
            return []
        self._is_probing = False
        alone = dict.fromkeys(filter(self._must_fail_alone, waiting))
        self._parts = [[item] for item in reversed(alone)]
        return [item for item in waiting if item not in alone]

    def next_part(self, waiting: Collection[Run]) -> list[Run]:
        """Choose among the items that are left, of which there must be some."""
        if self._is_probing:  # at random, since bad items often come in a row
            return [random.choice(list(waiting))]
        while not (part := [item for item in self._parts.pop() if item in waiting]):
            pass
        return part

    def on_failed(self, unblamed: list[Run]) -> None:
        """A part has failed. An item that was alone in it has ended, and is not given here."""
        if self._is_probing:
            self._probes_left -= 1
        else:
            self._halve(unblamed)

    def on_passed(self, waiting: Collection[Run]) -> None:
        if self._is_probing:
            self._is_probing = False
            self._halve(list(waiting))

    def on_cut_short(self, items: list[Run]) -> None:
        self._parts.append(items)

    def _halve(self, items: list[Run]) -> None:
        middle = len(items) // 2
        self._parts += items[middle:], items[:middle]

    def _must_fail_alone(self, item: Run) -> bool:
        """A crash is never shared. It counts only against a job that was alone in the process."""
        fault = self.fault
        return isinstance(fault, Crashed) or bool(self._is_final(item.message, item.spec, fault))


def is_error(fault: Fault) -> bool:
    """If not, the function has asked for a later run, which more calls now would go against."""
    return not fault.requeue if isinstance(fault, Rejected) else isinstance(fault, Raised | Crashed)


def scrubbed(failure: Failure, items: Sequence[Run]) -> Failure:
    """A batch's error may quote any of its items, and a job hides only its own arguments."""
    if not any(item.message.hidden for item in items):
        return failure
    every = Raw(encode([[item.message.args, item.message.kwargs] for item in items]))
    return redaction.redact(encode(replace(items[0].message, args=every)), failure, hidden=True)[1]
