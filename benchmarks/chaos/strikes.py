"""The record of the faults, and which second runs each of them can explain."""

import enum
import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from aqworker import Settings
from benchmarks.chaos.trace import Ending

AFTERMATH = Settings.worker_lease
"""For this long after a fault, a worker may not yet know that its tasks have been taken back."""


class Harm(enum.Enum):
    """What a fault may cause to run a second time."""

    NOTHING = enum.auto()
    """A held GIL, a warm shutdown, or a pool process that is only slow."""
    WAKES = enum.auto()
    """Only the wake of a durable job, which any process may have been publishing."""
    ONE_TASK = enum.auto()
    """What one child process was running: one plain function, or any suspect coroutines."""
    ONE_WORKER = enum.auto()
    EVERYTHING = enum.auto()


@dataclass
class Strike:
    fault: str
    harm: Harm
    began: float
    ended: float = math.inf
    recovery: float = 0
    """The seconds from its end until a new task had started."""
    worker: str = ""
    pid: int = 0
    is_fatal: bool = False
    outlasts_holds: bool = False
    """The worker was frozen for so long that others may have been given its keyed jobs."""

    def overlaps(self, since, until):
        return self.began <= until and since <= self.ended + self.recovery + AFTERMATH


class Excuses:
    def __init__(self, runs, strikes, due=None):
        """`runs` are in the order in which they began.

        `due` has the due time of each job. Give it only if the broker moves a message in two steps.
        """
        self._due = due
        self._strikes = [each for each in strikes if each.harm is not Harm.NOTHING]
        self._by_worker, self._families = defaultdict(list), defaultdict(list)
        self._last_in_process = {run.pid: run.batch or run.id for run in runs}
        for strike in self._strikes:
            self._by_worker[None if strike.harm is Harm.EVERYTHING else strike.worker] += [strike]
        for run in runs:
            self._families[run.root or run.job].append(run)

    def repeats(self):
        """Yield each run that repeats another, after that other."""
        for family in self._families.values():
            attempts = defaultdict(list)
            for run in family:
                attempts[run.job, run.attempt].append(run)
            for runs in attempts.values():
                yield from (pair for pair in pairwise(runs) if not _is_meant_to_recur(pair[0]))

    def of_run(self, run, until):
        """Return the faults that may have taken this run's message from its worker by then."""
        return [
            strike
            for strike in (*self._by_worker[run.worker], *self._by_worker[None])
            if strike.overlaps(run.began, until)
            and (strike.harm is not Harm.ONE_TASK or self._was_running(run, strike.pid))
        ]

    def explain(self, earlier, later):
        """Return whether a fault struck either run, or the process that sent their message."""
        if self.of_run(earlier, later.began) or self.of_run(later, later.began):
            return True
        if self._due is not None and self._may_have_been_copied(earlier):
            return True
        for run in self._families[later.root or later.job]:
            if run.began >= earlier.began:
                break
            # A worker that is lost between publishing and acking has a retry or step sent twice.
            if any(each.harm is not Harm.ONE_TASK for each in self.of_run(run, later.began)):
                return True
            if run.job == later.job and run.ending is Ending.SUSPENDED:
                wakers = (each for each in self._strikes if each.harm is not Harm.ONE_TASK)
                if any(each.overlaps(run.began, later.began) for each in wakers):
                    return True
        return False

    def _was_running(self, run, pid):
        return run.pid == pid and (
            run.on_loop or self._last_in_process[pid] == (run.batch or run.id)
        )

    def _may_have_been_copied(self, run):
        """A worker gives a message back, or makes it a suspect, by a publish and then an ack."""
        since = self._due.get(run.job) or -math.inf
        return any(
            each.harm in (Harm.ONE_WORKER, Harm.EVERYTHING)
            and each.began <= run.began
            and since <= each.ended
            for each in self._strikes
        )


def _is_meant_to_recur(run):
    """A suspended job is replayed, and a batch that raises is run again in parts."""
    return run.ending is Ending.SUSPENDED or (run.batch and run.ending is Ending.RAISED)
